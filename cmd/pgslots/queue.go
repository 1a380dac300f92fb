package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/pgslots"
)

func queueCommand() *cli.Command {
	return &cli.Command{
		Name:        "queue",
		Usage:       "manage queues that roles share, or that applications name",
		Description: "Example:\n  pgslots queue create exports 2\n  pgslots queue grant exports web",
		Commands: []*cli.Command{
			{
				Name: "create", ArgsUsage: "QUEUE N", Usage: "create a queue with N slots",
				Description: "Example:\n  pgslots queue create exports 2 --max-waiting 20",
				Flags:       settingsFlags(false),
				Action:      configure("create_queue"),
			},
			{
				Name: "alter", ArgsUsage: "QUEUE", Usage: "change a queue, also for those already waiting",
				Description: "Example:\n  pgslots queue alter exports --active-limit 4 --queue-timeout 30s",
				Flags:       settingsFlags(true),
				Action:      configure("alter_queue"),
			},
			change("queue drop", "QUEUE", "exports", "remove a queue and let its waiters through", "Dropped queue %s.", ofOne(pgslots.DropQueue)),
			bindCommand(), unbindCommand(),
			change("queue grant", "QUEUE ROLE", "exports web", "let a role, or public, name a queue",
				"Granted queue %s to %s.", pgslots.GrantQueue),
			change("queue revoke", "QUEUE ROLE", "exports web", "undo a grant", "Revoked queue %s from %s.", pgslots.RevokeQueue),
			{
				Name: "list", Usage: "list the queues with their settings and roles",
				Description: "Example:\n  pgslots queue list",
				Action: connected(func(ctx context.Context, _ *cli.Command, conn *pgx.Conn) error {
					status, err := pgslots.ReadStatus(ctx, conn)
					if err == nil {
						_, err = fmt.Print(queuesText(status))
					}
					return err
				}),
			},
		},
	}
}

type namesCall func(ctx context.Context, db pgslots.Querier, first, second string) error

func ofOne(call func(context.Context, pgslots.Querier, string) error) namesCall {
	return func(ctx context.Context, db pgslots.Querier, name, _ string) error { return call(ctx, db, name) }
}

// change makes a command of a call that takes one or two names. done has a %s for each.
func change(path, argsUsage, example, usage, done string, apply namesCall) *cli.Command {
	return &cli.Command{
		Name: path[strings.LastIndex(path, " ")+1:], ArgsUsage: argsUsage, Usage: usage,
		Description: "Example:\n  pgslots " + path + " " + example,
		Action: connectedBy(plainConfig, func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
			first, second := argument(cmd, 0), argument(cmd, 1)
			if err := apply(ctx, conn, first, second); err != nil {
				return err
			}
			fmt.Printf(done+"\n", []any{display.Text(first), display.Text(second)}[:cmd.NArg()]...)
			return nil
		}),
	}
}
