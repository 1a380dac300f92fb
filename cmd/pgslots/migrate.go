package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/urfave/cli/v3"
	"golang.org/x/term"

	"github.com/pgslots/pgslots/pgslots/schema"
)

func migrateCommand() *cli.Command {
	return &cli.Command{
		Name:  "migrate",
		Usage: "install pgslots in a database, or upgrade it",
		Description: "Run it as the database's owner. It is safe to repeat, and keeps limits and grants.\n\n" +
			"Example:\n  pgslots migrate --dsn postgres://owner@localhost/app\n  pgslots migrate --print > V7__pgslots.sql",
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "print", Usage: "print the SQL, for psql or Flyway, and do not connect"},
			&cli.BoolFlag{Name: "yes", Usage: "go on although a publication carries pgslots' tables; migrate its subscribers first"},
			allDatabasesFlag(),
		},
		Action: func(ctx context.Context, cmd *cli.Command) error {
			script := schema.Script
			if cmd.Bool("yes") {
				script = schema.PublisherScript
			}
			if cmd.Bool("print") && cmd.Bool("all-databases") {
				return usagef(cmd, "--print does not connect, so it cannot go with --all-databases")
			} else if cmd.Bool("print") {
				text, err := script()
				if err == nil {
					_, err = fmt.Print(text)
				}
				return err
			}
			return inDatabases(ctx, cmd, func(configure configurer) error { return migrateDatabase(ctx, cmd, configure) })
		},
	}
}

func migrateDatabase(ctx context.Context, cmd *cli.Command, configure configurer) error {
	config, err := configure(cmd)
	if err != nil {
		return err
	}
	var hazards []string
	if !cmd.Bool("yes") && attended() {
		if hazards, err = schema.Preflight(ctx, config); err != nil {
			return err
		}
	}
	for _, hazard := range hazards {
		warn(hazard)
	}
	if len(hazards) > 0 {
		if err := confirmOnTerminal(ctx); err != nil {
			return err
		}
	}
	migrate := schema.Migrate
	if cmd.Bool("yes") || len(hazards) > 0 {
		migrate = schema.MigratePublisher
	}
	result, err := migrate(ctx, config)
	if err != nil {
		return err
	}
	for _, warning := range result.Warnings {
		if !slices.Contains(hazards, warning) {
			warn(warning)
		}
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
}

// attended says that someone can see a question and answer it.
func attended() bool {
	return term.IsTerminal(int(os.Stdin.Fd())) && term.IsTerminal(int(os.Stderr.Fd()))
}

// confirmOnTerminal lets scripts go on.
func confirmOnTerminal(ctx context.Context) error {
	if !attended() {
		return nil
	}
	fmt.Fprint(os.Stderr, "Go on? [y/N] ")
	answer, err := readFile(ctx, "-", func(input io.Reader) (*string, error) {
		lines := bufio.NewScanner(input)
		lines.Scan()
		return new(strings.ToLower(strings.TrimSpace(lines.Text()))), lines.Err()
	})
	if err == nil && *answer != "y" && *answer != "yes" {
		return errors.New("nothing was changed")
	}
	return err
}
