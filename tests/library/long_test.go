package pgslots_test

import (
	"context"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
)

func (f fixture) awaitYoungSnapshots(waiters int) {
	f.T.Helper()
	h.AwaitValue(f.Admin, waiters, `SELECT count(*) FROM pgslots.tickets JOIN pg_stat_activity a USING (pid)
		WHERE tickets.state = 'waiting' AND age(backend_xmin) < age($1::text::xid8::xid)`, h.Value[string](f.Admin, "SELECT pg_current_xact_id()::text"))
}

func TestALongWaitHoldsNothingBackAndKeepsItsPlaceAndKey(t *testing.T) {
	forBothDrivers(t, func(t *testing.T, f fixture) {
		f.Impatient().Admin.Exec("CREATE TABLE hot (n integer)").Exec(`SELECT pgslots.configure_queue($1, '{"active_limit": 0, "key_limit": 1}')`, f.role.Name)
		c := f.connect(6)
		var line []<-chan outcome
		for i, level := range bothForms {
			opts := at(level)
			opts.Key = "tenant\x00\xff'"
			line = append(line, start(t.Context(), c.begin, opts))
			f.AwaitCounts(0, i+1)
		}
		ctx, cancel := context.WithCancel(t.Context())
		quitter := start(ctx, c.begin, pgslots.Options{Key: "quitter"})
		f.AwaitCounts(0, 3)
		f.Admin.Exec("CREATE INDEX CONCURRENTLY ON hot (n)")
		inOpenTransaction := h.Go(func() outcome {
			tx, err := c.acquire(t.Context(), "SET LOCAL app.tenant = 'kept'", pgslots.Options{Key: "tenant\x00\xff'"})
			return outcome{tx, err}
		})
		f.AwaitCounts(0, 4)
		f.awaitYoungSnapshots(4)
		cancel()
		h.ErrorIs(t, h.Receive(t, "the cancel", quitter).err, context.Canceled)

		f.SetLimit(f.role, 5)
		for i, next := range line {
			tx := admitted(t, next)
			f.AwaitCounts(1, 2-i)
			h.Expect(f.Admin, `"tenant\x00\xff'"`, "SELECT key FROM pgslots.tickets WHERE state = 'active'")
			h.Equal(t, "isolation", tx.value("SHOW transaction_isolation"), []string{"read committed", "repeatable read"}[i])
			h.Check(t, tx.commit())
		}
		tx := admitted(t, inOpenTransaction)
		h.Equal(t, "the caller's own setting", tx.value("SHOW app.tenant"), "kept")
		h.Check(t, tx.commit())
		f.AwaitNoLocks()
	})
}

func TestAHoldsLongWaitHoldsNothingBack(t *testing.T) {
	t.Parallel()
	f := fixture{DB: h.NewDB(t).Impatient()}
	f.role = f.LimitedRole(0)
	pool := h.Pool(t, h.Route(t, f.role.DSN), 2)
	ctx, cancel := context.WithCancel(t.Context())
	hold := func(ctx context.Context) <-chan error {
		return h.Go(func() error {
			return pgslots.Hold(ctx, pool, pgslots.Options{}, func(context.Context) error { return nil })
		})
	}
	stayer := hold(t.Context())
	f.AwaitCounts(0, 1)
	quitter := hold(ctx)
	f.AwaitCounts(0, 2)
	f.Admin.Exec("CREATE TABLE hot (n integer)").Exec("CREATE INDEX CONCURRENTLY ON hot (n)")
	f.awaitYoungSnapshots(2)
	cancel()
	h.ErrorIs(t, h.Receive(t, "the cancel", quitter), context.Canceled)
	f.SetLimit(f.role, 1)
	h.Check(t, h.Receive(t, "the hold", stayer))
	f.AwaitNoLocks()
}

func TestBeginWaitsInADatabaseThatIsYetToBeUpgraded(t *testing.T) {
	t.Parallel()
	db := h.NewReleasedDB(t, 3).Impatient()
	role := db.LimitedRole(1)
	c := pgxClient(t, h.Route(t, role.DSN), 1)
	for _, level := range bothForms {
		holder := db.Hold(role)
		pending := start(t.Context(), c.begin, at(level))
		db.AwaitCounts(1, 1)
		fixture{DB: db, role: role}.awaitYoungSnapshots(1)
		holder.Exec("COMMIT")
		tx := admitted(t, pending)
		db.AwaitCounts(1, 0)
		h.Check(t, tx.commit())
	}
}

func TestEnoughFrontKeysLetAQuietKeyPassThoseAtTheirLimit(t *testing.T) {
	db := h.NewDB(t)
	role := db.LimitedRole(10)
	h.Check(t, pgslots.AlterQueue(t.Context(), db.Admin.Conn, role.Name, pgslots.Settings{KeyLimit: new(1)}))
	c, line := pgxClient(t, h.Route(t, role.DSN), 12), pgslots.NewLineWith(pgslots.LineConfig{FrontKeys: 11})
	var holders []*h.Session
	var blocked []<-chan outcome
	for _, key := range "abcdefgh" {
		holders = append(holders, db.Connect(role).Exec("SET pgslots.key = "+string(key)).Exec(h.Acquire))
		blocked = append(blocked, start(t.Context(), c.begin, pgslots.Options{Line: line, Key: string(key)}))
	}
	db.AwaitCounts(8, 8)
	h.Check(t, admitted(t, start(t.Context(), c.begin, pgslots.Options{Line: line, Key: "quiet"})).commit())
	for i, holder := range holders {
		holder.Exec("COMMIT")
		h.Check(t, admitted(t, blocked[i]).commit())
	}
}

func TestALineTakesTurnsBetweenKeys(t *testing.T) {
	db := h.NewDB(t)
	role := db.LimitedRole(0)
	h.Check(t, pgslots.AlterQueue(t.Context(), db.Admin.Conn, role.Name, pgslots.Settings{KeyLimit: new(1)}))
	c, line := pgxClient(t, h.Route(t, role.DSN), 12), pgslots.NewLineWith(pgslots.LineConfig{})
	join := func(key string) <-chan outcome {
		return start(t.Context(), c.begin, pgslots.Options{Line: line, Key: key})
	}
	var noisy []<-chan outcome
	for i := range 5 {
		noisy = append(noisy, join("noisy"))
		db.AwaitCounts(0, 1)
		h.Await(t, "goroutines in the Line", i, parkedInLine)
	}
	var quiet []<-chan outcome
	for _, key := range "abcdefghij" {
		quiet = append(quiet, join(string(key)))
	}
	db.AwaitCounts(0, 9)
	h.Await(t, "goroutines in the Line", 6, parkedInLine)

	// The noisy key stays at its limit, with a goroutine at the front, while all the others pass.
	db.SetLimit(role, 20)
	first := admitted(t, noisy[0])
	for _, next := range quiet {
		h.Check(t, admitted(t, next).commit())
	}
	h.Check(t, first.commit())
	for _, next := range noisy[1:] {
		h.Check(t, admitted(t, next).commit())
	}
}
