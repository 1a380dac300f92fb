// Command pgslots installs pgslots in a database, sets limits and shows who holds and waits for slots.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/pgslots"
)

const (
	exitFailure     = 1
	exitUsage       = 2
	exitInterrupted = 130
)

// exitError sets the exit code. With no error in it, nothing is printed.
type exitError struct {
	error
	code int
}

func (e exitError) Unwrap() error { return e.error }

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// The first signal starts the clean-up; a second one ends the process.
	context.AfterFunc(ctx, stop)
	err := rootCommand().Run(ctx, shieldNegativeNumbers(os.Args))
	if err == nil {
		return
	}
	exit, hasCode := errors.AsType[exitError](err)
	if hasCode && exit.error == nil {
		os.Exit(exit.code)
	}
	if ctx.Err() != nil && errors.Is(err, context.Canceled) {
		fmt.Fprintln(os.Stderr, "pgslots: interrupted")
		os.Exit(exitInterrupted)
	}
	fmt.Fprintln(os.Stderr, "pgslots:", display.Lines(describe(err)))
	if hasCode {
		os.Exit(exit.code)
	}
	os.Exit(exitFailure)
}

func rootCommand() *cli.Command {
	root := &cli.Command{
		Name:  "pgslots",
		Usage: "limit a role to N active transactions; the rest wait their turn",
		Description: "The database is the first of --dsn, PGSLOTS_DSN, DATABASE_URL, and libpq's variables and files.\n\n" +
			"Example:\n  pgslots migrate\n  pgslots limit reports 4 --max-waiting 50\n  pgslots status",
		Flags: []cli.Flag{&cli.StringFlag{Name: "dsn", Usage: "connection `string`, as a URL or as key=value pairs"}},
		Commands: []*cli.Command{
			migrateCommand(), limitCommand(), queueCommand(), applyCommand(), exportCommand(), adviseCommand(), serveCommand(),
			statusCommand(), topCommand(), doctorCommand(), metricsCommand(), governCommand(), monitorCommand(), historyCommand(),
			pauseCommand(), resumeCommand(), drainCommand(), evictCommand(), guardCommand(), switchCommand(false), switchCommand(true),
			proxyCommand(), runCommand(), loadCommand(), batchCommand(), uninstallCommand(), demoCommand(), versionCommand(),
		},
		EnableShellCompletion: true,
		ConfigureShellCompletionCommand: func(cmd *cli.Command) {
			cmd.Hidden, cmd.Usage = false, "print a completion script for bash, zsh, fish or pwsh"
			cmd.Description = "Example:\n  source <(pgslots completion bash)"
			for _, shell := range cmd.Commands {
				shell.Description = "Example:\n  " + map[string]string{ //nolint:gosec // pwsh is a shell, not a password
					"bash": "source <(pgslots completion bash)",
					"zsh":  "source <(pgslots completion zsh)",
					"fish": "pgslots completion fish | source",
					"pwsh": "pgslots completion pwsh > pgslots.ps1; . ./pgslots.ps1",
				}[shell.Name]
			}
		},
		ExitErrHandler: func(context.Context, *cli.Command, error) {},
	}
	applyUsageRules(root)
	return root
}

// describe puts the server's own words, with its hint, in place of the library's wrapping.
func describe(err error) string {
	pgErr, fromServer := errors.AsType[*pgconn.PgError](err)
	if !fromServer || pgErr.Hint == "" || errors.Is(err, pgslots.ErrNotInstalled) {
		return strings.TrimPrefix(err.Error(), "pgslots: ")
	}
	where, _, _ := strings.Cut(err.Error(), pgErr.Error())
	if strings.HasPrefix(where, "pgslots: ") {
		where = ""
	}
	return fmt.Sprintf("%s%s (SQLSTATE %s)\nhint: %s", where, pgErr.Message, pgErr.Code, pgErr.Hint)
}
