package admit

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/interrupt"
)

const (
	heartbeatInterval = time.Second
	heartbeatTimeout  = 5 * time.Second
	// holdLease frees the slot of a frozen process, well after a live one would have given it up.
	holdLease = 20 * time.Second
	// identityExpr is only ever compared.
	identityExpr = "pg_catalog.concat(pg_catalog.pg_backend_pid(), pg_catalog.current_setting('pgslots.admission', true))"
)

// outlastSQL puts the lease in place of a transaction's timeouts. It gives no row.
var outlastSQL = fmt.Sprintf("SELECT FROM pg_catalog.set_config('idle_in_transaction_session_timeout', '%d', true) WHERE "+
	"CASE WHEN pg_catalog.current_setting('transaction_timeout', true) <> '0' THEN pg_catalog.set_config('transaction_timeout', '0', true) END = 'none'",
	holdLease.Milliseconds())

// ErrLost is pgslots.ErrSlotLost.
var ErrLost = errors.New("pgslots: the slot was lost")

// Hold is a slot that a connection keeps for work that runs elsewhere.
type Hold struct {
	conn *pgx.Conn
	ask  Asker
	// inSession says that the session holds a slot, which a rollback does not give up.
	inSession bool
	identity  string
}

// Taker gets a hold's locks: for the session if it is told so, and otherwise for the transaction that ask keeps open. It reports
// whether the session has a slot to release.
type Taker func(ctx context.Context, ask Asker, forSession bool) (inSession bool, err error)

// TakeSlot waits for a slot with the Attempt that attempt makes. After an error nothing is held.
func TakeSlot(conn *pgx.Conn, attempt func(Asker) *Attempt) Taker {
	return func(ctx context.Context, ask Asker, forSession bool) (inSession bool, err error) {
		a := attempt(ask)
		err = a.Run(ctx, conn.PgConn(), func(ctx context.Context) (err error) {
			if !forSession {
				return a.Begin(ctx, pgx.ReadCommitted)
			}
			inSession, err = a.tryThenHold(ctx, holdLease)
			return err
		})
		return inSession, err
	}
}

// LeaseSQL is for a Taker that gets the session other locks than a slot.
var LeaseSQL = fmt.Sprintf("SET idle_session_timeout = %d", holdLease.Milliseconds())

// NewHold keeps what take gets. A direct connection keeps no transaction open. Any other keeps one, with no snapshot, which ties
// a pooler's server connection to ours.
func NewHold(ctx context.Context, conn *pgx.Conn, take Taker) (*Hold, error) {
	direct, err := IsDirect(ctx, conn)
	if err != nil {
		return nil, err
	}
	h := &Hold{conn: conn, ask: InOwnTransactions(conn)}
	ask := h.ask
	if !direct {
		h.ask = InNewTransaction(conn, BeginPlain)
		// Any message may be the one that admits, and an idle timeout starts as soon as it ends.
		ask = func(ctx context.Context, statements []string, expr string) (string, error) {
			return h.ask(ctx, statements, expr+"; "+outlastSQL)
		}
	}
	if h.inSession, err = take(ctx, ask, direct); err != nil {
		return nil, err
	}
	if err := interrupt.Gently(ctx, conn.PgConn(), func(ctx context.Context) (err error) {
		h.identity, err = h.identify(ctx)
		return err
	}); err != nil {
		h.Release(ctx)
		return nil, err
	}
	return h, nil
}

// identify takes no snapshot in an open transaction. A concurrent index build that saw one would wait for the whole hold.
func (h *Hold) identify(ctx context.Context) (string, error) {
	if h.conn.PgConn().TxStatus() != 'I' {
		return send(ctx, h.conn, "SHOW pgslots.admission")
	}
	return h.ask(ctx, nil, identityExpr)
}

// Limited reports whether any limit counts this hold.
func (h *Hold) Limited(ctx context.Context) (bool, error) {
	if h.conn.PgConn().TxStatus() == 'I' {
		return h.inSession, nil
	}
	weight, err := h.ask(ctx, nil, WidenExpr(1))
	if err == nil {
		// The proxy takes that for work, and makes the slot the session's.
		h.identity, err = h.identify(ctx)
	}
	return weight != "", err
}

// Watch runs work, and meanwhile has the connection to itself. If the slot is lost, work's context ends with a cause that
// matches ErrLost, and that cause is returned. The watch goes on until work returns, even after ctx has ended.
func (h *Hold) Watch(ctx context.Context, work func(context.Context)) (lost error) {
	held, lose := context.WithCancelCause(ctx)
	defer lose(nil)
	working, finish := context.WithCancel(context.WithoutCancel(ctx))
	watched := make(chan struct{})
	go func() {
		defer close(watched)
		if err := h.awaitLoss(working); err != nil && working.Err() == nil {
			lost = fmt.Errorf("%w: %w", ErrLost, err)
			lose(lost)
		}
	}()
	defer func() {
		finish()
		<-watched
	}()
	work(held)
	return //nolint:nakedret // the watcher may still be writing lost
}

// awaitLoss notices at once when the server ends the session, and by a heartbeat when it goes silent.
func (h *Hold) awaitLoss(ctx context.Context) error {
	for {
		listening, cancel := context.WithTimeout(ctx, heartbeatInterval)
		err := h.conn.PgConn().WaitForNotification(listening)
		cancel()
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if !h.conn.IsClosed() {
			err = h.heartbeat(ctx)
		}
		if err != nil {
			return err
		}
	}
}

// heartbeat outlives ctx, since ending it midway would close the connection.
func (h *Hold) heartbeat(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), heartbeatTimeout)
	defer cancel()
	identity, err := h.identify(ctx)
	if err == nil && identity != h.identity {
		return errors.New("the connection now leads to another session")
	}
	return err
}

// Release leaves the connection idle and holding nothing, or else closed.
func (h *Hold) Release(ctx context.Context) { Release(ctx, h.conn.PgConn(), h.inSession) }
