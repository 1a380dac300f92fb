//go:build clients

package clients_test

import (
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestDriversSeeNoDifferenceThroughTheProxy(t *testing.T) {
	for _, file := range []string{"tour.py", "Tour.java"} {
		t.Run(file, func(t *testing.T) {
			t.Parallel()
			db := h.NewDB(t)
			role, gauge := db.LimitedRole(2), db.Gauge(2)
			args := interpreter(t, absolute(t, "testdata/"+file))
			dsn := h.Via(t, h.StartProxy(t, db.DSN).Address, role.DSN)

			proxied := h.Succeed(t, connecting(t, dsn, args))
			gauge.LimitHeld(48)
			db.AwaitNoLocks()
			h.Equal(t, "output", proxied, h.Succeed(t, connecting(t, role.DSN, args)))
			h.Contains(t, proxied.Stdout, "23505", "25P02", "57014", "copied 2", "heard hello", "sum 55")
			h.Equal(t, "the gauge sees a direct connection exceed the limit", gauge.Excess() > 0, true)

			// The program loses its slots in the middle, by its own call, and gets them back.
			db.Admin.Exec("GRANT EXECUTE ON FUNCTION pgslots.pause_queue, pgslots.resume_queue TO PUBLIC")
			refused := h.Succeed(t, connecting(t, dsn, append(args, role.Name, h.Address(t, db.DSN))))
			h.Equal(t, "refusals", refused.Stdout, "55Q02\n55Q02\n25P02\n1\n")
		})
	}
}
