package admit

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/internal/sqltext"
)

const (
	heartbeatInterval = time.Second
	heartbeatTimeout  = 5 * time.Second
)

const (
	// At read committed a transaction keeps no snapshot between statements, and a DEFERRABLE default makes it wait for none.
	beginSQL    = "BEGIN ISOLATION LEVEL READ COMMITTED; "
	identitySQL = "SELECT pg_catalog.pg_backend_pid(), pg_catalog.current_setting('pgslots.admission', true)"
	// An idle timeout still frees the slot of a frozen process, but only after a live one would have given it up.
	outlastTimeoutsSQL = `SELECT CASE WHEN pg_catalog.current_setting('idle_in_transaction_session_timeout')::interval BETWEEN '1 ms' AND '10 s'
		THEN pg_catalog.set_config('idle_in_transaction_session_timeout', '10s', true) END,
		CASE WHEN pg_catalog.current_setting('transaction_timeout', true) <> '0' THEN pg_catalog.set_config('transaction_timeout', '0', true) END`
)

// ErrLost is pgslots.ErrSlotLost.
var ErrLost = errors.New("pgslots: the slot was lost")

var errSharedSession = errors.New("the connection now leads to another session")

// Hold is a slot that a connection keeps for work that runs elsewhere.
type Hold struct {
	conn      *pgconn.PgConn
	inSession bool
	// nothingHeld says that no limit applied, and that there is no setting to put back either.
	nothingHeld bool
	// identity is what identitySQL gave at admission. It is only ever compared.
	identity string
	// idleSessionTimeout is the setting to put back, or empty.
	idleSessionTimeout string
}

// NewHold waits for a slot, and keeps it in the way that the connection allows. After an error nothing is held.
func NewHold(ctx context.Context, conn *pgconn.PgConn, call Call) (*Hold, error) {
	direct, err := IsDirect(ctx, conn)
	if err != nil {
		return nil, err
	}
	if direct {
		return holdInSession(ctx, conn, call)
	}
	return holdInTransaction(ctx, conn, call)
}

// holdInSession keeps no transaction open.
func holdInSession(ctx context.Context, conn *pgconn.PgConn, call Call) (*Hold, error) {
	h := &Hold{conn: conn, inSession: true}
	err := h.waitInSession(ctx, call, "SHOW idle_session_timeout; ", "SET idle_session_timeout = 0; ")
	if err == nil {
		err = h.take(ctx, func(error) bool { return true }, func(ctx context.Context) ([]*pgconn.Result, error) {
			return conn.Exec(ctx, h.alone(identitySQL)).ReadAll()
		})
	}
	if err != nil {
		return nil, err
	}
	return h, nil
}

// HoldForTurn is holdInSession for a direct connection that will run transactions itself, and so needs no watch.
func HoldForTurn(ctx context.Context, conn *pgconn.PgConn, call Call) (*Hold, error) {
	h := &Hold{conn: conn, inSession: true}
	if err := h.waitInSession(ctx, call, "", ""); err != nil {
		return nil, err
	}
	return h, nil
}

// waitInSession sends show, if there is one, for the idle timeout to put back, and set in each slice.
func (h *Hold) waitInSession(ctx context.Context, call Call, show, set string) error {
	carried := false
	return h.take(ctx, func(err error) bool { return carried || !isRefusal(err) }, func(ctx context.Context) ([]*pgconn.Result, error) {
		begin, wait := beginSQL+set+call.prepareSQL()+"SELECT ", call.expr("slot_wait", "true")
		results, err := h.conn.Exec(ctx, show+begin+wait+"; COMMIT").ReadAll()
		if show != "" && len(results) > 0 && len(results[0].Rows) > 0 {
			h.idleSessionTimeout = string(results[0].Rows[0][0])
		}
		for ; err == nil; results, err = h.conn.Exec(ctx, begin+orDoze(wait)+"; COMMIT").ReadAll() {
			state := string(results[len(results)-2].Rows[0][0])
			if h.nothingHeld = state == unlimited && set == ""; state != stillWaiting {
				break
			}
			carried = true
		}
		return results, err
	})
}

// Queue asks for the name of the queue, which is empty if the caller has none.
func (h *Hold) Queue(ctx context.Context) (string, error) { return h.value(ctx, queueExpr) }

// Limited asks whether any limit counts this hold.
func (h *Hold) Limited(ctx context.Context) (bool, error) {
	weight, err := h.value(ctx, "CASE WHEN pg_catalog.current_setting('pgslots.admission', true) <> '' THEN "+WidenExpr(1)+" END")
	return weight != "", err
}

