package admit

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgslots/pgslots/internal/interrupt"
)

// BeginPlain keeps no snapshot between statements, and keeps a DEFERRABLE default from making a call wait for one.
const BeginPlain = "BEGIN ISOLATION LEVEL READ COMMITTED"

// noted is what is known of a connection.
type noted struct {
	tracer      pgx.QueryTracer
	greeted     bool
	ownsSession *bool
}

func notesOn(conn *pgx.Conn) *noted {
	const key = "pgslots"
	notes, known := conn.PgConn().CustomData()[key].(*noted)
	if !known {
		notes = &noted{tracer: conn.Config().Tracer}
		conn.PgConn().CustomData()[key] = notes
	}
	return notes
}

// Greeting gives the statements to put in front of an idle connection's next message. After the first time there are none.
func Greeting(conn *pgx.Conn) []string {
	notes := notesOn(conn)
	if notes.greeted {
		return nil
	}
	notes.greeted = true
	return []string{BeginPlain, "SELECT " + KeepalivesExpr, "COMMIT"}
}

// exchange runs the statements as one message of the simple protocol, which prepares nothing and so passes through any pooler.
// The connection's tracer sees the message, which pgx would not show it.
func exchange(ctx context.Context, conn *pgx.Conn, statements ...string) (results []*pgconn.Result, err error) {
	message := strings.Join(statements, "; ")
	if tracer := notesOn(conn).tracer; tracer != nil {
		ctx = tracer.TraceQueryStart(ctx, conn, pgx.TraceQueryStartData{SQL: message})
		defer func() { tracer.TraceQueryEnd(ctx, conn, pgx.TraceQueryEndData{Err: err}) }()
	}
	return conn.PgConn().Exec(ctx, message).ReadAll()
}

// CommitThen commits a transaction that has not failed, and runs next in the same round trip. It reports only on the commit.
func CommitThen(ctx context.Context, conn *pgx.Conn, next string) error {
	results, err := exchange(ctx, conn, "commit", next)
	if len(results) > 0 && results[0].CommandTag.String() == "COMMIT" {
		return nil
	}
	return err
}

// send returns the first value of the last row.
func send(ctx context.Context, conn *pgx.Conn, statements ...string) (string, error) {
	results, err := exchange(ctx, conn, statements...)
	if err != nil {
		return "", err
	}
	for _, result := range slices.Backward(results) {
		if len(result.Rows) > 0 {
			return string(result.Rows[0][0]), nil
		}
	}
	return "", errors.New("pgslots: the server's answer has no value")
}

// InNewTransaction asks on an idle connection, whose first message starts with begin.
func InNewTransaction(conn *pgx.Conn, begin string) Asker {
	first := append(Greeting(conn), begin)
	return func(ctx context.Context, statements []string, expr string) (string, error) {
		statements, first = slices.Concat(first, statements, []string{"SELECT " + expr}), nil
		return send(ctx, conn, statements...)
	}
}

// InOwnTransactions asks on an idle connection, and leaves it so.
func InOwnTransactions(conn *pgx.Conn) Asker {
	return func(ctx context.Context, statements []string, expr string) (string, error) {
		return send(ctx, conn, slices.Concat(Greeting(conn), []string{BeginPlain}, statements, []string{"SELECT " + expr, "COMMIT"})...)
	}
}

// Naming makes each answer also set queue, once the caller has one.
func Naming(ask Asker, queue *string) Asker {
	return func(ctx context.Context, statements []string, expr string) (string, error) {
		answer, err := ask(ctx, statements, "pg_catalog.concat("+expr+", ':', pgslots.current_queue())")
		value, name, _ := strings.Cut(answer, ":")
		*queue = cmp.Or(name, *queue)
		return value, err
	}
}

// Run runs take, and after an error leaves the connection idle and holding nothing, or else closed.
func (a *Attempt) Run(ctx context.Context, conn *pgconn.PgConn, take func(context.Context) error) error {
	err := interrupt.Gently(ctx, conn, take)
	if err == nil {
		return nil
	}
	if locks := a.MayHoldLocks(err); locks && !a.forSession {
		sendOrClose(ctx, conn, Unreserve+"; COMMIT")
	} else {
		Release(ctx, conn, locks)
	}
	return err
}

// Release leaves the connection idle, or else closed. If the session has a slot or a place, it gives that up too.
func Release(ctx context.Context, conn *pgconn.PgConn, inSession bool) {
	statements := ""
	if conn.TxStatus() != 'I' {
		statements = "ROLLBACK; "
	}
	if inSession {
		statements += BeginPlain + "; " + ReleaseSQL + "; COMMIT"
	}
	if statements != "" {
		sendOrClose(ctx, conn, statements)
	}
}

func sendOrClose(ctx context.Context, conn *pgconn.PgConn, statements string) {
	ctx, cancel := interrupt.CleanupContext(ctx)
	defer cancel()
	if conn.Exec(ctx, statements).Close() != nil {
		_ = conn.Close(ctx)
	}
}
