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

func pruneFlag() cli.Flag {
	return &cli.BoolFlag{Name: "prune", Usage: "remove the queues, bindings, grants and destinations that the file lacks, and return other settings to their defaults"}
}

func applyCommand() *cli.Command {
	return &cli.Command{
		Name: "apply", ArgsUsage: "FILE", Usage: "make the database match a policy file, in one transaction",
		Description: "FILE is YAML with roles, queues and destinations, or - for standard input. Without --prune, what it leaves out stays.\n" +
			"A file with a serve section is applied as \"pgslots serve\" does it: its queues get the default of each setting that they leave out.\n\n" +
			"Example:\n  pgslots apply policy.yaml --dry-run",
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "dry-run", Usage: "print the difference, and change nothing"},
			pruneFlag(),
			allDatabasesFlag(),
		},
		Action: func(ctx context.Context, cmd *cli.Command) error {
			want, err := readFile(ctx, argument(cmd, 0), readPolicy)
			if err != nil {
				return err
			}
			apply := func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
				changes, err := want.apply(ctx, conn, policy.Options{DryRun: cmd.Bool("dry-run"), Prune: cmd.Bool("prune")})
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
