package proxy

import (
	"io"
	"slices"
	"sync/atomic"
	"time"

	"github.com/pgslots/pgslots/internal/sqlscan"
	"github.com/pgslots/pgslots/pgslots/proxy/internal/triage"
)

var processStart = time.Now()

func uptime() time.Duration { return time.Since(processStart) }

// meter adds up the time spent in writing, which is nearly all a wait for the reader.
type meter struct {
	io.Writer
	// state is twice the total. During a write it is odd, and lacks the uptime.
	state atomic.Int64
}

func (m *meter) Write(p []byte) (int, error) {
	m.state.Add(1 - 2*int64(uptime()))
	n, err := m.Writer.Write(p)
	m.state.Add(2*int64(uptime()) - 1)
	return n, err
}

func (m *meter) total(now time.Duration) time.Duration {
	state := m.state.Load()
	return time.Duration(state>>1) + time.Duration(state&1)*now
}

// timing is a statement from its first message to its last row, over all the fetches of a portal or a cursor.
type timing struct {
	run   *triage.Run
	queue *triage.Queue
	text  *sqlscan.Text
	shape sqlscan.Shape
	born  time.Duration
	spent time.Duration
	// executions is above 1 for a batch, whose answers come together.
	executions int
	// laps counts those of the stopwatch's that are its own. It ends once it is closed and has none.
	laps                     int
	isCursor, closed, failed bool
	overdue, stalled         bool
}

func (t *timing) allowed() time.Duration {
	return t.queue.SlowerThan * time.Duration(max(t.executions, 1))
}

// lap is messages that the server has yet to answer.
type lap struct {
	*timing
	// last is the number of the answer that ends it, or 0 if the next ReadyForQuery does.
	last uint64
}

// stopwatch times a session's statements. Its clock stands still while the server waits for the client.
type stopwatch struct {
	laps []lap
	// since is the clock's reading when the server came to the first lap.
	since time.Duration
	// live has all that have not ended. The rest only lead to them: open by the name of a portal or a cursor, parsed to the one
	// that awaits its Bind, and held to a cursor whose query runs at the commit.
	live         map[*timing]bool
	open         map[string]*timing
	parsed, held *timing
	// latest is the shape of the transaction's last statement, apart from fetches.
	latest sqlscan.Shape

	// While the client feeds the server, the clock runs only when the server is behind.
	feeding bool
	offset  time.Duration

	alarm *time.Timer
	// due is the uptime for which the alarm is set, or 0.
	due time.Duration
}

// The session's methods here need mu.

func (s *session) clock() time.Duration {
	now := uptime()
	if s.watch.feeding {
		return s.watch.offset + s.server.meter.total(now)
	}
	return s.watch.offset + now - s.client.meter.total(now)
}

func (s *session) setFeeding(feeding bool) {
	if feeding != s.watch.feeding {
		before := s.clock()
		s.watch.feeding = feeding
		s.watch.offset += before - s.clock()
	}
}

// continued is the timing that a message carries on. Such a message has been judged already.
func (w *stopwatch) continued(r *request) *timing {
	if t := w.leadFrom(r); t != nil && t.run != nil {
		return t
	}
	return nil
}

func (w *stopwatch) leadFrom(r *request) *timing {
	switch {
	case r.kind == execute:
		return w.open[r.portal]
	case !r.runs():
		return nil
	case r.kind == bind && w.parsed != nil && w.parsed.text == r.text:
		return w.parsed
	case r.text.Closes && len(r.text.Parts) == 0:
		return w.held
	case r.fetches != "":
		return w.open[r.fetches]
	case r.kind != query && len(w.laps) > 0:
		if t := w.laps[len(w.laps)-1].timing; t.shape == r.shape && !t.isCursor && t == w.open[r.portal] && slices.Equal(t.text.Tags, r.text.Tags) {
			return t
		}
	}
	return nil
}

// time takes a message that the exchange has just noted.
func (s *session) time(r *request) {
	w := &s.watch
	t := w.continued(r)
	if t == nil && r.runs() {
		if run, queue := s.startRun(r); run != nil {
			t = &timing{run: run, queue: queue, text: r.text, shape: r.shape, born: uptime(), isCursor: r.declares != ""}
			if w.live[t] = true; r.holds {
				w.held = t
			}
			if r.fetches == "" {
				w.latest = r.shape
			}
		}
	}
	if t != nil {
		s.addLap(r, t)
	}
	s.name(r, t)
}

