package main

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/dustin/go-humanize/english"
	"github.com/urfave/cli/v3"
)

// usagef reports a mistake in the command line.
func usagef(cmd *cli.Command, format string, args ...any) error {
	return exitError{fmt.Errorf(format+"\nsee \"%s --help\"", append(args, cmd.FullName())...), exitUsage}
}

// applyUsageRules gives every command the same answers to a wrong command line. None repeats a stray argument, which
// may be a connection string.
func applyUsageRules(cmd *cli.Command) {
	cmd.OnUsageError = func(_ context.Context, cmd *cli.Command, err error, _ bool) error {
		return usagef(cmd, "%w", err)
	}
	cmd.CommandNotFound = func(_ context.Context, cmd *cli.Command, _ string) {
		if len(cmd.Commands) == 0 {
			_ = cli.ShowSubcommandHelp(cmd) // --help after the arguments
			return
		}
		fmt.Fprintln(os.Stderr, "pgslots:", usagef(cmd, "no help for that; it is not a command"))
		os.Exit(exitUsage)
	}
	if len(cmd.Commands) > 0 {
		cmd.Action = func(_ context.Context, cmd *cli.Command) error {
			if cmd.NArg() == 0 {
				return cli.ShowSubcommandHelp(cmd)
			}
			return usagef(cmd, "unknown command; the nearest is %q", cli.SuggestCommand(cmd.Commands, cmd.Args().First()))
		}
		for _, sub := range cmd.Commands {
			applyUsageRules(sub)
		}
		return
	}
	cmd.HideHelpCommand = true // "help" is a valid role name.
	action := cmd.Action
	cmd.Action = func(ctx context.Context, cmd *cli.Command) error {
		most := len(strings.Fields(cmd.ArgsUsage))
		if cmd.NArg() < most-strings.Count(cmd.ArgsUsage, "[") || cmd.NArg() > most && !strings.Contains(cmd.ArgsUsage, "...") {
			return usagef(cmd, "expected \"%s\", but got %s", strings.TrimSpace(cmd.FullName()+" "+cmd.ArgsUsage),
				english.Plural(cmd.NArg(), "argument", ""))
		}
		return action(ctx, cmd)
	}
}

// shield cannot occur in a real argument.
const shield = "\x00"

var negativeNumber = regexp.MustCompile(`^-[0-9]+$`)

// shieldNegativeNumbers keeps the parser from taking everything after "-1" for arguments, flags included.
func shieldNegativeNumbers(args []string) []string {
	args = slices.Clone(args)
	for i := 1; i < len(args); i++ {
		isFlagValue := strings.HasPrefix(args[i-1], "-") && !strings.Contains(args[i-1], "=")
		if negativeNumber.MatchString(args[i]) && !isFlagValue {
			args[i] = shield + args[i]
		}
	}
	return args
}

func argument(cmd *cli.Command, index int) string {
	return strings.TrimPrefix(cmd.Args().Get(index), shield)
}
