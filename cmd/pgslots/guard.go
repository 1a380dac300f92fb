package main

import (
	"context"
	"log/slog"
	"os"

	"github.com/jackc/pgx/v5"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/urfave/cli/v3"
	"golang.org/x/sync/errgroup"

	"github.com/pgslots/pgslots/internal/ops/guard"
)

func guardCommand() *cli.Command {
	return &cli.Command{
		Name: "guard", Usage: "cancel a schema change that waits for a table while reads and writes pile up behind it",
		Description: "It needs nothing installed. Other roles' statements need pg_read_all_stats and pg_signal_backend.\n" +
			"Connect it to the server itself, since a pooler or the proxy may make it wait just when it is needed.\n\n" +
			"Example:\n  pgslots guard --after 2s",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "after", Value: guard.DefaultAfter.String(), Usage: "cancel once others have stood behind it for this `duration`"},
			&cli.StringFlag{Name: "metrics-listen", Usage: "serve the count of cancels to Prometheus at `HOST:PORT`"},
		},
		Action: runGuard,
	}
}

func runGuard(ctx context.Context, cmd *cli.Command) error {
	after, err := positiveDuration(cmd, "after")
	if err != nil {
		return err
	}
	config, err := plainConfig(cmd)
	if err != nil {
		return err
	}
	// Run would wait for ever for a server whose address is mistyped.
	if err := connectedBy(plainConfig, func(context.Context, *cli.Command, *pgx.Conn) error { return nil })(ctx, cmd); err != nil {
		return err
	}
	logger, registry := slog.New(slog.NewTextHandler(os.Stderr, nil)), prometheus.NewRegistry()
	parts, ctx := errgroup.WithContext(ctx)
	if cmd.IsSet("metrics-listen") {
		listener, err := listen(ctx, cmd, "metrics-listen")
		if err != nil {
			return err
		}
		parts.Go(func() error { return serveRegistry(ctx, listener, logger, registry) })
	}
	parts.Go(func() error {
		return guard.Run(ctx, config, guard.Options{After: after, Logger: logger, Metrics: registry})
	})
	return parts.Wait()
}
