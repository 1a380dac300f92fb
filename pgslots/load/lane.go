package load

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgslots/pgslots/internal/interrupt"
)

// laneTimeout bounds taking an extra lane, and joining it. Either can block when a pool, or a pooler behind it, has just
// run out, and loads that each hold one connection would then wait for each other.
const laneTimeout = time.Second

type lane struct {
	conn     *pgx.Conn
	release  func()
	lastUsed time.Time
}

func acquireLane(ctx context.Context, pool *pgxpool.Pool) (*lane, error) {
	pooled, err := pool.Acquire(ctx)
	if err != nil {
		return nil, err
	}
	return &lane{conn: pooled.Conn(), release: pooled.Release, lastUsed: time.Now()}, nil
}

// spareLanes takes up to count connections that the pool has idle or may still open.
func spareLanes(ctx context.Context, pool *pgxpool.Pool, count int) []*lane {
	if count == 0 {
		return nil
	}
	stat := pool.Stat()
	lanes := make([]*lane, max(0, min(count, int(stat.MaxConns()-stat.AcquiredConns()-stat.ConstructingConns()))))
	return keepLanes(ctx, lanes, func(ctx context.Context, _ *lane) *lane {
		l, _ := acquireLane(ctx, pool)
		return l
	})
}

// keepLanes runs step for all the lanes at once, and returns the lanes that it gives.
func keepLanes(ctx context.Context, lanes []*lane, step func(context.Context, *lane) *lane) (kept []*lane) {
	ctx, cancel := context.WithTimeout(ctx, laneTimeout)
	defer cancel()
	var steps sync.WaitGroup
	for i, l := range lanes {
		steps.Go(func() { lanes[i] = step(ctx, l) })
	}
	steps.Wait()
	for _, l := range lanes {
		if l != nil {
			kept = append(kept, l)
		}
	}
	return kept
}

// ask sends statements and then a query in one round trip, and returns the query's row as text, with "" for NULL.
func (l *lane) ask(ctx context.Context, statements []string, query string) (values []string, err error) {
	var batch pgx.Batch
	for _, statement := range statements {
		batch.Queue(statement)
	}
	batch.Queue(query).Query(func(rows pgx.Rows) error {
		for rows.Next() {
			for _, value := range rows.RawValues() {
				values = append(values, string(value))
			}
		}
		return rows.Err()
	})
	err = interrupt.Gently(ctx, l.conn.PgConn(), func(ctx context.Context) error {
		return l.conn.SendBatch(ctx, &batch).Close()
	})
	l.lastUsed = time.Now()
	return values, err
}

// stayAlive keeps idle_in_transaction_session_timeout from a lane while others work. It does nothing while the whole
// group is idle, which is what an administrator's timeout is there for.
func (l *lane) stayAlive(ctx context.Context, idleTimeout time.Duration, done <-chan struct{}) error {
	for idleTimeout > 0 {
		if time.Since(l.lastUsed) >= idleTimeout/4 {
			if _, err := l.ask(ctx, nil, "SELECT"); err != nil {
				return fmt.Errorf("load: a lane was lost: %w", err)
			}
		}
		select {
		case <-done:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(time.Until(l.lastUsed.Add(idleTimeout / 4))):
		}
	}
	return ctx.Err()
}

// rollback leaves the connection idle or else closed, with the server having seen either.
func (l *lane) rollback(ctx context.Context) error {
	ctx, cancel := interrupt.CleanupContext(ctx)
	defer cancel()
	if l.conn.PgConn().TxStatus() == 'I' && !l.conn.IsClosed() {
		return nil
	}
	_, err := l.conn.Exec(ctx, "ROLLBACK")
	if err != nil {
		_ = l.conn.Close(ctx)
		select {
		case <-l.conn.PgConn().CleanupDone():
		case <-ctx.Done():
		}
	}
	return err
}

func (l *lane) end(ctx context.Context) error {
	defer l.release()
	return l.rollback(ctx)
}
