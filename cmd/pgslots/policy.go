package main

import (
	"context"
	"fmt"
	"os"

	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/ops/policy"
)

func applyCommand() *cli.Command {
	return &cli.Command{
		Name: "apply", ArgsUsage: "FILE", Usage: "make the database match a policy file, in one transaction",
		Description: "FILE is YAML with roles, queues and destinations, or - for standard input. Without --prune, what it leaves out stays.\n\n" +
			"Example:\n  pgslots apply policy.yaml --dry-run",
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "dry-run", Usage: "print the difference, and change nothing"},
			&cli.BoolFlag{Name: "prune", Usage: "remove the queues, bindings, grants and destinations that the file lacks, and return other settings to their defaults"},
			allDatabasesFlag(),
		},
		Action: func(ctx context.Context, cmd *cli.Command) error {
			want, err := readFile(ctx, argument(cmd, 0), policy.Read)
			if err != nil {
				return err
			}
			apply := func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
				changes, err := policy.Apply(ctx, conn, want, policy.Options{DryRun: cmd.Bool("dry-run"), Prune: cmd.Bool("prune")})
				if err != nil {
					return err
				}
				for _, change := range changes {
					fmt.Println(display.Text(change))
				}
				switch {
				case len(changes) == 0:
					fmt.Println("No changes.")
				case cmd.Bool("dry-run"):
					fmt.Println("A dry run: nothing was changed.")
				default:
					fmt.Println("Applied.")
				}
				return nil
			}
			return inDatabases(ctx, cmd, func(configure configurer) error { return connectedBy(configure, apply)(ctx, cmd) })
		},
	}
}

func exportCommand() *cli.Command {
	return &cli.Command{
		Name: "export", Usage: "print the policy file that the database matches",
		Description: "Example:\n  pgslots export > policy.yaml",
		Action: connected(func(ctx context.Context, _ *cli.Command, conn *pgx.Conn) error {
			return policy.Export(ctx, conn, os.Stdout)
		}),
	}
}

func adviseCommand() *cli.Command {
	return &cli.Command{
		Name: "advise", Usage: "watch each role's concurrency, and print a policy file to start from",
		Description: "It needs pg_read_all_stats, and works with or without pgslots installed. Ctrl-C ends the watch early.\n\n" +
			"Example:\n  pgslots advise --duration 10min > policy.yaml",
		Flags: []cli.Flag{&cli.StringFlag{Name: "duration", Value: "1min", Usage: "the `duration` of the watch"}},
		Action: connected(func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
			length, err := positiveDuration(cmd, "duration")
			if err != nil {
				return err
			}
			fmt.Fprintf(os.Stderr, "Watching for %s; Ctrl-C ends it early.\n", display.Timeout(length))
			return policy.Advise(ctx, conn, length, os.Stdout)
		}),
	}
}
