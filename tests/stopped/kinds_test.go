package stopped_test

import (
	"context"
	"database/sql"
	"errors"
	"log/slog"
	"net"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/load"
	"github.com/pgslots/pgslots/pgslots/pgtest"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

// job is what a client does with its slot: it runs sql, if it has a connection for that, and if it stays it then does nothing.
type job struct {
	sql   string
	stays bool
}

func (j job) after(ctx context.Context, err error) error {
	if j.stays && err == nil {
		<-ctx.Done()
	}
	return err
}

func (j job) in(ctx context.Context, tx pgx.Tx) error {
	_, err := tx.Exec(ctx, j.sql)
	return j.after(ctx, err)
}

type client func(context.Context, job) error

// kind is a kind of client. It reaches the server through the relay.
type kind struct {
	name string
	// leased says that its slot comes back even if the queue has no idle_timeout, and holds that it runs no SQL of its own.
	leased, holds bool
	// blocks says that it waits in one statement.
	blocks  bool
	prepare func(*testing.T, *relay, pgtest.Role) client
}

func via(t *testing.T, address string, role pgtest.Role) string {
	return h.Via(t, address, role.DSN) + " sslmode=disable pgslots._patience=100"
}

func onPool(run func(context.Context, *pgxpool.Pool, job) error) func(*testing.T, *relay, pgtest.Role) client {
	return func(t *testing.T, r *relay, role pgtest.Role) client {
		pool := h.Pool(t, via(t, r.address, role), 2)
		return func(ctx context.Context, work job) error { return run(ctx, pool, work) }
	}
}

func begin(isolation pgx.TxIsoLevel, turn time.Duration) func(*testing.T, *relay, pgtest.Role) client {
	return onPool(func(ctx context.Context, pool *pgxpool.Pool, work job) error {
		opts := pgslots.Options{TxOptions: pgx.TxOptions{IsoLevel: isolation}, Line: pgslots.NewLineWith(pgslots.LineConfig{Turn: turn})}
		return pgslots.BeginFunc(ctx, pool, opts, func(tx pgx.Tx) error { return work.in(ctx, tx) })
	})
}

func beginSQL(isolation pgx.TxIsoLevel) func(*testing.T, *relay, pgtest.Role) client {
	return func(t *testing.T, r *relay, role pgtest.Role) client {
		db := stdlib.OpenDB(*h.Config(t, via(t, r.address, role)))
		t.Cleanup(func() { _ = db.Close() })
		return func(ctx context.Context, work job) error {
			return pgslots.BeginFuncSQL(ctx, db, pgslots.Options{TxOptions: pgx.TxOptions{IsoLevel: isolation}}, func(tx *sql.Tx) error {
				_, err := tx.ExecContext(ctx, work.sql)
				return work.after(ctx, err)
			})
		}
	}
}

// inSlices sends each statement by itself.
func inSlices(ctx context.Context, pool *pgxpool.Pool, work job) error {
	return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) (err error) {
		for state := ""; ; {
			if _, err = tx.Exec(ctx, "SELECT pgslots.prepare_wait()"); err != nil {
				return err
			}
			if err = tx.QueryRow(ctx, "SELECT pgslots.slot_wait()", pgx.QueryExecModeExec).Scan(&state); err != nil {
				return err
			} else if state != "waiting" {
				return work.in(ctx, tx)
			}
			for _, statement := range []string{"SELECT pgslots.keep_place()", "COMMIT", "BEGIN"} {
				if _, err = tx.Exec(ctx, statement); err != nil {
					return err
				}
			}
		}
	})
}

func serveProxy(t *testing.T, upstream string, turn time.Duration) string {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	h.Check(t, err)
	config := proxy.Config{Upstream: upstream, UpstreamSSLMode: "disable", Turn: turn, MaxConnections: 9, ShutdownTimeout: 1, Logger: slog.New(slog.DiscardHandler)}
	ended := h.Go(func() error { return proxy.Serve(t.Context(), listener, config) })
	t.Cleanup(func() { h.Check(t, h.Receive(t, "the proxy's end", ended)) })
	return listener.Addr().String()
}

