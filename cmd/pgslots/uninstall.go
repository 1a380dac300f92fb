package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/pgslots/schema"
)

func uninstallCommand() *cli.Command {
	return &cli.Command{
		Name:  "uninstall",
		Usage: "remove pgslots and all its limits from a database",
		Description: "Clients that still call slot_acquire() will fail. To stop queuing and keep them working, use \"pgslots disable\".\n\n" +
			"Example:\n  pgslots uninstall",
		Flags: []cli.Flag{&cli.BoolFlag{Name: "force", Usage: "go ahead although transactions hold or wait for slots, or messages are undelivered"}},
		Action: func(ctx context.Context, cmd *cli.Command) error {
			config, err := connectionConfig(cmd)
			if err != nil {
				return err
			}
			removed, err := schema.Uninstall(ctx, config, cmd.Bool("force"))
			switch {
			case errors.Is(err, schema.ErrInUse):
				return fmt.Errorf("%w\nhint: stop those clients and work those messages first, or add --force", err)
			case err != nil:
				return err
			case removed:
				fmt.Println("Removed pgslots.")
			default:
				fmt.Println("pgslots is not installed in this database.")
			}
			return nil
		},
	}
}
