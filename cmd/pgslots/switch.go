package main

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/pgslots"
)

func switchCommand(enabled bool) *cli.Command {
	name, usage, done := "disable", "turn all queuing off and let every waiter through, keeping the limits", "Queuing is off."
	if enabled {
		name, usage, done = "enable", "turn queuing on again", "Queuing is on."
	}
	return &cli.Command{
		Name:        name,
		Usage:       usage,
		Description: "Example:\n  pgslots " + name,
		Action: connected(func(ctx context.Context, _ *cli.Command, conn *pgx.Conn) error {
			if err := pgslots.SetEnabled(ctx, conn, enabled); err != nil {
				return err
			}
			fmt.Println(done)
			return nil
		}),
	}
}
