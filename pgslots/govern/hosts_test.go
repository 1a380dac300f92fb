package govern_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/govern"
)

func refusal(t *testing.T, dsn string, config govern.Config) error {
	ctx, cancel := context.WithTimeout(t.Context(), h.Patience)
	defer cancel()
	return govern.Run(ctx, h.Config(t, dsn), config)
}

func TestItGovernsThroughNeonsEndpointButThroughNoPooler(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(2)
	config := govern.Config{Queue: role.Name, Floor: new(1), Signals: dial(db)}
	neon := h.Gateway{HidesPID: true}
	for _, mode := range []string{"transaction", "session"} {
		pooler := h.PgBouncer(t, db.DSN, mode, 2)
		// Neon's pooled endpoint is the second.
		for _, dsn := range []string{pooler, neon.Before(t, pooler)} {
			h.Contains(t, fmt.Sprint(refusal(t, dsn, config)), "server itself")
		}
	}
	db.AwaitNoLocks()

	g := start(t, neon.Before(t, db.DSN), config)
	awaitLimit(db.Admin, 1)
	g.stop()
	db.AwaitNoLocks()
}

func TestOnAuroraItReadsAurorasLagAndElsewhereRefusesToStart(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(2)
	db.Admin.Exec(`ALTER FUNCTION pg_catalog.pg_current_wal_flush_lsn RENAME TO hidden;
		CREATE FUNCTION pg_catalog.pg_current_wal_flush_lsn() RETURNS pg_lsn LANGUAGE plpgsql
		AS $$ BEGIN RAISE 'wal_level must be set to ''logical''' USING ERRCODE = '55000'; END $$`)
	config := govern.Config{Queue: role.Name, Floor: new(1), ReplicaLag: time.Second}
	err := refusal(t, db.DSN, config)
	h.ErrorIs(t, err, pgslots.ErrInvalid)
	h.Contains(t, err.Error(), "write a signal", "wal_level")

	db.Admin.Exec(`CREATE TABLE nodes (session_id text, replica_lag_in_msec real);
		INSERT INTO nodes VALUES ('MASTER_SESSION_ID', NULL), ('a', 20), ('b', 2500);
		CREATE FUNCTION pg_catalog.aurora_replica_status() RETURNS SETOF nodes LANGUAGE sql AS 'TABLE public.nodes'`)
	g := start(t, db.DSN, config)
	g.awaitLog(`to=1 reason="replica_lag is 2.5s`)
	db.Hold(role)
	db.Admin.Exec("DELETE FROM nodes WHERE session_id = 'b'")
	g.awaitLog(`to=2 reason="the queue is full, and replica_lag is 20ms`)
	db.Admin.Exec("DELETE FROM nodes WHERE session_id = 'a'")
	g.awaitLog("no standby is connected")
}

// An RDS blue/green deployment watches for DDL with an event trigger.
func TestAGovernorRunsNoDDLThoughAChangeOfLimitDoes(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(2)
	signals := dial(db)
	db.Admin.Exec(`CREATE FUNCTION degrade() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'DDL'; END $$;
		CREATE EVENT TRIGGER blue_green ON ddl_command_start EXECUTE FUNCTION degrade()`)
	for _, change := range []string{"set_role_limit($1, 3)", "pause_queue($1)", "set_enabled($1 = '')"} {
		db.Admin.Fails("09000", "SELECT pgslots."+change, role.Name)
	}
	g := start(t, db.DSN, govern.Config{Queue: role.Name, Floor: new(1), Signals: signals})
	awaitLimit(db.Admin, 1)
	db.Hold(role)
	waiter := db.Wait(role)
	db.Admin.Exec("UPDATE dial SET value = 0")
	waiter.Admitted()
	g.awaitLog("from=1 to=2")
}
