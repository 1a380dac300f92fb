package main

import (
	"context"
	"errors"
	"os"

	"github.com/urfave/cli/v3"
	"golang.org/x/term"

	"github.com/pgslots/pgslots/cmd/pgslots/internal/top"
)

func topCommand() *cli.Command {
	return &cli.Command{
		Name: "top", Usage: "watch queues, holders, waiters, bypassers and batch backlogs live",
		Description: "The arrow and page keys scroll, and q quits. Other roles' times and queries need pg_read_all_stats.\n\n" +
			"Example:\n  pgslots top",
		Flags: []cli.Flag{&cli.StringFlag{Name: "interval", Value: "1s", Usage: "the `duration` between refreshes"}},
		Action: func(ctx context.Context, cmd *cli.Command) error {
			interval, err := positiveDuration(cmd, "interval")
			if err != nil {
				return err
			}
			if !term.IsTerminal(int(os.Stdout.Fd())) {
				return errors.New(`top needs a terminal; "pgslots status" prints the same once`)
			}
			pool, err := openPool(ctx, cmd, 1, connectionConfig)
			if err != nil {
				return err
			}
			defer pool.Close()
			return top.Run(ctx, pool, interval)
		},
	}
}
