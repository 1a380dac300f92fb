package proxy

import (
	"bufio"
	"context"
	"errors"
	"os"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgslots/pgslots/internal/admit"
)

const (
	// watchDelay spares a short wait the cost of watching the client.
	watchDelay = 50 * time.Millisecond
	// cancelInterval spaces repeated cancel requests. One that lands between two statements is lost.
	cancelInterval = 50 * time.Millisecond
	pokeInterval   = 500 * time.Millisecond
)

// poke repeats what every server has told its client already. Writing it fails once the client has gone.
var poke = encode(&pgproto3.ParameterStatus{Name: "integer_datetimes", Value: "on"})

// ownQueueSQL makes a wait find the slot that the client has asked for itself, in whichever queue.
const ownQueueSQL = "SELECT pg_catalog.set_config('pgslots.queue', queue, true) FROM pgslots.current_queue() queue WHERE queue IS NOT NULL"

// wait asks for a slot.
func (a *admission) wait() error {
	a.mu.Lock()
	next, wanted := a.grant, admit.Call{Weight: 1, Keepalives: !a.keepalives}
	a.grant, a.keepalives = grant{}, !a.inPlace
	a.mu.Unlock()
	a.asked = true
	if a.inPlace && a.mayEscort() {
		return a.waitInEscort(wanted)
	}

	a.proxy.waiting.Add(1)
	defer a.proxy.waiting.Add(-1)
	w := &waiter{admission: a, watch: watch{session: a.session, after: time.NewTimer(watchDelay)}, once: a.beforeWait()}
	defer w.watch.stop()
	if a.mayGrant() && (a.proxy.Turn > 0 || a.unlimited) && (next.hidden || a.started.Sub(next.read) >= recheckInterval) {
		next = grant{read: a.started}
		w.once = append(w.once, statement{sql: settingsSQL, into: &next.settings})
	}
	attempt := admit.Attempt{Ask: w.slice, Call: func(bool) admit.Call { return wanted }}
	turn, held, err := attempt.Turn(a.proxy.living, a.proxy.Turn)
	a.owes, a.unlimited = held || err != nil && attempt.MayHoldLocks(err), !held && err == nil
	switch {
	case held:
		a.next, next.turn, next.until = holding, turn, time.Time{}
	case err == nil:
		a.next, a.asked, next.turn, next.until = passing, w.calls > 1, admit.Turn{}, next.read.Add(recheckInterval)
	default:
		return a.waitFailed(err)
	}
	if next.settings != nil && (!held || a.proxy.Turn > 0) {
		a.keep(next)
	}
	return nil
}

func (a *admission) waitFailed(err error) error {
	a.mu.Lock()
	a.keepalives = false
	a.mu.Unlock()
	switch {
	case errors.Is(err, errPooler):
		return a.foundPooler()
	case admit.IsInTheWay(err) && !a.lost:
		// Whoever waits for this client does no work meanwhile, so the client works in its stead.
		a.failure, a.next, a.owes = nil, passing, false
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
	unicode := spelling.clientEncoding == "UTF8" && spelling.serverEncoding == "UTF8"
	return statement{sql: "-- " + storable(a.request.text.Excerpt(), unicode) + "\n" + sql, speaks: true}
}

// waiter carries the statements of an admit.Attempt.
type waiter struct {
	*admission
	watch watch
	once  []statement
	calls int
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
		err = w.watch.await(c)
	}
	if err == nil {
		w.failure, err = w.settle(c)
	}
	if w.failure == nil && w.watch.canceling != nil {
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

// watch leaves the line if the client cancels or hangs up.
type watch struct {
	*session
	after *time.Timer
	gone  <-chan struct{}
	// stopReading is set once the client is being watched, and canceling once a cancel request has been sent.
	stopReading func()
	canceling   <-chan time.Time
}

// await returns once the call is done. No cancel request is then still on its way.
func (w *watch) await(c *call) (err error) {
	for {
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
		w.mu.Lock()
		canceled := w.canceled
		w.mu.Unlock()
		if canceled && w.canceling == nil {
			w.cancel()
		}
	}
}

func (w *watch) cancel() {
	w.mu.Lock()
	key := w.login.cancelKey
	w.mu.Unlock()
	w.proxy.cancelUpstream(key)
	w.canceling = time.After(cancelInterval)
}

func (w *watch) stop() {
	if w.after.Stop(); w.stopReading != nil {
		w.stopReading()
	}
}

// watchClient reads ahead until stopped, which is the only way to see the client hang up.
func (s *session) watchClient() (gone <-chan struct{}, stop func()) {
	hungUp, stopping, stopped := make(chan struct{}), make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		var err error
		for err == nil {
			_, err = s.client.reader.Peek(s.client.reader.Buffered() + 1)
		}
		// Behind more than a buffer of input the end cannot be seen.
		for full := errors.Is(err, bufio.ErrBufferFull); full; full = err == nil {
			select {
			case <-stopping:
				return
			case <-time.After(pokeInterval):
				err = s.client.send(poke)
			}
		}
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			close(hungUp)
		}
	}()
	return hungUp, func() {
		close(stopping)
		_ = s.client.conn.SetReadDeadline(time.Unix(1, 0))
		<-stopped
		_ = s.client.conn.SetReadDeadline(time.Time{})
	}
}
