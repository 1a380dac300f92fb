package admit

import (
	"cmp"
	"context"
	"errors"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/internal/pgcall"
)

// Asker sends statements, each ended by a semicolon, and then a query. It returns the query's one value.
type Asker func(ctx context.Context, statements, query string) (string, error)

// AskerFor asks in one message of the simple protocol, which prepares nothing and so passes through any pooler. first
// goes in front of the first message. The connection's tracer sees each message, which pgx would not show it.
func AskerFor(conn *pgx.Conn, first string) Asker {
	return func(ctx context.Context, statements, query string) (value string, err error) {
		statements, first = first+statements+query, ""
		if tracer := tracerOf(conn); tracer != nil {
			ctx = tracer.TraceQueryStart(ctx, conn, pgx.TraceQueryStartData{SQL: statements})
			defer func() { tracer.TraceQueryEnd(ctx, conn, pgx.TraceQueryEndData{Err: err}) }()
		}
		results, err := conn.PgConn().Exec(ctx, statements).ReadAll()
		if err != nil {
			return "", err
		}
		if n := len(results); n > 0 && len(results[n-1].Rows) == 1 && len(results[n-1].Rows[0]) == 1 {
			return string(results[n-1].Rows[0][0]), nil
		}
		return "", errors.New("pgslots: the server's answer has no value")
	}
}

// tracerOf copies the connection's configuration only once.
func tracerOf(conn *pgx.Conn) pgx.QueryTracer {
	const key = "pgslots: tracer"
	noted := conn.PgConn().CustomData()
	if _, known := noted[key]; !known {
		noted[key] = conn.Config().Tracer
	}
	tracer, _ := noted[key].(pgx.QueryTracer)
	return tracer
}

const queueExpr = "pgslots.current_queue()"

// Naming makes each answer also set queue, once the caller has one.
func Naming(ask Asker, queue *string) Asker {
	return func(ctx context.Context, statements, query string) (string, error) {
		answer, err := ask(ctx, statements, "SELECT pg_catalog.concat(("+query+"), ':', "+queueExpr+")")
		value, name, _ := strings.Cut(answer, ":")
		*queue = cmp.Or(name, *queue)
		return value, err
	}
}

const (
	stillWaiting = "waiting"
	unlimited    = "unlimited"
	noFunction   = "42883"
	// refusedExpr is the answer to a try that failed: the isolation level, which the server's default may have set.
	refusedExpr = "pg_catalog.current_setting('transaction_isolation')"
)

// Attempt takes a slot for a transaction.
type Attempt struct {
	Ask Asker
	// Call is asked for anew before a wait, whose timeout counts from then.
	Call func(forWait bool) Call

	reserved, carried bool
}

// MayHoldLocks reports whether an attempt that ended in err can have left the session a slot or a place, which UnreserveSQL
// gives up. A refusal comes before any slot is taken.
func (a *Attempt) MayHoldLocks(err error) bool { return a.carried || a.reserved && !isRefusal(err) }

func isRefusal(err error) bool {
	switch pgcall.SQLState(err) {
	case "55Q01", "55Q02", "55Q03", "25Q01", "25Q02", "42704", "42501", "22023", "22003", "3F000":
		return true
	}
	return false
}

// Abandon follows a failed attempt. It leaves the connection idle and holding nothing, or else closed.
func Abandon(ctx context.Context, conn *pgconn.PgConn, mayHoldLocks bool) {
	ctx, cancel := interrupt.CleanupContext(ctx)
	defer cancel()
	statements := "ROLLBACK"
	if mayHoldLocks {
		statements = UnreserveSQL + "; COMMIT"
	} else if conn.TxStatus() == 'I' {
		return
	}
	if conn.Exec(ctx, statements).Close() != nil {
		_ = conn.Close(ctx)
	}
}

// TryBegin admits a transaction that has only begun, if there is no need to wait.
func (a *Attempt) TryBegin(ctx context.Context, asked pgx.TxIsoLevel) (admitted bool, err error) {
	isolation, err := a.tryBegin(ctx, string(asked))
	return isolation == "" && err == nil, err
}

