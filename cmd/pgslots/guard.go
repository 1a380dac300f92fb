package main

import (
	"context"

	"github.com/urfave/cli/v3"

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
		Action: alone(guardPart),
	}
}

func guardPart(cmd *cli.Command) (part, error) {
	after, err := positiveDuration(cmd, "after")
	return func(ctx context.Context, h *host) error {
		return guard.Run(ctx, h.connection, guard.Options{After: after, Logger: h.logger, Metrics: h.metrics, OnCancel: h.recordCancel})
	}, err
}
