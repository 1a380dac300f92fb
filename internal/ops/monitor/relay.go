package monitor

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/internal/ops/history"
	"github.com/pgslots/pgslots/pgslots"
)

// pauseAfterFailure keeps a role that may not record from filling the server's log with errors.
const pauseAfterFailure = 30 * time.Second

// Relay writes the events of a process that has no monitor, until the context ends. It connects only when there is one.
func Relay(alive context.Context, recorder *history.Recorder, pool *pgxpool.Pool, logger *slog.Logger) {
	var logged bool
	for pause, lives := shortestInterval, true; lives; {
		lives, pause = interrupt.Sleep(alive, pause), shortestInterval
		ctx, cancel := interrupt.CleanupContext(alive)
		_, err := recorder.Write(ctx, pool)
		cancel()
		if err = explain(err); errors.Is(err, errNotAllowed) || errors.Is(err, pgslots.ErrNotInstalled) {
			recorder.DropEvents()
			pause = pauseAfterFailure
		}
		if err != nil && !logged {
			logged = true
			logger.Info("cannot record an event in the history", "reason", err)
		}
	}
}
