package proxy

import (
	"bufio"
	"errors"
	"os"
	"slices"
	"time"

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

// wait asks for a slot, in as many slices as that takes.
func (a *admission) wait() error {
	a.proxy.waiting.Add(1)
	defer a.proxy.waiting.Add(-1)
	watch := &watch{session: a.session, after: time.NewTimer(watchDelay)}
	defer watch.stop()

	a.mu.Lock()
	next := a.grant
	a.grant = grant{}
	a.mu.Unlock()
	var settings *rows
	if a.mayGrant() && (a.proxy.Turn > 0 || a.lastAnswer == admit.Unlimited) && (next.hidden || a.started.Sub(next.read) >= recheckInterval) {
		next, settings = grant{read: a.started}, &next.settings
	}

	a.asked = true
	answer := admit.Waiting
	for first := true; answer == admit.Waiting; first = false {
		var result rows
		c, err := a.start(a.slice(first, &result, settings)...)
		if err == nil {
			err = watch.await(c)
		}
		if err == nil {
			a.failure, err = a.settle(c)
		}
		if err != nil {
			return err
		}
		answer = admit.Answer(result.at(0))
		// These classes are raised before any lock is taken. A cancel, say, can land after.
		a.owes = a.owes || answer == admit.Waiting || answer == admit.Admitted ||
			a.failure != nil && !slices.Contains([]string{"22", "25", "3F", "42", "55"}, a.failure.Code[:min(2, len(a.failure.Code))])
		if a.failure == nil && watch.canceling != nil {
			a.failure = canceledByClient
		}
		if a.failure != nil {
			return nil
		}
	}
	return a.accept(answer, next)
}

func (a *admission) slice(first bool, answer, settings *rows) []statement {
	statements := set(a.settings, true)
	if a.proxy.NotifyPosition {
		statements = append(statements, statement{sql: admit.NotifySQL})
	}
	if a.inPlace {
		// A portal keeps its snapshot even when it has given its last row.
		statements = append(statements, statement{sql: admit.WaitWithLocksSQL, unnamed: a.request.endsUnnamedPortal(a.tx.portals[""])})
	}
	statements = append(statements, statement{sql: admit.PrepareWaitSQL})
	if first && a.proxy.LogWaits > 0 && a.schema == admit.SchemaCurrent {
		statements = append(statements, statement{sql: admit.DestinationSQL, into: &a.destination})
	}
	if settings != nil {
		statements = append(statements, statement{sql: a.schema.SettingsSQL(), into: settings})
	}
	spelling := a.currentSpelling()
	unicode := spelling.clientEncoding == "UTF8" && spelling.serverEncoding == "UTF8"
	slice := admit.Slice{
		Schema: a.schema, For: storable(a.request.text.Excerpt(), unicode), Continues: !first,
		CheckShared: a.backend.indirect, CheckBlocking: (a.locks || a.inPlace) && (!first || a.lastAnswer == admit.Blocking),
	}
	wait := statement{sql: slice.SQL(), into: answer, speaks: true}
	if slice.CheckShared {
		wait.arguments = []string{a.backend.pid, a.backend.mark}
	}
	return append(statements, wait)
}

// accept takes the answer with which a wait has ended, and a grant that has its settings, if those were read.
func (a *admission) accept(answer admit.Answer, next grant) error {
	a.lastAnswer = answer
	switch answer {
	case admit.Admitted:
		if a.next = holding; a.proxy.Turn > 0 && next.settings != nil {
			a.grantUntil(time.Now().Add(a.proxy.Turn), next)
		}
		return nil
	case admit.Unlimited:
		if a.next, a.asked = passing, a.owes; next.settings != nil {
			a.grantUntil(next.read.Add(recheckInterval), next)
		}
		return nil
	case admit.Blocking:
		if a.next = passing; a.owes {
			return a.release()
		}
		return nil
	case admit.Shared:
		a.proxy.condemn(a.hello.account())
		if err := a.checkPooler(); err != nil || a.failure != nil || a.next != waiting {
			return err
		}
	default:
	}
	return refuse(internalError, "Connect again.", "a wait ended with %q", answer)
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
