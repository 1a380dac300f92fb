package proxy

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgslots/pgslots/internal/admit"
)

// cancelInterval spaces repeated cancel requests. One that lands between two statements is lost.
const cancelInterval = 50 * time.Millisecond

// ownQueueSQL makes a wait find the slot that the client has asked for itself, in whichever queue.
const ownQueueSQL = "SELECT pg_catalog.set_config('pgslots.queue', queue, true) FROM pgslots.current_queue() queue WHERE queue IS NOT NULL"

// wait asks for a slot.
func (a *admission) wait() error {
	if err := a.gatherSettings(); err != nil || a.failure != nil {
		return err
	}
	a.settings = append(a.settings, a.tagSettings(a.request.text.Tags)...)
	a.mu.Lock()
	// Giving way makes the server look for those who are blocked more often, so it is for a waiter that can have locks.
	wanted := admit.Call{Weight: 1, Keepalives: !a.keepalives, GivesWay: a.tx.worked || a.route.sorts() && (a.inPlace || a.hasLocked)}
	if a.keepalives, a.condition = !a.inPlace, a.route; a.proxy.OnDelay != nil {
		a.whose = a.originOf(a.request.text, a.route)
	}
	a.mu.Unlock()
	a.asked = true
	if a.inPlace && a.mayEscort() {
		return a.waitInEscort(wanted)
	}
	if a.inPlace && a.tx.explicit && !a.guarded && a.candidate != nil {
		// The savepoint comes first, so that the cancel by which it may leave the line cannot hit that.
		if err := a.ask(); err != nil || a.failure != nil {
			return err
		}
	}

	a.proxy.waiting.Add(1)
	defer a.proxy.waiting.Add(-1)
	w := &waiter{admission: a, after: time.NewTimer(watchDelay), once: a.beforeWait()}
	defer w.stop()
	attempt := admit.Attempt{Ask: w.slice, Call: func(bool) admit.Call { return wanted }}
	turn, held, err := attempt.Turn(a.proxy.living, a.turnLength())
	a.owes = held || err != nil && attempt.MayHoldLocks(err)
	switch {
	case held:
		if a.next = holding; a.turnLength() > 0 {
			a.startTurn(turn)
		}
	case err == nil:
		a.next, a.asked = passing, w.calls > 1
	default:
		return a.waitFailed(err)
	}
	return nil
}

func (a *admission) waitFailed(err error) error {
	a.mu.Lock()
	a.keepalives = false
	a.mu.Unlock()
	switch {
	case errors.Is(err, errPooler):
		a.foundPooler()
		return nil
	case admit.IsInTheWay(err) && !a.lost:
		// Whoever waits for this client does no work meanwhile, so the client works in its stead.
		a.failure, a.next, a.owes, a.wentAhead = nil, passing, false, true
		return a.release()
	case a.request.run != nil && a.failure != nil && a.failure.Code == queryCanceled,
		a.failure != nil && a.failure.Code == queueFull && !a.lost && a.provesQuickSoon():
		a.failure, a.next, a.owes, a.asked = nil, unadmitted, false, false
		return a.release()
	case a.failure != nil:
		return nil
	}
	return err
}

// beforeWait gives the statements that come once, after the settings.
func (a *admission) beforeWait() (statements []statement) {
	if a.inPlace {
		// A portal keeps its snapshot even when it has given its last row. An empty statement takes its place.
		statements = append(statements, statement{unnamed: a.request.endsUnnamedPortal(a.tx.portals[""])}, statement{sql: ownQueueSQL})
	}
	if a.proxy.NotifyPosition {
		statements = append(statements, statement{sql: "SELECT pg_catalog.set_config('pgslots.notify_position', 'on', true)"})
	}
	if a.proxy.LogWaits > 0 {
		statements = append(statements, statement{sql: destinationSQL, into: &a.destination})
	}
	return statements
}

// waiting is a statement that may wait. Its comment is for whoever reads pg_stat_activity.
func (a *admission) waiting(sql string) statement {
	spelling := a.currentSpelling()
	unicode := spelling.clientEncoding == "UTF8" && spelling.isUnicode()
	return statement{sql: "-- " + storable(a.request.text.Excerpt(), unicode) + "\n" + a.note() + sql, speaks: true}
}

// waiter carries the statements of an admit.Attempt. It leaves the line if the client cancels or hangs up, or if the statement
// proves quick.
type waiter struct {
	*admission
	once  []statement
	calls int

	after *time.Timer
	gone  <-chan struct{}
	// stopReading is set once the client is being watched, and canceling once a cancel request has been sent.
	stopReading func()
	canceling   <-chan time.Time
}

func (w *waiter) slice(_ context.Context, statements []string, expr string) (string, error) {
	var answer rows
	expr, arguments := w.backend.unlessShared(expr)
	last := w.waiting("SELECT " + expr)
	last.arguments, last.into = arguments, &answer
	c, err := w.start(slices.Concat(set(w.settings, true), w.once, commands(statements...), []statement{last})...)
	w.once = nil
	w.calls++
	if err == nil {
		err = w.await(c)
	}
	if err == nil {
		w.failure, err = w.settle(c)
	}
	if w.failure == nil && w.canceling != nil {
		w.failure = canceledByClient
	}
	switch {
	case err != nil:
		w.failure = nil
		return "", err
	case w.failure != nil:
		return "", pgconn.ErrorResponseToPgError(w.failure)
	case answer.at(0) == shared:
		return "", errPooler
	}
	return answer.at(0), nil
}

// await returns once the call is done. No cancel request is then still on its way.
func (w *waiter) await(c *call) (err error) {
	for {
		w.mu.Lock()
		canceled := w.canceled
		w.mu.Unlock()
		if w.canceling == nil && (canceled || w.provesQuick()) {
			w.cancel()
		}
		select {
		case <-c.done:
			return err
		case <-w.ended:
			w.cancel()
			return errEnded
		case <-w.after.C:
			w.gone, w.stopReading = w.watchClient()
		case <-w.gone:
			w.gone, err = nil, errEnded
			w.cancel()
		case <-w.canceling:
			w.cancel()
		case <-w.changed:
		}
	}
}

func (w *waiter) cancel() {
	w.mu.Lock()
	key := w.login.cancelKey
	w.mu.Unlock()
	w.proxy.cancelUpstream(key)
	w.canceling = time.After(cancelInterval)
}

func (w *waiter) stop() {
	if w.after.Stop(); w.stopReading != nil {
		w.stopReading()
	}
}
