package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"

	"github.com/dustin/go-humanize/english"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/batch"
)

func batchWorkCommand() *cli.Command {
	return &cli.Command{
		Name: "work", ArgsUsage: "DESTINATION", Usage: "write a destination's JSON messages into a table, each exactly once",
		Description: "Each key of a message names a column. It runs until it is interrupted, and then finishes its batch.\n\n" +
			"Example:\n  pgslots batch work events --table public.events --until-empty",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "table", Usage: "the `table`, named as in SQL"},
			&cli.IntFlag{Name: "workers", Value: 1, Usage: "the `number` of batches to write at once, up to 64"},
			&cli.StringFlag{Name: "queue", Usage: "take a slot of this `queue`, instead of the role's, for each batch"},
			keyFlag(),
			&cli.BoolFlag{Name: "until-empty", Usage: "stop when no message is left; fail if any became a dead letter"},
		},
		Action: runBatchWork,
	}
}

func runBatchWork(ctx context.Context, cmd *cli.Command) error {
	destination, table, workers := argument(cmd, 0), cmd.String("table"), cmd.Int("workers")
	if table == "" {
		return usagef(cmd, "give the table to write to, as --table TABLE")
	}
	if workers < 1 || workers > 64 {
		return usagef(cmd, "--workers must be 1 to 64")
	}
	pool, err := openPool(ctx, cmd, workers+1, plainConfig)
	if err != nil {
		return err
	}
	defer pool.Close()
	slots := pgslots.Options{Queue: cmd.String("queue"), Key: cmd.String("key")}
	if err := batch.CheckTable(ctx, pool, table); err != nil {
		return err
	}
	if tx, err := pgslots.TryBegin(ctx, pool, slots); err == nil {
		_ = tx.Rollback(ctx)
	} else if !errors.Is(err, pgslots.ErrBusy) {
		return err
	}
	deadLetters := func() (int64, error) {
		if !cmd.Bool("until-empty") {
			return 0, nil
		}
		statuses, err := batch.ReadStatus(context.WithoutCancel(ctx), pool)
		if i := slices.IndexFunc(statuses, func(s batch.Status) bool { return s.Destination == destination }); i >= 0 {
			return statuses[i].DeadLetters, nil
		}
		return 0, err
	}
	before, err := deadLetters()
	if err != nil {
		return err
	}

	if err := batch.Work(ctx, pool, batch.Config{
		Handlers: map[string]batch.Handler{destination: batch.Table(table)}, Workers: workers, Slots: &slots,
		UntilEmpty: cmd.Bool("until-empty"), Logger: slog.New(slog.NewTextHandler(os.Stderr, nil)),
	}); err != nil || !cmd.Bool("until-empty") {
		return err
	}
	after, err := deadLetters()
	switch {
	case err != nil || ctx.Err() != nil:
		return cmp.Or(err, ctx.Err())
	case after > before:
		return fmt.Errorf("%s; \"pgslots batch dead list %s\" shows why",
			english.Plural(int(after-before), "message became a dead letter", "messages became dead letters"), destination)
	}
	fmt.Println("No message is left.")
	return nil
}
