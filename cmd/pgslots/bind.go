package main

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/ops/policy"
	"github.com/pgslots/pgslots/pgslots"
)

func bindCommand() *cli.Command {
	return &cli.Command{
		Name: "bind", ArgsUsage: "QUEUE ROLE", Usage: "make a queue the one that a role and its members use",
		Description: "Example:\n  pgslots queue bind exports analysts\n  pgslots queue bind jobs app --when 'application_name=worker*'",
		Flags:       []cli.Flag{whenFlag("bind only the calls in which `SETTING=PATTERN` holds; * is any text")},
		Action: connected(func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
			queue, role := argument(cmd, 0), argument(cmd, 1)
			done := fmt.Sprintf("Queue %s now serves role %s", queue, role)
			when, err := condition(cmd)
			switch {
			case err != nil:
			case when == nil:
				err = pgslots.BindRole(ctx, conn, queue, role)
			default:
				err, done = pgslots.BindRoleWhen(ctx, conn, queue, role, when.Setting, when.Pattern), done+" when "+when.String()
			}
			if err == nil {
				fmt.Println(display.Text(done + "."))
			}
			return err
		}),
	}
}

func unbindCommand() *cli.Command {
	return &cli.Command{
		Name: "unbind", ArgsUsage: "ROLE", Usage: "take a role off its queue",
		Description: "Example:\n  pgslots queue unbind analysts\n  pgslots queue unbind app --when 'application_name=worker*'",
		Flags:       []cli.Flag{whenFlag("remove the binding with this `SETTING=PATTERN` instead of the plain one")},
		Action: connected(func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
			role := argument(cmd, 0)
			done := fmt.Sprintf("Role %s is bound to no queue", role)
			when, err := condition(cmd)
			switch {
			case err != nil:
			case when == nil:
				err = pgslots.UnbindRole(ctx, conn, role)
			default:
				err, done = pgslots.UnbindRoleWhen(ctx, conn, role, when.Setting, when.Pattern), done+" when "+when.String()
			}
			if err != nil {
				return err
			}
			fmt.Println(display.Text(done + "."))
			status, err := pgslots.ReadStatus(ctx, conn)
			for _, b := range status.Bindings {
				if b.Role == role && b.Setting != "" {
					fmt.Println(display.Text(fmt.Sprintf("It still uses queue %s when %s=%s.", b.Queue, b.Setting, b.Pattern)))
				}
			}
			return err
		}),
	}
}

func whenFlag(usage string) cli.Flag {
	return &cli.StringFlag{Name: "when", Usage: usage, OnlyOnce: true}
}

func condition(cmd *cli.Command) (*policy.Condition, error) {
	if !cmd.IsSet("when") {
		return nil, nil
	}
	c, err := policy.ParseCondition(cmd.String("when"))
	if err != nil {
		return nil, usagef(cmd, "--when: %w", err)
	}
	return &c, nil
}
