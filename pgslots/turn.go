package pgslots

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/internal/interrupt"
)

// turn is a connection whose session holds a slot, for one transaction after another.
type turn struct {
	admit.Turn
	kind    turnKind
	conn    *pgx.Conn
	held    bool
	release func()
	// queue is the name that Options.NameQueue asked for.
	queue string
	// begun is the BEGIN that went with the last commit, at begunAt, for a goroutine that was waiting by then.
	begun   string
	begunAt time.Time
}

// turnKind is what two calls must share, apart from their key, for one to inherit the other's turn. Zero is none.
type turnKind struct {
	pool      *pgxpool.Pool
	queue     string
	weight    int
	nameQueue bool
}

// turnKindFor leaves out a pool with hooks, which a turn would skip.
func (l *Line) turnKindFor(db DB, opts Options) turnKind {
	pool, isPool := db.(*pgxpool.Pool)
	if l == nil || l.config.Turn <= 0 || !isPool || l.hasHooks(pool) {
		return turnKind{}
	}
	return turnKind{pool, opts.Queue, max(opts.Weight, 1), opts.NameQueue}
}

// startTurn takes over the connection, also when it fails.
func (r *request) startTurn(ctx context.Context, conn *pgx.Conn, release func()) (*turn, error) {
	ask := admit.InOwnTransactions(conn)
	t, a := &turn{kind: r.accepts, conn: conn, release: release}, r.newAttempt(ask)
	err := a.Run(ctx, conn.PgConn(), func(ctx context.Context) error {
		// Only bounds make it worth a round trip to learn that the queue is busy.
		bounds, err := r.Line.readBounds(ctx, r.waiter, ask)
		if err == nil && bounds.Any() {
			err = a.Probe(ctx)
		}
		if err == nil {
			t.Turn, t.held, err = a.Turn(ctx, r.Line.config.Turn)
		}
		return err
	})
	if err != nil {
		release()
		return nil, err
	}
	t.queue = r.queueName
	return t, nil
}

// beginIn begins a transaction under the turn, which goes on to the next goroutine when that ends.
func (r *request) beginIn(ctx context.Context, t *turn) (pgx.Tx, error) {
	begin, conn := "BEGIN "+modesSQL(r.TxOptions), t.conn.PgConn()
	err := ctx.Err()
	// now() must not be from before the call.
	if err == nil && (t.begun != begin || t.begunAt.Before(r.arrived)) {
		statements := begin
		if t.begun != "" {
			statements = "ROLLBACK; " + begin
		}
		err = interrupt.Gently(ctx, conn, func(ctx context.Context) error {
			_, err := t.conn.Exec(ctx, statements)
			return err
		})
	}
	if err != nil {
		t.end(ctx)
		return nil, err
	}
	r.queueName, t.begun = t.queue, ""
	return &transaction{conn: t.conn, commitQuery: r.TxOptions.CommitQuery,
		// Sending the next goroutine's BEGIN along saves one of a short transaction's three round trips.
		quickCommit: func(ctx context.Context) (bool, error) {
			if conn.TxStatus() != 'T' || t.Left() < 0 || !r.Line.hasHeir(r.waiter, t) {
				return false, nil
			}
			t.begunAt = time.Now()
			err := admit.CommitThen(ctx, t.conn, begin)
			if err == nil && conn.TxStatus() == 'T' {
				t.begun = begin
			}
			return true, err
		},
		release: func() {
			usable := !conn.IsClosed() && !conn.IsBusy() && (conn.TxStatus() == 'I' || t.begun != "")
			if !usable || t.Left() < 0 || !r.Line.handOn(r.waiter, t) {
				t.end(ctx)
			}
		}}, nil
}

func (t *turn) end(ctx context.Context) {
	admit.Release(ctx, t.conn.PgConn(), t.held)
	t.release()
}
