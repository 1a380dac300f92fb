package main

import (
	"context"
	"fmt"

	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/pgslots/schema"
)

func migrateCommand() *cli.Command {
	return &cli.Command{
		Name:  "migrate",
		Usage: "install pgslots in a database, or upgrade it",
		Description: "Run it as the database's owner. It is safe to repeat, and keeps limits and grants.\n\n" +
			"Example:\n  pgslots migrate --dsn postgres://owner@localhost/app\n  pgslots migrate --print > V7__pgslots.sql",
		Flags: []cli.Flag{&cli.BoolFlag{Name: "print", Usage: "print the SQL, for psql or Flyway, and do not connect"}},
		Action: func(ctx context.Context, cmd *cli.Command) error {
			if cmd.Bool("print") {
				script, err := schema.Script()
				if err == nil {
					_, err = fmt.Print(script)
				}
				return err
			}
			config, err := connectionConfig(cmd)
			if err != nil {
				return err
			}
			result, err := schema.Migrate(ctx, config)
			if err != nil {
				return err
			}
			for _, warning := range result.Warnings {
				warn(warning)
			}
			switch result.From {
			case 0:
				fmt.Printf("Installed pgslots, schema version %d.\n", result.To)
			case result.To:
				fmt.Printf("pgslots is up to date, schema version %d.\n", result.To)
			default:
				fmt.Printf("Upgraded pgslots from schema version %d to %d.\n", result.From, result.To)
			}
			return nil
		},
	}
}
