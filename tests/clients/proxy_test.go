//go:build clients

package clients_test

import (
	"database/sql"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"

	_ "github.com/lib/pq"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestDriversSeeNoDifferenceThroughTheProxy(t *testing.T) {
	for file, refusals := range map[string]string{"tour.py": "55Q02\n55Q02\n1\n", "Tour.java": "55Q02\n55Q02\n25P02\n1\n"} {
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

			// Some of its statements pass here and some wait, as the machine has it.
			db.Admin.Exec(`SELECT pgslots.configure_queue($1, '{"slower_than": "5ms"}')`, role.Name)
			sorted := h.Via(t, h.StartProxy(t, db.DSN).Address, role.DSN)
			h.Equal(t, "output with slower_than", h.Succeed(t, connecting(t, sorted, args)), proxied)
			db.Admin.Exec(`SELECT pgslots.configure_queue($1, '{"slower_than": null}')`, role.Name)

			// The program loses its slots in the middle, by its own call, and gets them back.
			db.Admin.Exec("GRANT EXECUTE ON FUNCTION pgslots.pause_queue, pgslots.resume_queue TO PUBLIC")
			refused := h.Succeed(t, connecting(t, dsn, append(args, role.Name, h.Address(t, db.DSN))))
			h.Equal(t, "refusals", refused.Stdout, refusals)
		})
	}
}

// shutQueue has tables to look at, and a role that is refused whenever it needs a slot.
func shutQueue(t *testing.T) (db *h.DB, queue, dsn string) {
	t.Parallel()
	db = h.NewDB(t)
	role := db.LimitedRole(0)
	db.Admin.Exec("SELECT pgslots.alter_queue($1, max_waiting => 0)", role.Name).Exec(`
		CREATE TYPE mood AS ENUM ('calm'); CREATE TABLE owners (id serial PRIMARY KEY);
		CREATE TABLE widgets (id integer PRIMARY KEY CHECK (id > 0), owner integer REFERENCES owners, moods mood[]) PARTITION BY HASH (id);
		CREATE TABLE widgets_0 PARTITION OF widgets FOR VALUES WITH (MODULUS 1, REMAINDER 0); CREATE VIEW shown AS TABLE widgets;
		CREATE POLICY mine ON widgets USING (true); CREATE STATISTICS pairs ON id, owner FROM widgets;
		CREATE TRIGGER same BEFORE UPDATE ON widgets FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger();
		GRANT ALL ON widgets, owners TO PUBLIC; GRANT EXECUTE ON FUNCTION pgslots.set_role_limit TO PUBLIC`)
	return db, role.Name, role.DSN
}

