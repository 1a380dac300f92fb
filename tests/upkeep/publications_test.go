package upkeep_test

import (
	"fmt"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/schema"
)

func TestMigrateRefusesToStopASubscriberAndItsCureWorks(t *testing.T) {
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

	out := h.Run(t, h.CLI(t, nil, "migrate", "--dsn", publisher.DSN))
	h.Contains(t, out.Stderr, `publication "everything" will`, `"pgslots migrate" on every subscriber`, "--yes")
	h.Equal(t, "exit code", out.Code, 1)
	publisher.Admin.Exec("INSERT INTO orders VALUES (0)")
	h.AwaitValue(subscriber.Admin, 1, "SELECT count(*) FROM orders")

	out = h.Succeed(t, h.CLI(t, nil, "migrate", "--yes", "--dsn", publisher.DSN))
	h.Equal(t, "times warned", strings.Count(out.Stderr, "warning:"), 1)
	report := h.Succeed(t, h.CLI(t, nil, "doctor", "--dsn", publisher.DSN)).Stdout
	h.Contains(t, report, "warning  publications", `"everything"`, "every subscriber")
	h.Equal(t, "a harmless publication named", strings.Contains(report, "narrow"), false)

	publisher.Admin.Exec("INSERT INTO orders VALUES (1)")
	h.Expect(subscriber.Admin, 1, "SELECT count(*) FROM orders")
	subscriber.Upgrade()
	h.AwaitValue(subscriber.Admin, 2, "SELECT count(*) FROM orders")

	h.Equal(t, "warnings when nothing is added", len(publisher.Upgrade().Warnings), 0)
	publisher.Admin.Exec("SELECT pgslots.create_queue('etl', 1); INSERT INTO orders VALUES (2)")
	h.AwaitValue(subscriber.Admin, 3, "SELECT count(*) FROM orders")

	// Neither a repeat nor an uninstall sends anything.
	h.Succeed(t, h.CLI(t, nil, "uninstall", "--dsn", subscriber.DSN))
	h.Succeed(t, h.CLI(t, nil, "migrate", "--dsn", publisher.DSN))
	h.Succeed(t, h.CLI(t, nil, "uninstall", "--dsn", publisher.DSN))
	publisher.Admin.Exec("INSERT INTO orders VALUES (3)")
	h.AwaitValue(subscriber.Admin, 4, "SELECT count(*) FROM orders")
}

func TestEveryWayToMigrateRefusesEveryPublicationOfOurTables(t *testing.T) {
	t.Parallel()
	for what, released := range map[string]int{"ALL TABLES": 2, "TABLE pgslots._queue": 3, "TABLES IN SCHEMA pgslots": 0} {
		t.Run(what, func(t *testing.T) {
			t.Parallel()
			var db *h.DB
			if released > 0 {
				db = h.NewReleasedDB(t, released)
			} else if db = h.NewEmptyDB(t); db.ServerVersion() < 15 {
				t.Skip("PostgreSQL 14 cannot publish a schema")
			}
			db.Admin.Exec(`CREATE SCHEMA IF NOT EXISTS pgslots; CREATE PUBLICATION nothing; CREATE PUBLICATION "Our limits" FOR ` + what)
			const named = `publication "Our limits" will`
			h.Contains(t, h.Psql(t, db.DSN, "BEGIN;"+h.Succeed(t, h.CLI(t, nil, "migrate", "--print", "--yes")).Stdout+"ROLLBACK").Stderr, named)

			db.Admin.Exec("ALTER DATABASE " + db.Name + " SET client_min_messages = error")
			config := h.Config(t, db.DSN)
			warnings, err := schema.Preflight(t.Context(), config)
			h.Check(t, err)
			h.Contains(t, strings.Join(warnings, "\n"), named)
			_, err = schema.Migrate(t.Context(), config)
			h.ErrorIs(t, err, schema.ErrPublished)
			h.Contains(t, db.Admin.Fails("55Q91", script(t)).Message, named)

			result, err := schema.MigratePublisher(t.Context(), config)
			h.Check(t, err)
			h.Equal(t, "the version after the refusals", result.From, released)
			h.Contains(t, strings.Join(result.Warnings, "\n"), named)
			h.Equal(t, "warnings of a repeat", len(db.Upgrade().Warnings), 0)
			db.Admin.Exec(script(t))
		})
	}
}

// A publication forbids updates and deletes on a table whose rows a subscriber could not identify.
func TestEveryTableHasAReplicaIdentity(t *testing.T) {
	t.Parallel()
	h.Expect(h.NewDB(t).Admin, "", `SELECT coalesce(string_agg(relname, ', '), '') FROM pg_class
		WHERE relnamespace = 'pgslots'::regnamespace AND relkind = 'r' AND relpersistence = 'p'
		  AND relreplident <> 'f' AND pg_get_replica_identity_index(oid) IS NULL`)
}
