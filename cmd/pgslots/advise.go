package main

import (
	"context"
	"fmt"
	"os"

	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/ops/advice"
)

func adviseCommand() *cli.Command {
	return &cli.Command{
		Name: "advise", Usage: "watch what each role runs, and print a policy file for it",
		Description: "Run it at a busy time. It needs pg_read_all_stats, and works with or without pgslots installed.\n\n" +
			"Example:\n  pgslots advise --duration 10min > policy.yaml\n  pgslots serve policy.yaml",
		Flags: []cli.Flag{&cli.StringFlag{Name: "duration", Value: "1min", Usage: "the `duration` of the watch"}},
		Action: connected(func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
			length, err := positiveDuration(cmd, "duration")
			if err != nil {
				return err
			}
			fmt.Fprintf(os.Stderr, "Watching for %s; Ctrl-C ends it early.\n", display.Timeout(length))
			file, err := advice.Advise(ctx, conn, length)
			if err == nil {
				_, err = fmt.Print(file)
			}
			return err
		}),
	}
}
