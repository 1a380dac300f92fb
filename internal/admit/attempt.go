package admit

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/pgcall"
)

// Asker runs the statements, and then selects the expression and returns its value as text. It is all the input and output
// that an Attempt has.
type Asker func(ctx context.Context, statements []string, expr string) (string, error)

// Attempt is one caller's way to a slot.
type Attempt struct {
	Ask Asker
	// Call is asked for anew before a wait, whose timeout counts from then.
	Call func(forWait bool) Call
	// BeforeWait, if set, is called when a try has found no slot, and again during a long wait. Its error ends the attempt.
	BeforeWait func(context.Context) error

	// lending says that a call that gives the session something was sent, and lent that one has succeeded.
	lending, lent, forSession bool
}

const (
	isolationExpr = "pg_catalog.current_setting('transaction_isolation')"
	readCommitted = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"
	waiting       = "waiting"
)

// Unreserve gives up what MayHoldLocks has reported. It stays inside a transaction throughout, so that a pooler cannot hand the
// lock to someone else. Commit after it, or the session goes on believing that it has a place in line.
const Unreserve = "ROLLBACK AND CHAIN; SELECT pgslots.slot_unreserve()"

// MayHoldLocks reports whether an attempt that ended in err can have left the session a slot or a place. A refusal comes
// before anything is given to the session, but a cancel, say, can land after.
func (a *Attempt) MayHoldLocks(err error) bool {
	refusals := []string{"55Q01", "55Q02", "55Q03", "25Q01", "25Q02", "40P01", "42704", "42501", "42883", "22023", "22003", "3F000"}
	return a.lent || a.lending && !slices.Contains(refusals, pgcall.SQLState(err))
}

// IsInTheWay reports whether a wait was refused because others cannot go on until the waiter has.
func IsInTheWay(err error) bool {
	return slices.Contains([]string{"25Q01", "40P01"}, pgcall.SQLState(err))
}

// wait is the one loop. It sends first before the first call of slot_wait(), and between before each of the others.
func (a *Attempt) wait(ctx context.Context, call Call, first, between []string, hold bool) (state string, err error) {
	prepare, wait := call.prepare(), call.expr("slot_wait", fmt.Sprint(hold))
	for before := first; ; before = between {
		a.lending = hold
		if state, err = a.Ask(ctx, append(slices.Clip(before), prepare), wait); err != nil || state != waiting {
			return state, err
		}
		a.lent = hold || between != nil
		if err := a.beforeWait(ctx); err != nil {
			return "", err
		}
	}
}

func (a *Attempt) beforeWait(ctx context.Context) error {
	if a.BeforeWait == nil {
		return nil
	}
	return a.BeforeWait(ctx)
}

// Probe calls BeforeWait if no slot is free. The Asker must commit each call, so that it keeps none.
func (a *Attempt) Probe(ctx context.Context) error {
	if free, err := a.Ask(ctx, nil, "("+a.Call(false).TryExpr()+")::text"); free == "true" || err != nil {
		return err
	}
	return a.beforeWait(ctx)
}

// tryThenHold is Hold for a caller whose BeforeWait must know of a wait. The queue's idle timeout may not apply to the slot.
func (a *Attempt) tryThenHold(ctx context.Context, lease time.Duration) (held bool, err error) {
	call := a.Call(false)
	call.lease, a.forSession, a.lending = lease, true, true
	state, err := a.Ask(ctx, nil, "CASE WHEN "+call.TryExpr()+" THEN "+call.expr("slot_wait", "true")+" ELSE '"+waiting+"' END")
	if a.lent = state == "admitted"; state != waiting || err != nil {
		return a.lent, err
	}
	a.lending = false
	if err := a.beforeWait(ctx); err != nil {
		return false, err
	}
	return a.Hold(ctx, lease)
}

