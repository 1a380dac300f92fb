package pgslots_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
)

func must(err error) {
	if err != nil {
		panic(err)
	}
}

// exampleDatabase has a queue "exports" with one slot.
func exampleDatabase(ctx context.Context) (pool *pgxpool.Pool, drop func()) {
	db, err := harness.Server.CreateDatabase(ctx)
	must(err)
	pool, err = pgxpool.New(ctx, db.DSN)
	must(err)
	must(pgslots.CreateQueue(ctx, pool, "exports", pgslots.Settings{ActiveLimit: new(1)}))
	return pool, func() {
		pool.Close()
		must(db.Drop(ctx))
	}
}

func ExampleBeginFunc() {
	ctx := context.Background()
	pool, drop := exampleDatabase(ctx)
	defer drop()

	opts := pgslots.Options{Queue: "exports", Timeout: time.Minute}
	must(pgslots.BeginFunc(ctx, pool, opts, func(tx pgx.Tx) error {
		status, err := pgslots.ReadStatus(ctx, tx)
		if err == nil {
			fmt.Println(status.Queues[0].Active, "of", status.Queues[0].ActiveLimit, "held")
		}
		return err
	}))
	// Output: 1 of 1 held
}

func ExampleTryBegin() {
	ctx := context.Background()
	pool, drop := exampleDatabase(ctx)
	defer drop()

	first, err := pgslots.Begin(ctx, pool, pgslots.Options{Queue: "exports"})
	must(err)
	_, err = pgslots.TryBegin(ctx, pool, pgslots.Options{Queue: "exports"})
	fmt.Println("busy:", errors.Is(err, pgslots.ErrBusy))
	must(first.Commit(ctx))
	// Output: busy: true
}

func ExampleLine() {
	ctx := context.Background()
	pool, drop := exampleDatabase(ctx)
	defer drop()

	opts := pgslots.Options{Queue: "exports", Line: new(pgslots.Line)}
	var group errgroup.Group
	for range 100 {
		group.Go(func() error {
			return pgslots.BeginFunc(ctx, pool, opts, func(pgx.Tx) error { return nil })
		})
	}
	fmt.Println("100 goroutines, error:", group.Wait())
	// Output: 100 goroutines, error: <nil>
}

func ExampleBeginFuncSQL() {
	ctx := context.Background()
	pool, drop := exampleDatabase(ctx)
	defer drop()
	db, err := sql.Open("pgx", pool.Config().ConnString())
	must(err)
	defer func() { must(db.Close()) }()

	var state string
	must(pgslots.BeginFuncSQL(ctx, db, pgslots.Options{Queue: "exports"}, func(tx *sql.Tx) error {
		return tx.QueryRowContext(ctx, "SELECT state FROM pgslots.tickets").Scan(&state)
	}))
	fmt.Println(state)
	// Output: active
}

func ExampleHold() {
	ctx := context.Background()
	pool, drop := exampleDatabase(ctx)
	defer drop()

	err := pgslots.Hold(ctx, pool, pgslots.Options{Queue: "exports"}, func(ctx context.Context) error {
		// An administrator ends the session that holds the slot.
		_, err := pool.Exec(context.WithoutCancel(ctx), "SELECT pg_terminate_backend(pid) FROM pgslots.tickets")
		must(err)
		<-ctx.Done()
		return ctx.Err()
	})
	fmt.Println("lost:", errors.Is(err, pgslots.ErrSlotLost))
	// Output: lost: true
}