func TestPsqlLooksAroundWithNoSlot(t *testing.T) {
	db, _, direct := shutQueue(t)
	script := "\\set ON_ERROR_STOP off\nTABLE pgslots.tickets;\n"
	for command := range strings.SplitSeq("d,d+ widgets,d+ widgets_0,d+ shown,d widgets_pkey,d owners_id_seq,dt+,di+,dv,ds,dn+,df+ slot*,dT+,du+,dp,ddp,dx+,"+
		"l,db,dA,dD,dd,dP+,dRp+,dX,dy,do,dC,dF,dL,des,drds,dconfig work_mem,sf slot_acquire,sv shown", ",") {
		script += `\` + command + "\n"
	}
	dsn := h.Via(t, h.StartProxy(t, db.DSN).Address, direct)
	got, want := h.Psql(t, dsn, script), h.Psql(t, direct, script)
	h.Equal(t, "errors", got.Stderr, want.Stderr)
	h.Contains(t, got.Stdout, "widgets_owner_fkey", "POLICY", "pairs")
}

func TestDriversConnectAndLookAroundWithNoSlot(t *testing.T) {
	for file, want := range map[string]string{
		"browse.py":   "sqlalchemy ['id', 'owner', 'moods'] 55Q02\nasyncpg mood[] 55Q02 55Q02 0\ncompleted\n",
		"Browse.java": "3 columns, 1 key\n55Q02\n55Q02\n",
	} {
		t.Run(file, func(t *testing.T) {
			db, _, direct := shutQueue(t)
			args := interpreter(t, absolute(t, "testdata/"+file))
			if args[0] == "java" && os.Getenv("CLASSPATH") == "" {
				args[len(args)-2] += ":/usr/share/java/HikariCP.jar:/usr/share/java/slf4j-api.jar:/usr/share/java/slf4j-nop.jar"
			}
			dsn := h.Via(t, h.StartProxy(t, db.DSN).Address, direct)
			h.Equal(t, "output", h.Succeed(t, connecting(t, dsn, args)).Stdout, want)
		})
	}
}

func TestAsyncpgIsNotRefusedAfterItsWorkHasCommitted(t *testing.T) {
	db, queue, direct := shutQueue(t)
	db.Admin.Exec("SELECT pgslots.alter_queue($1, active_limit => 1)", queue)
	dsn := h.Via(t, h.StartProxy(t, db.DSN, "--only-work=false").Address, direct)
	h.Equal(t, "output", h.Succeed(t, connecting(t, dsn, append(interpreter(t, absolute(t, "testdata/browse.py")), "reset"))).Stdout, "0 tickets\nSELECT 1\n")
}

func TestARefusalPoisonsNoPool(t *testing.T) {
	db, queue, direct := shutQueue(t)
	for _, flags := range [][]string{nil, {"--only-work=false"}} {
		dsn := h.Via(t, h.StartProxy(t, db.DSN, flags...).Address, direct)
		pool, err := sql.Open("postgres", dsn+" sslmode=disable")
		h.Check(t, err)
		pool.SetMaxOpenConns(1)
		tx, err := pool.BeginTx(t.Context(), nil)
		h.Check(t, err)
		_, err = tx.ExecContext(t.Context(), "INSERT INTO widgets VALUES ($1)", 1)
		h.Check(t, tx.Rollback())
		h.Contains(t, fmt.Sprint(err), "is full")

		// The program frees the queue after its own refusal, and prints what its next queries give.
		admin := h.Config(t, db.DSN)
		out := h.Succeed(t, connecting(t, dsn, append(interpreter(t, absolute(t, "testdata/pool.js")), fmt.Sprint(admin.Port), admin.User, admin.Password, queue)))
		h.Equal(t, "what knex sees", out.Stdout, "55Q02 0 0 0\n")
		rows := -1
		h.Check(t, pool.QueryRowContext(t.Context(), "SELECT count(*) FROM widgets").Scan(&rows))
		h.Equal(t, "rows", rows, 0)
		h.Check(t, pool.Close())
		db.Admin.Exec("SELECT pgslots.alter_queue($1, active_limit => 0)", queue)
	}
}

func TestATransactionPoolerIsFoundAndASessionPoolerWorks(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role, gauge := db.LimitedRole(1), db.Gauge(1)
	// Two proxies, so that neither knows of all the clients.
	work := func(pooler string) (failures string) {
		var clients sync.WaitGroup
		var seen h.Transcript
		for range 2 {
			dsn := h.Via(t, h.StartProxy(t, pooler).Address, pooler)
			for range 2 {
				client := h.Connect(t, dsn)
				clients.Go(func() {
					for _, sql := range []string{"SELECT work()", "DISCARD ALL", "SELECT work()", "SELECT work()"} {
						if err := client.Try(sql); err != nil {
							_, _ = fmt.Fprintln(&seen, err)
						}
					}
				})
			}
		}
		clients.Wait()
		return seen.String()
	}
	h.Equal(t, "failures in session mode", work(h.PgBouncer(t, role.DSN, "session", 4)), "")
	gauge.LimitHeld(12)

	pooler := h.PgBouncer(t, role.DSN, "transaction", 4)
	dsn := h.Via(t, h.StartProxy(t, pooler).Address, pooler)
	holder := h.Connect(t, dsn).Exec("SHOW work_mem")
	h.Contains(t, h.Connect(t, dsn).Fails("0A000", "SELECT work()").Hint, "--upstream", "session mode")
	h.Contains(t, holder.Fails("0A000", "SELECT work()").Message, "transaction pooler")
	db.AwaitNoLocks()
	db.Admin.Exec("SELECT pgslots.alter_queue($1, queue_timeout => '1s')", role.Name)
	// By chance each client can keep a server connection to itself for a whole round.
	h.Await(t, "a refusal", true, func() bool { return strings.Contains(work(pooler), "transaction pooler") })
	h.Equal(t, "calls above the limit", gauge.Excess(), 0)

	h.Equal(t, "failures of a role with no queue", work(h.PgBouncer(t, db.Role("free").DSN, "transaction", 4)), "")
}