// Hold takes a slot for the session, and says whether there is one to release. The Asker must commit each call. The server
// ends the session if it stays idle between transactions for the lease.
func (a *Attempt) Hold(ctx context.Context, lease time.Duration) (held bool, err error) {
	call := a.Call(true)
	call.lease, a.forSession = lease, true
	state, err := a.wait(ctx, call, nil, nil, true)
	a.lent = a.lent || state == "admitted"
	return state == "admitted", err
}

// Acquire waits in a transaction that is the caller's, and so must go on.
func (a *Attempt) Acquire(ctx context.Context) error {
	admitted, err := a.Ask(ctx, nil, "("+a.Call(false).TryExpr()+")::text")
	if admitted != "true" && err == nil {
		_, err = a.wait(ctx, a.Call(true), nil, nil, false)
	}
	return err
}

// TryBegin admits a transaction that has only begun, if there is no need to wait.
func (a *Attempt) TryBegin(ctx context.Context, asked pgx.TxIsoLevel) (admitted bool, err error) {
	isolation, err := a.tryBegin(ctx, string(asked))
	return isolation == "" && err == nil, err
}

// Begin admits a transaction that has only begun, with a snapshot from after the wait. Only a caller who has to wait pays
// for a second message.
func (a *Attempt) Begin(ctx context.Context, asked pgx.TxIsoLevel) error {
	isolation, err := a.tryBegin(ctx, string(asked))
	if isolation == "" || err != nil {
		return err
	}
	if err := a.beforeWait(ctx); err != nil {
		return err
	}
	var restart []string
	if keepsSnapshot(isolation) {
		restart = []string{"ROLLBACK AND CHAIN", readCommitted}
	}
	// A concurrent index build waits for a transaction to end, however young its snapshot.
	call := a.Call(true)
	_, err = a.wait(ctx, call, restart, []string{"SELECT pgslots.keep_place()", "COMMIT AND CHAIN"}, false)
	// The commit also clears the session's note of its place, which a rollback by the caller would bring back.
	if err == nil && (a.lent || keepsSnapshot(isolation)) {
		a.lent = true
		_, err = a.Ask(ctx, carry("SELECT "+call.expr("slot_reserve"), isolation, "SELECT pgslots.slot_adopt(), "+call.settings()), "true")
	}
	return err
}

// tryBegin returns nothing if the transaction is admitted, and otherwise its isolation level.
func (a *Attempt) tryBegin(ctx context.Context, isolation string) (_ string, err error) {
	call, restart := a.Call(false), []string{readCommitted}
	if !keepsSnapshot(isolation) {
		// The server's default may have set a level that keeps this statement's snapshot.
		isolation, err = a.Ask(ctx, nil, "CASE WHEN "+isolationExpr+" IN ('repeatable read', 'serializable') THEN "+isolationExpr+
			" WHEN "+call.TryExpr()+" THEN '' ELSE "+isolationExpr+" END")
		if !keepsSnapshot(isolation) {
			return isolation, err
		}
		restart = []string{"ROLLBACK AND CHAIN", readCommitted}
	}
	// A try in the transaction itself would take its snapshot just before the last holder's commit.
	const outcome = "pg_catalog.current_setting('pgslots.tried')"
	try := "SELECT pg_catalog.set_config('pgslots.tried', CASE WHEN " + call.TryExpr() + " THEN " + call.expr("slot_reserve") + "::text ELSE '' END, false)"
	a.lending = true
	isolation, err = a.Ask(ctx, append(restart, carry(try, isolation, "SELECT pgslots.slot_adopt(), "+call.settings()+" WHERE "+outcome+" <> ''")...),
		"CASE WHEN "+outcome+" = '' THEN "+isolationExpr+" ELSE '' END")
	a.lending = err != nil || isolation == ""
	return isolation, err
}

// carry takes a reserved slot into a new transaction, in one message, so that a client cannot stop halfway.
func carry(reserve, isolation, adopt string) []string {
	return []string{reserve, "COMMIT AND CHAIN", "SET TRANSACTION ISOLATION LEVEL " + isolation, adopt}
}

func keepsSnapshot(isolation string) bool {
	return isolation == string(pgx.RepeatableRead) || isolation == string(pgx.Serializable)
}
