package main

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/ops/census"
)

func allDatabasesFlag() cli.Flag {
	return &cli.BoolFlag{Name: "all-databases", Usage: "do it in each database of the server that you may connect to, apart from templates"}
}

// inDatabases runs the action for the command's database, or with --all-databases for each in turn, also after a failure.
func inDatabases(ctx context.Context, cmd *cli.Command, action func(configurer) error) error {
	if !cmd.Bool("all-databases") {
		return action(connectionConfig)
	}
	var databases, failed []string
	err := connected(func(ctx context.Context, _ *cli.Command, conn *pgx.Conn) (err error) {
		databases, err = census.Databases(ctx, conn)
		return err
	})(ctx, cmd)
	for _, database := range databases {
		fmt.Printf("Database %s:\n", display.Text(database))
		err := action(func(cmd *cli.Command) (*pgx.ConnConfig, error) {
			config, err := connectionConfig(cmd)
			if err == nil {
				config.Database = database
			}
			return config, err
		})
		if ctx.Err() != nil {
			return ctx.Err()
		} else if err != nil {
			warn(fmt.Sprintf("in database %q: %v", database, err))
			failed = append(failed, database)
		}
	}
	if failed != nil {
		return fmt.Errorf("it failed in %d of %d databases: %q", len(failed), len(databases), failed)
	}
	return err
}
