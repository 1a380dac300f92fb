package slots_test

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/admit"
	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/batch"
)

func TestOnlyABackendThatEndsWithItsClientGetsSessionLocks(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		route func(h.T, string) string
		own   bool
	}{
		"NAT":                           {h.Gateway{}.Before, true},
		"Neon":                          {h.Gateway{HidesPID: true}.Before, true},
		"a pool for each name":          {h.Gateway{HidesPID: true, KeepsBackends: true}.Before, false},
		"a pooler that names true pids": {h.Gateway{KeepsBackends: true}.Before, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := h.NewDB(t)
			db.Admin.Exec("SELECT pgslots.create_queue('reports', 1), pgslots.batch_set_destination('events')")
			pool := h.Pool(t, c.route(t, db.DSN), 2)
			h.Check(t, pgslots.Hold(t.Context(), pool, pgslots.Options{Queue: "reports"}, func(context.Context) error {
				h.AwaitValue(db.Admin, c.own, "SELECT state = 'idle' FROM pg_stat_activity WHERE pid IN (SELECT pid FROM pgslots.tickets)")
				return nil
			}))

			turns := pgslots.Options{Queue: "reports", Line: pgslots.NewLineWith(pgslots.LineConfig{Turn: time.Hour})}
			h.Check(t, pgslots.BeginFunc(t.Context(), pool, turns, func(tx pgx.Tx) error {
				var inTurn bool
				err := tx.QueryRow(t.Context(), "SELECT (pgslots._own_ticket()).of_session").Scan(&inTurn)
				h.Equal(t, "a turn", inTurn, c.own)
				return err
			}))

			ctx, stop := context.WithCancel(t.Context())
			defer stop()
			db.Admin.Exec("SELECT pgslots.batch_enqueue('events', 'x')")
			registered := make(chan bool, 1)
			ended := h.Go(func() error {
				return batch.Work(ctx, pool, batch.Config{Handlers: map[string]batch.Handler{"events": batch.AtLeastOnce(func(ctx context.Context, _ batch.Batch) error {
					var found bool
					err := pool.QueryRow(ctx, "SELECT EXISTS (SELECT FROM pgslots._locks() WHERE pgslots._kind_of(key) = 'consumer')").Scan(&found)
					registered <- found
					return err
				})}})
			})
			h.Equal(t, "a registered worker", h.Receive(t, "the batch", registered), c.own)
			stop()
			h.Check(t, h.Receive(t, "the worker's end", ended))
		})
	}
}

func TestATrialLoginThatFailsProvesNothing(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("single")
	db.Admin.Exec("ALTER ROLE " + role.Name + " CONNECTION LIMIT 1")
	conn := h.Connect(t, h.Gateway{HidesPID: true}.Before(t, role.DSN)).Conn
	h.ErrorIs(t, admit.CheckSession(t.Context(), conn.PgConn(), &conn.Config().Config), admit.ErrUnproven)
	direct, err := admit.IsDirect(t.Context(), conn)
	h.Check(t, err)
	h.Equal(t, "direct", direct, false)

	db.Admin.Exec("ALTER ROLE " + role.Name + " CONNECTION LIMIT 2")
	h.Check(t, admit.CheckSession(t.Context(), conn.PgConn(), &conn.Config().Config))
}
