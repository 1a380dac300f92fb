package harness

import (
	"context"
	"fmt"
	"strings"

	"github.com/pgslots/pgslots/internal/localpg"
)

// LogicalClone makes the green side of a blue/green upgrade: a standby that is promoted, and from that point on follows
// all tables of blue's database "postgres" by logical replication. Blue may be in use meanwhile.
func LogicalClone(t T, blue *localpg.Cluster) *localpg.Cluster {
	t.Helper()
	publisher := Connect(t, blue.DSN()).Exec("CREATE PUBLICATION green FOR ALL TABLES")
	publisher.Exec("SELECT pg_create_logical_replication_slot('green', 'pgoutput')")
	green := Standby(t, blue)
	// Not pg_promote(), whose own snapshot can hold up the replay that it waits for.
	Check(t, green.Tool(context.Background(), "pg_ctl", "promote", "--pgdata", green.Data))
	subscriber := Connect(t, green.DSN())
	subscriber.Exec("DROP PUBLICATION green").Exec(fmt.Sprintf(
		"CREATE SUBSCRIPTION green CONNECTION '%s' PUBLICATION green WITH (create_slot = false, copy_data = false, enabled = false)",
		strings.ReplaceAll(blue.DSN(), "'", "''")))
	subscriber.Exec("SELECT pg_replication_origin_advance('pg_' || oid, pg_last_wal_replay_lsn()) FROM pg_subscription")
	subscriber.Exec("ALTER SUBSCRIPTION green ENABLE")
	Check(t, publisher.Conn.Close(context.Background()))
	return green
}

// EndSubscription waits until the subscription "green" has all that the publisher has committed, and drops it.
func EndSubscription(publisher, subscriber *Session) {
	publisher.t.Helper()
	AwaitValue(subscriber, 0, "SELECT count(*) FROM pg_subscription_rel WHERE srsubstate NOT IN ('s', 'r')")
	// A change for the subscriber to apply, after all others.
	before := Value[string](publisher, "SELECT pg_current_wal_insert_lsn()::text")
	publisher.Exec("UPDATE pgslots._batch_destination SET dropped = dropped")
	AwaitValue(subscriber, true, "SELECT coalesce(max(remote_lsn) > $1::text::pg_lsn, false) FROM pg_replication_origin_status", before)
	subscriber.Exec("DROP SUBSCRIPTION green")
}
