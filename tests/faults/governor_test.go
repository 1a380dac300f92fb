package faults_test

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/govern"
)

const governorsFloor = 2

// govern follows a failover as it would with a host name that moves.
func (c client) govern(ctx context.Context, _ *rand.Rand) error {
	connection := c.pool.Config().ConnConfig
	connection.DialFunc = func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, fmt.Sprint("127.0.0.1:", c.spec.port()))
	}
	// It fails only at its start, which no fault meets.
	must(govern.Run(ctx, connection, govern.Config{
		Queue: "total", Floor: new(governorsFloor), Signals: []govern.Signal{{SQL: "SELECT strain FROM health", Below: 1}},
		Logger: slog.New(slog.DiscardHandler),
	}))
	return nil
}

// slotsWithheld counts the slots that the governor holds with nobody beside it.
const slotsWithheld = `
	SELECT count(*) FROM (
		SELECT FROM pg_locks LEFT JOIN pg_stat_activity USING (pid)
		WHERE locktype = 'advisory' AND granted AND classid::bigint >> 12 = x'70732'::bigint
		GROUP BY classid, objid HAVING bool_and(application_name IS NOT DISTINCT FROM 'pgslots govern')) slots`

// switchGovernor kills the governor, or starts one and checks its first cut. That one then meets whatever faults come next.
func (w *world) switchGovernor() {
	if w.governor != nil {
		w.governor.kill()
		w.governor = nil
		h.AwaitValue(w.admin, 0, "SELECT count(governor_pid) FROM pgslots.queues")
		return
	}
	w.setLimit(governorsFloor + 1)
	w.admin.Exec("UPDATE health SET strain = 10")
	w.governor = w.start(w.spec("governor", "server", ""))
	h.AwaitValue(w.admin, governorsFloor, "SELECT effective_limit FROM pgslots.queues WHERE queue = 'total'")
	h.AwaitValue(w.admin, 1, slotsWithheld)
	w.cut(governorsFloor, w.awaitProgress)
	w.admin.Exec("UPDATE health SET strain = $1", 10*w.random.IntN(2))
}
