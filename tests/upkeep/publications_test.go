package upkeep_test

import (
	"fmt"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestMigrateWarnsOfAPublicationAndItsCureWorks(t *testing.T) {
	t.Parallel()
	server := h.OwnServer(t, "wal_retrieve_retry_interval=20ms")
	publisher, subscriber := h.NewDBOn(t, server), h.NewDBOn(t, server)
	for _, db := range []*h.DB{publisher, subscriber} {
		h.Succeed(t, h.CLI(t, nil, "uninstall", "--dsn", db.DSN))
		db.Admin.Exec("CREATE TABLE orders (id integer PRIMARY KEY)")
	}
	publisher.Admin.Exec("CREATE PUBLICATION everything FOR ALL TABLES; CREATE PUBLICATION narrow FOR TABLE orders").
		Exec("SELECT pg_create_logical_replication_slot('follower', 'pgoutput')")
	subscriber.Admin.Exec(fmt.Sprintf("CREATE SUBSCRIPTION follower CONNECTION '%s' PUBLICATION everything WITH (create_slot = false, copy_data = false)", publisher.DSN))
	t.Cleanup(func() { subscriber.Admin.Exec("DROP SUBSCRIPTION follower") })

	out := h.Succeed(t, h.CLI(t, nil, "migrate", "--dsn", publisher.DSN))
	h.Contains(t, out.Stderr, `publication "everything" will`, `"pgslots migrate" on every subscriber`)
	h.Equal(t, "times warned", strings.Count(out.Stderr, "warning:"), 1)
	report := h.Succeed(t, h.CLI(t, nil, "doctor", "--dsn", publisher.DSN)).Stdout
	h.Contains(t, report, "warning  publications", `"everything"`, "every subscriber")
	h.Equal(t, "a harmless publication named", strings.Contains(report, "narrow"), false)

	publisher.Admin.Exec("INSERT INTO orders VALUES (1)")
	h.Expect(subscriber.Admin, 0, "SELECT count(*) FROM orders")
	subscriber.Upgrade()
	h.AwaitValue(subscriber.Admin, 1, "SELECT count(*) FROM orders")

	h.Equal(t, "warnings when nothing is added", len(publisher.Upgrade().Warnings), 0)
	publisher.Admin.Exec("SELECT pgslots.create_queue('etl', 1); INSERT INTO orders VALUES (2)")
	h.AwaitValue(subscriber.Admin, 2, "SELECT count(*) FROM orders")
}

func TestAnUpgradeWarnsOfAPublicationOfOurTables(t *testing.T) {
	t.Parallel()
	db := h.NewReleasedDB(t, 2)
	db.Admin.Exec(`CREATE PUBLICATION everything FOR ALL TABLES; CREATE PUBLICATION "Our limits" FOR TABLE pgslots._queue; CREATE PUBLICATION nothing`)
	const warning = `publication "Our limits", "everything" will`
	h.Contains(t, h.Psql(t, db.DSN, "BEGIN;"+script(t)+"ROLLBACK").Stderr, warning)
	db.Admin.Exec("ALTER DATABASE " + db.Name + " SET client_min_messages = error")
	h.Contains(t, strings.Join(db.Upgrade().Warnings, "\n"), warning)
}

// A publication forbids updates and deletes on a table whose rows a subscriber could not identify.
func TestEveryTableHasAReplicaIdentity(t *testing.T) {
	t.Parallel()
	h.Expect(h.NewDB(t).Admin, "", `SELECT coalesce(string_agg(relname, ', '), '') FROM pg_class
		WHERE relnamespace = 'pgslots'::regnamespace AND relkind = 'r' AND relpersistence = 'p'
		  AND relreplident <> 'f' AND pg_get_replica_identity_index(oid) IS NULL`)
}