func (s *session) addLap(r *request, t *timing) {
	w := &s.watch
	next := lap{timing: t}
	if r.kind != query && r.kind != functionCall {
		next.last = s.exchange.answered + uint64(s.exchange.owed) //nolint:gosec // never negative
	}
	if r.kind == bind && !t.isCursor || t.executions == 0 && r.kind != parse {
		t.executions++
	}
	if len(w.laps) > 0 && w.laps[len(w.laps)-1].timing == t {
		w.laps[len(w.laps)-1] = next
		return
	}
	// The server would otherwise keep the earlier statement's answer until this one has ended.
	if r.flushesFirst = len(w.laps) > 0; !r.flushesFirst {
		w.since = s.clock()
	}
	w.laps = append(w.laps, next)
	t.laps++
	s.setAlarm(max(t.allowed()-t.spent, time.Millisecond), t)
}

// name follows the names under which timings can be carried on. t may be nil.
func (s *session) name(r *request, t *timing) {
	w := &s.watch
	switch r.kind {
	case parse:
		if w.parsed != t && w.parsed != nil && w.parsed.executions == 0 {
			s.close(w.parsed)
		}
		w.parsed = t
		return
	case bind:
		w.parsed = nil
		s.rename(r.portal, t, false)
	case execute:
		s.rename(r.portal, t, false)
	case closeObject:
		if r.closesPortal {
			s.rename(r.portal, nil, false)
		}
	case query, functionCall:
		if t != nil && !t.isCursor {
			s.close(t)
		}
	}
	if r.declares != "" {
		s.rename(r.declares, t, true)
	} else if r.text != nil && len(r.text.Parts) == 1 && r.text.Parts[0].Verb == sqlscan.Closes {
		s.rename(clipName(r.text.Parts[0].Name), nil, true)
	}
}

// rename closes what had that name, unless that is a cursor which only a portal was fetching from.
func (s *session) rename(name string, t *timing, ofCursor bool) {
	former := s.watch.open[name]
	if former == t {
		return
	}
	if delete(s.watch.open, name); t != nil {
		s.watch.open[name] = t
	}
	if former != nil && (ofCursor || !former.isCursor) {
		s.close(former)
	}
}

func (s *session) close(t *timing) {
	t.closed = true
	if t.laps > 0 || t.run == nil {
		return
	}
	// A quick failure says nothing of how long the statement takes.
	if t.spent > t.allowed() || t.executions > 0 && !t.failed {
		s.learn(t)
	} else {
		t.run.Withdraw()
	}
	t.run = nil
	delete(s.watch.live, t)
}

// answered takes a message that may be the last of the first lap.
func (s *session) answered(kind byte) {
	if w := &s.watch; len(w.laps) > 0 && w.laps[0].last != 0 && w.laps[0].last <= s.exchange.answered {
		w.laps[0].closed = w.laps[0].closed || kind == commandComplete && !w.laps[0].isCursor
		s.endLap()
	}
}

func (s *session) endLap() {
	w := &s.watch
	t, now := w.laps[0].timing, s.clock()
	t.spent, w.since, w.laps = t.spent+now-w.since, now, slices.Delete(w.laps, 0, 1)
	if t.laps--; t.closed {
		s.close(t)
	} else {
		s.checkOverdue(t, t.spent)
	}
}

// endLaps is for when the server will answer no more of them.
func (s *session) endLaps(failed bool) {
	for len(s.watch.laps) > 0 {
		if t := s.watch.laps[0].timing; failed {
			t.failed, t.closed = true, true
		}
		s.endLap()
	}
}

// closeAll is for the end of a transaction.
func (s *session) closeAll() {
	w := &s.watch
	for t := range w.live {
		s.close(t)
	}
	clear(w.open)
	w.parsed, w.held, w.latest = nil, nil, sqlscan.Shape{}
}

func (s *session) checkOverdue(t *timing, spent time.Duration) {
	if !t.overdue && spent > t.allowed() {
		t.overdue = true
		t.run.Overrun()
	}
}

// setAlarm leaves an earlier one as it is, so that most statements touch no timer.
func (s *session) setAlarm(after time.Duration, t *timing) {
	w := &s.watch
	due := uptime() + after
	if t.overdue || w.due != 0 && w.due <= due {
		return
	}
	if w.due = due; w.alarm == nil {
		w.alarm = time.AfterFunc(after, s.ring)
	} else {
		w.alarm.Reset(after)
	}
}

// ring finds a statement that has overrun, and those that their client holds up. It takes mu.
func (s *session) ring() {
	s.mu.Lock()
	defer s.mu.Unlock()
	w := &s.watch
	w.due = 0
	var running *timing
	if len(w.laps) > 0 && s.call == nil {
		running = w.laps[0].timing
	}
	for t := range w.live {
		spent := t.spent
		if t == running {
			spent += s.clock() - w.since
		}
		if s.checkOverdue(t, spent); !t.overdue && !t.stalled && uptime()-t.born > 3*t.allowed() {
			t.stalled = true
			t.run.Withdraw()
		}
		if t.laps > 0 || !t.stalled {
			s.setAlarm(max(t.allowed()-spent, t.queue.SlowerThan/10, time.Millisecond), t)
		}
	}
}
