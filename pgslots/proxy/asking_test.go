package proxy_test

import (
	"context"
	"database/sql"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/load"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

// askers take a slot through the library, do some work, and call admitted.
func askers(t *testing.T, dsn string) map[string]func(opts pgslots.Options, admitted func()) error {
	pool, db := h.Pool(t, dsn, 4), stdlib.OpenDB(*h.Config(t, dsn))
	t.Cleanup(func() { h.Check(t, db.Close()) })
	all := map[string]func(pgslots.Options, func()) error{
		"Hold": func(opts pgslots.Options, admitted func()) error {
			return pgslots.Hold(t.Context(), pool, opts, func(context.Context) error { admitted(); return nil })
		},
		"a load": func(opts pgslots.Options, admitted func()) error {
			group, err := load.OpenGroup(t.Context(), pool, load.Options{Queue: opts.Queue, Key: opts.Key, Timeout: opts.Timeout, Lanes: 3})
			if err != nil {
				return err
			}
			admitted()
			return group.Close(t.Context())
		},
	}
	for _, isolation := range []pgx.TxIsoLevel{pgx.ReadCommitted, pgx.Serializable} {
		all["Begin at "+string(isolation)] = func(opts pgslots.Options, admitted func()) error {
			opts.TxOptions.IsoLevel = isolation
			return pgslots.BeginFunc(t.Context(), pool, opts, func(tx pgx.Tx) error {
				_, err := tx.Exec(t.Context(), "TABLE items")
				admitted()
				return err
			})
		}
		all["BeginSQL at "+string(isolation)] = func(opts pgslots.Options, admitted func()) error {
			opts.TxOptions.IsoLevel = isolation
			return pgslots.BeginFuncSQL(t.Context(), db, opts, func(tx *sql.Tx) error {
				_, err := tx.ExecContext(t.Context(), "TABLE items")
				admitted()
				return err
			})
		}
	}
	return all
}

func TestAClientThatAsksGetsWhatItAsksFor(t *testing.T) {
	s := newScene(t, 0, proxy.Config{})
	s.shut()
	s.Admin.Exec(`SELECT pgslots.create_queue('other', 2), pgslots.grant_queue('other', 'public'), pgslots.configure_queue('other', '{"key_from": "pgslots.key"}')`)
	watcher := h.Connect(t, s.DSN)
	for name, ask := range askers(t, s.dsn(s.role.DSN)+" pgslots._patience=30") {
		want := map[bool]string{false: "other acme 2", true: "other acme 1"}[name == "a load"]
		opts, got := pgslots.Options{Queue: "other", Key: "acme", Weight: 2}, ""
		note := func() {
			got = h.Value[string](watcher, "SELECT coalesce(string_agg(concat_ws(' ', queue, key, weight), ', '), '') FROM pgslots.tickets")
		}
		h.Check(t, ask(opts, note))
		h.Equal(t, name+", with no wait", got, want)
		s.AwaitNoLocks()

		s.Admin.Exec("SELECT pgslots.pause_queue('other')")
		h.ErrorIs(t, ask(pgslots.Options{Queue: "other", Timeout: 300 * time.Millisecond}, note), pgslots.ErrTimeout)
		s.AwaitNoLocks()
		got = ""
		result := h.Go(func() error { return ask(opts, note) })
		s.AwaitCounts(0, 1)
		s.awaitNextSlice(h.Value[int](s.Admin, "SELECT pid FROM pg_stat_activity WHERE usename = $1 ORDER BY query_start DESC NULLS LAST LIMIT 1", s.role.Name))
		s.Admin.Exec("SELECT pgslots.resume_queue('other')")
		h.Check(t, h.Receive(t, name, result))
		h.Equal(t, name+", after a wait", got, want)
		s.AwaitNoLocks()
	}
}

func TestAskingIsNoWayRoundTheLimit(t *testing.T) {
	s := newScene(t, 1, proxy.Config{})
	s.shut()
	client, holder := s.client(), s.Hold(s.role)
	h.Expect(client.Exec("BEGIN"), false, "SELECT pgslots.slot_try_acquire()")
	client.Fails("55Q02", work)
	client.Exec("ROLLBACK").Fails("55Q02", "SELECT pgslots.slot_try_acquire(), count(*) FROM items")
	client.Exec("BEGIN").Fails("55Q02", "SELECT pgslots.slot_share($1)", holder.PID)
	holder.Exec("COMMIT")

	client.Exec("ROLLBACK; BEGIN; SAVEPOINT a; SELECT slot_acquire(weight => 1)").Exec(work).Exec("ROLLBACK TO a").Exec("COMMIT AND CHAIN")
	s.AwaitCounts(1, 0)
	client.Exec("COMMIT")
	s.AwaitNoLocks()
}