// script is a client that knows nothing of slots. It sends before, then the work in a pipeline behind any others, and then last.
func script(dsn string, before string, others []string, last string) client {
	return func(ctx context.Context, work job) error {
		conn, err := pgconn.Connect(ctx, dsn)
		if err != nil {
			return err
		}
		defer func() { _ = conn.Conn().Close() }()
		var batch pgconn.Batch
		for _, statement := range append(others, work.sql) {
			batch.ExecParams(statement, nil, nil, nil, nil)
		}
		if before != "" {
			err = conn.Exec(ctx, before).Close()
		}
		return errors.Join(err, work.after(ctx, conn.ExecBatch(ctx, &batch).Close()), conn.Exec(ctx, last).Close())
	}
}

func proxied(turn time.Duration, before string, others []string, last string) func(*testing.T, *relay, pgtest.Role) client {
	return func(t *testing.T, r *relay, role pgtest.Role) client {
		return script(via(t, serveProxy(t, r.address, turn), role), before, others, last)
	}
}

var kinds = []kind{
	{name: "Hold", leased: true, holds: true, prepare: onPool(func(ctx context.Context, pool *pgxpool.Pool, work job) error {
		return pgslots.Hold(ctx, pool, pgslots.Options{}, func(ctx context.Context) error { return work.after(ctx, nil) })
	})},
	{name: "run", leased: true, holds: true, prepare: func(t *testing.T, r *relay, role pgtest.Role) client {
		cmd := h.CLI(t, nil, "run", "--dsn", via(t, r.address, role), "--", "cat")
		input, err := cmd.StdinPipe()
		h.Check(t, err)
		h.Check(t, cmd.Start())
		return func(ctx context.Context, work job) error {
			defer context.AfterFunc(ctx, func() { _ = cmd.Process.Kill() })()
			return errors.Join(work.after(ctx, nil), input.Close(), cmd.Wait())
		}
	}},
	{name: "SQL", prepare: onPool(inSlices)},
	{name: "Begin", prepare: begin(pgx.ReadCommitted, 0)},
	{name: "Begin with a snapshot", prepare: begin(pgx.RepeatableRead, 0)},
	{name: "BeginSQL", prepare: beginSQL(pgx.ReadCommitted)},
	{name: "BeginSQL with a snapshot", prepare: beginSQL(pgx.RepeatableRead)},
	{name: "a turn", prepare: begin(pgx.ReadCommitted, time.Millisecond)},
	{name: "Acquire", prepare: onPool(func(ctx context.Context, pool *pgxpool.Pool, work job) error {
		return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			if err := pgslots.Acquire(ctx, tx, pgslots.Options{}); err != nil {
				return err
			}
			return work.in(ctx, tx)
		})
	})},
	{name: "a load", holds: true, prepare: onPool(func(ctx context.Context, pool *pgxpool.Pool, work job) error {
		group, err := load.OpenGroup(ctx, pool, load.Options{Lanes: 1})
		if err != nil {
			return err
		}
		return errors.Join(work.after(ctx, nil), group.Close(ctx))
	})},
	{name: "the proxy", leased: true, prepare: proxied(0, "", nil, "")},
	{name: "the proxy in a turn", leased: true, prepare: proxied(50*time.Millisecond, "", nil, "")},
	{name: "the proxy in a transaction", prepare: proxied(0, "BEGIN", nil, "ROLLBACK")},
	{name: "the proxy in place", prepare: proxied(0, "BEGIN; SELECT 1", nil, "COMMIT")},
	{name: "the proxy after a SET and no Sync", leased: true, prepare: proxied(0, "", []string{"SET work_mem = '2MB'"}, "")},
	{name: "the proxy after a query and no Sync", leased: true, blocks: true, prepare: proxied(0, "", []string{"SELECT 1"}, "")},
}