// tryBegin returns nothing if the transaction is admitted, and otherwise its isolation level.
func (a *Attempt) tryBegin(ctx context.Context, asked string) (string, error) {
	if keepsSnapshot(asked) {
		return a.tryBeforeSnapshot(ctx, "", asked)
	}
	// The server's default may have set a level that keeps this statement's snapshot.
	isolation, err := a.Ask(ctx, "", "SELECT CASE WHEN "+refusedExpr+" IN ('repeatable read', 'serializable') THEN "+refusedExpr+
		" WHEN "+a.Call(false).TryExpr()+" THEN '' ELSE "+refusedExpr+" END")
	if keepsSnapshot(isolation) {
		return a.tryBeforeSnapshot(ctx, "ROLLBACK AND CHAIN; ", isolation)
	}
	return isolation, err
}

// Acquire waits in a transaction that is the caller's, and so must go on. Each of its statements is short.
func (a *Attempt) Acquire(ctx context.Context) error {
	if admitted, err := a.Ask(ctx, "", "SELECT ("+a.Call(false).TryExpr()+")::text"); admitted == "true" || err != nil {
		return err
	}
	call := a.Call(true)
	state, err := a.Ask(ctx, call.prepareSQL(), "SELECT "+call.expr("slot_wait"))
	for err == nil && state == stillWaiting {
		state, err = a.Ask(ctx, "", "SELECT "+call.expr("slot_wait"))
	}
	return err
}

// Begin admits a transaction that has only begun, with a snapshot from after the wait. Only a caller who has to wait pays
// for a second message.
func (a *Attempt) Begin(ctx context.Context, asked pgx.TxIsoLevel) error {
	isolation, err := a.tryBegin(ctx, string(asked))
	if isolation == "" || err != nil {
		return err
	}

	call, restart := a.Call(true), ""
	if keepsSnapshot(isolation) {
		restart = "ROLLBACK AND CHAIN; " + isolationSQL(string(pgx.ReadCommitted))
	}
	state, err := a.Ask(ctx, restart+call.prepareSQL(), "SELECT "+call.expr("slot_wait"))
	if pgcall.SQLState(err) == noFunction {
		// The database is yet to be upgraded.
		state, err = a.Ask(ctx, "ROLLBACK AND CHAIN; "+isolationSQL(string(pgx.ReadCommitted))+call.prepareSQL(), "SELECT "+call.expr("slot_acquire"))
	}
	for err == nil && state == stillWaiting {
		// A concurrent index build waits for a transaction to end, however young its snapshot.
		a.carried = true
		state, err = a.Ask(ctx, "SELECT pgslots.keep_place(); COMMIT AND CHAIN; "+call.prepareSQL(), "SELECT "+orDoze(call.expr("slot_wait")))
	}
	// The commit also clears the session's note of its place, which a rollback by the caller would bring back.
	if err == nil && (a.carried || keepsSnapshot(isolation)) {
		a.reserved = true
		_, err = a.Ask(ctx, "SELECT "+call.expr("slot_reserve")+"; COMMIT AND CHAIN; "+isolationSQL(isolation), "SELECT pgslots.slot_adopt()")
	}
	return err
}

// tryBeforeSnapshot tries in a transaction of its own. A plain try would take its snapshot just before the last holder's commit.
func (a *Attempt) tryBeforeSnapshot(ctx context.Context, restart, isolation string) (string, error) {
	const outcome = "'pgslots._tried'"
	call := a.Call(false)
	a.reserved = true
	refused, err := a.Ask(ctx, restart+isolationSQL(string(pgx.ReadCommitted))+
		"SELECT pg_catalog.set_config("+outcome+", CASE WHEN "+call.TryExpr()+" THEN "+call.expr("slot_reserve")+"::text ELSE '' END, false); "+
		"COMMIT AND CHAIN; "+isolationSQL(isolation),
		"SELECT CASE WHEN pg_catalog.current_setting("+outcome+") = '' THEN "+refusedExpr+" WHEN pgslots.slot_adopt() THEN '' END")
	a.reserved = refused == ""
	return refused, err
}

func keepsSnapshot(isolation string) bool {
	return isolation == string(pgx.RepeatableRead) || isolation == string(pgx.Serializable)
}
