package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/cmd/pgslots/internal/demo"
	"github.com/pgslots/pgslots/pgslots/pgtest"
)

func demoCommand() *cli.Command {
	return &cli.Command{
		Name:  "demo",
		Usage: "measure web transactions beside a flood of reports, without a limit and with one",
		Description: "It runs on a throwaway server, and ignores PGSLOTS_DSN and DATABASE_URL. With --dsn it runs on that server,\n" +
			"in a scratch database that it removes; that needs CREATEDB, and saturates the server while it lasts.\n\n" +
			"Example:\n  pgslots demo\n  pgslots demo --mixed\n  pgslots demo --tenants\n  pgslots demo --govern",
		Flags: []cli.Flag{
			&cli.IntFlag{Name: "active-limit", Value: 1, Usage: "the `number` of active reports allowed in the second run"},
			&cli.IntFlag{Name: "reporters", Value: 32, Usage: "the `number` of clients that run reports"},
			&cli.StringFlag{Name: "duration", Value: "6s", Usage: "the `duration` of each run"},
			&cli.BoolFlag{Name: "mixed", Usage: "run both kinds as one role through the proxy instead: with no limit, a plain one, and --slower-than"},
			&cli.BoolFlag{Name: "tenants", Usage: "measure tenants with unequal transactions instead, without keys and with them, under a limit of 8"},
			&cli.BoolFlag{Name: "govern", Usage: "let a governor find the limit instead, starting from 16"},
		},
		Action: func(ctx context.Context, cmd *cli.Command) (err error) {
			duration, err := positiveDuration(cmd, "duration")
			if err != nil {
				return err
			}
			config := demo.Config{Limit: cmd.Int("active-limit"), Reporters: cmd.Int("reporters"), Duration: duration}
			run := demo.Run
			switch {
			case cmd.Bool("tenants") && cmd.Bool("govern"), cmd.Bool("mixed") && (cmd.Bool("tenants") || cmd.Bool("govern")):
				return usagef(cmd, "--mixed, --tenants and --govern are different demos; choose one")
			case cmd.Bool("mixed"):
				if run = demo.RunMixed; !cmd.IsSet("reporters") {
					config.Reporters = 16
				}
			case cmd.Bool("tenants"):
				if run = demo.RunTenants; !cmd.IsSet("active-limit") {
					config.Limit = min(8, config.Reporters)
				}
			case cmd.Bool("govern"):
				if run = demo.RunGoverned; !cmd.IsSet("active-limit") {
					config.Limit = min(16, config.Reporters)
				}
			}
			if config.Limit < 1 || config.Reporters < config.Limit || config.Reporters > 200 || config.Duration < 100*time.Millisecond {
				return usagef(cmd, "the demo needs 1 <= --active-limit <= --reporters <= 200, and a --duration of at least 100ms")
			}
			server, err := demoServer(ctx, cmd)
			if err != nil {
				return err
			}
			defer func() { err = errors.Join(err, server.Close()) }()
			db, err := server.CreateDatabase(ctx)
			if err != nil {
				return err
			}
			defer func() { err = errors.Join(err, db.Drop(ctx)) }()
			return run(ctx, db.DSN, config, os.Stdout, os.Stderr)
		},
	}
}

func demoServer(ctx context.Context, cmd *cli.Command) (*pgtest.Server, error) {
	if cmd.IsSet("dsn") {
		_, err := connectionConfig(cmd)
		return &pgtest.Server{DSN: cmd.String("dsn")}, err
	}
	fmt.Fprintln(os.Stderr, "Starting a throwaway PostgreSQL server")
	return pgtest.Start(ctx)
}
