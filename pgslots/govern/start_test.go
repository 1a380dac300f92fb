package govern_test

import (
	"context"
	"fmt"
	"log/slog"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/govern"
)

func TestHowARoleHasSetPrintingChangesNoSignalAndNoName(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	const queue = "rapports d'été 報告"
	role := db.Role("governor")
	db.Admin.Exec("SELECT pgslots.create_queue($1, 2)", queue)
	db.Admin.Exec(fmt.Sprintf("ALTER ROLE %s SET extra_float_digits = -15; ALTER ROLE %[1]s SET client_encoding = 'LATIN1'", role.Name))
	connection := h.Config(t, role.DSN)
	delete(connection.RuntimeParams, "client_encoding")
	startWith(t, connection, govern.Config{Queue: queue, Signals: []govern.Signal{{SQL: "SELECT 14.5::float8", Below: 12}}}).awaitLog("signal_1 is 14.5,")
}

func TestAGovernorWaitsForADatabaseThatIsNotUpYet(t *testing.T) {
	t.Parallel()
	server, _ := newPrimary(t)
	h.Check(t, server.Stop(t.Context()))
	g := start(t, server.DSN(), govern.Config{Queue: "backfill", Latency: h.Patience})
	g.awaitLog("cannot reach the server")
	h.Check(t, server.Start(t.Context()))
	g.awaitLog("governing")

	wrong := h.Config(t, server.DSN())
	wrong.Password = "guess"
	ctx, cancel := context.WithTimeout(t.Context(), h.Patience)
	defer cancel()
	h.WantSQLState(t, "a wrong password", govern.Run(ctx, wrong, govern.Config{Queue: "backfill", Latency: 1, Logger: slog.New(slog.DiscardHandler)}), "28P01")
}
