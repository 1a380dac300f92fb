package pgslots_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
)

func TestAHoldOutlastsTimeoutsAndNoticesItsLoss(t *testing.T) {
	t.Parallel()
	for _, route := range []string{"direct", "pooler"} {
		t.Run(route, func(t *testing.T) {
			t.Parallel()
			db := h.NewDB(t)
			role := db.Role("reports")
			db.Admin.Exec("SELECT pgslots.set_role_limit($1, 1, idle_timeout => '1ms')", role.Name)
			db.Admin.Exec("ALTER ROLE " + role.Name + " SET default_transaction_isolation = serializable")
			if db.ServerVersion() >= 17 {
				db.Admin.Exec("ALTER ROLE " + role.Name + " SET transaction_timeout = '1s'")
			}
			dsn := role.DSN
			if route == "pooler" {
				dsn = h.PgBouncer(t, dsn, "transaction", 3)
			}
			pool := h.Pool(t, dsn, 3)
			never := func(context.Context) error { return errors.New("ran beyond the limit") }

			err := pgslots.Hold(t.Context(), pool, pgslots.Options{}, func(ctx context.Context) error {
				// Longer than a heartbeat.
				h.ErrorIs(t, pgslots.Hold(ctx, pool, pgslots.Options{Timeout: 1200 * time.Millisecond}, never), pgslots.ErrTimeout)
				h.Check(t, context.Cause(ctx))
				h.AwaitValue(db.Admin, [2]bool{true, route == "pooler"},
					"SELECT ARRAY[backend_xmin IS NULL, idle] FROM pgslots.tickets JOIN pg_stat_activity USING (pid) LIMIT 1")
				db.Admin.Exec("SELECT pg_terminate_backend(pid) FROM pgslots.tickets")
				h.Receive(t, "the end of the context", ctx.Done())
				h.ErrorIs(t, context.Cause(ctx), pgslots.ErrSlotLost)
				return nil
			})
			h.ErrorIs(t, err, pgslots.ErrSlotLost)

			ctx, cancel := context.WithCancel(t.Context())
			h.ErrorIs(t, pgslots.Hold(ctx, pool, pgslots.Options{}, func(ctx context.Context) error {
				cancel()
				db.AwaitCounts(1, 0)
				return ctx.Err()
			}), context.Canceled)
			h.Expect(db.Admin, 0, "SELECT count(*) FROM pgslots.tickets")
		})
	}
}

func TestAHoldLeavesItsConnectionAsItWas(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	s := db.Connect(role).Exec("SET idle_session_timeout = '1h'")
	nothing := func(context.Context) error { return nil }
	h.ErrorIs(t, pgslots.Hold(t.Context(), s.Conn, pgslots.Options{Queue: "nowhere"}, nothing), pgslots.ErrNotFound)
	h.ErrorIs(t, pgslots.Hold(t.Context(), s.Conn, at(pgx.Serializable), nothing), pgslots.ErrInvalid)

	holder := db.Hold(role)
	ctx, cancel := context.WithCancel(t.Context())
	waiting := h.Go(func() error { return pgslots.Hold(ctx, s.Conn, pgslots.Options{}, nothing) })
	db.AwaitCounts(1, 1)
	cancel()
	h.ErrorIs(t, h.Receive(t, "the cancel", waiting), context.Canceled)
	holder.Exec("COMMIT")

	func() {
		defer func() { h.Equal(t, "the panic", recover(), "boom") }()
		_ = pgslots.Hold(t.Context(), s.Conn, pgslots.Options{}, func(context.Context) error { panic("boom") })
	}()
	db.AwaitNoLocks()
	h.Expect(s, "1h", "SHOW idle_session_timeout")
	h.Equal(t, "notices", len(s.Notices), 0)
}