func (h *Hold) value(ctx context.Context, expr string) (value string, err error) {
	err = interrupt.Gently(ctx, h.conn.CancelRequest, func(ctx context.Context) error {
		results, err := h.conn.Exec(ctx, h.alone("SELECT "+expr)).ReadAll()
		if err == nil {
			value = string(results[len(results)-1].Rows[0][0])
		}
		return err
	})
	return value, err
}

// holdInTransaction keeps a transaction open, with no snapshot, which ties a pooler's server connection to ours.
func holdInTransaction(ctx context.Context, conn *pgconn.PgConn, call Call) (*Hold, error) {
	h := &Hold{conn: conn}
	var results []*pgconn.Result
	first := beginSQL + call.forProxySQL()
	// Any message may be the one that admits, and an idle timeout starts as soon as it ends.
	attempt := Attempt{Call: func(bool) Call { return call }, Ask: func(ctx context.Context, statements, query string) (value string, err error) {
		statements, first = first+statements, ""
		if results, err = conn.Exec(ctx, statements+query+"; "+outlastTimeoutsSQL+"; "+identitySQL).ReadAll(); err != nil {
			return "", err
		}
		return string(results[len(results)-3].Rows[0][0]), nil
	}}
	err := h.take(ctx, attempt.MayHoldLocks, func(ctx context.Context) ([]*pgconn.Result, error) {
		err := attempt.Begin(ctx, pgx.ReadCommitted)
		return results, err
	})
	if err != nil {
		return nil, err
	}
	return h, nil
}

// IsDirect reports whether the server sees the connection as we do, so that no pooler or proxy is in between. It asks once
// for each connection.
func IsDirect(ctx context.Context, conn *pgconn.PgConn) (bool, error) {
	const key = "pgslots: direct"
	if direct, known := conn.CustomData()[key].(bool); known {
		return direct, nil
	}
	var results []*pgconn.Result
	err := interrupt.Gently(ctx, conn.CancelRequest, func(ctx context.Context) (err error) {
		results, err = conn.Exec(ctx, readCommittedSQL+"SELECT pg_catalog.pg_backend_pid(), pg_catalog.inet_client_port()").ReadAll()
		return err
	})
	if err != nil {
		return false, err
	}
	port := ""
	if address, isTCP := conn.Conn().LocalAddr().(*net.TCPAddr); isTCP {
		port = strconv.Itoa(address.Port)
	}
	seen := results[len(results)-1].Rows[0]
	direct := string(seen[0]) == fmt.Sprint(conn.PID()) && string(seen[1]) == port
	conn.CustomData()[key] = direct
	return direct, nil
}

const readCommittedSQL = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "

// alone makes a statement fit to be sent between the hold's other messages.
func (h *Hold) alone(statement string) string {
	if h.inSession {
		return readCommittedSQL + statement
	}
	return statement
}

func identityIn(results []*pgconn.Result) string {
	return fmt.Sprintf("%q", results[len(results)-1].Rows)
}

func (h *Hold) take(ctx context.Context, mayHoldLocks func(error) bool, wait func(context.Context) ([]*pgconn.Result, error)) error {
	err := interrupt.Gently(ctx, h.conn.CancelRequest, func(ctx context.Context) error {
		results, err := wait(ctx)
		if err == nil {
			h.identity = identityIn(results)
		}
		return err
	})
	switch {
	case err == nil:
	case !h.inSession:
		Abandon(ctx, h.conn, mayHoldLocks(err))
	case mayHoldLocks(err):
		h.Release(ctx)
	default:
		Abandon(ctx, h.conn, false)
	}
	return err
}

// check outlives ctx, since ending it midway would close the connection.
func (h *Hold) check(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), heartbeatTimeout)
	defer cancel()
	results, err := h.conn.Exec(ctx, h.alone(identitySQL)).ReadAll()
	if err == nil && identityIn(results) != h.identity {
		return errSharedSession
	}
	return err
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
		err := h.conn.WaitForNotification(listening)
		cancel()
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if !h.conn.IsClosed() {
			err = h.check(ctx)
		}
		if err != nil {
			return err
		}
	}
}

// Release leaves the connection idle and holding nothing, or else closed.
func (h *Hold) Release(ctx context.Context) {
	ctx, cancel := interrupt.CleanupContext(ctx)
	defer cancel()
	statements := ""
	if h.conn.TxStatus() != 'I' {
		statements = "ROLLBACK; "
	}
	if h.inSession && !h.nothingHeld {
		statements += h.alone("SELECT pgslots.slot_release()")
		if h.idleSessionTimeout != "" && h.idleSessionTimeout != "0" {
			statements += "; SET idle_session_timeout = " + sqltext.Literal(h.idleSessionTimeout)
		}
	}
	if statements != "" && h.conn.Exec(ctx, statements).Close() != nil {
		_ = h.conn.Close(ctx)
	}
}
