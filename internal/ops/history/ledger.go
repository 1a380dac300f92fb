package history

import (
	"fmt"
	"time"

	"github.com/pgslots/pgslots/internal/ops/census"
	"github.com/pgslots/pgslots/internal/sqlscan"
	"github.com/pgslots/pgslots/pgslots"
)

const (
	// longestSample is the most time that one sample stands for. After an outage, nobody knows what went on.
	longestSample = 40 * time.Second
	// pausePerRow spaces the writes of totals, up to a FineStep, so that many cost little more than few.
	pausePerRow = 200 * time.Millisecond
	// spelledBytes is how much of a key a census can see.
	spelledBytes = 25
)

// subject is whom a total is about.
type subject struct {
	Queue string `json:"queue"`
	Kind  By     `json:"kind"`
	Name  string `json:"-"`
	// Shape and Role are a query's.
	Shape    int64  `json:"shape,omitzero"`
	Role     string `json:"role,omitzero"`
	isOthers bool
}

// entry is a row of pgslots._history_total but for its figures.
type entry struct {
	subject
	Since   time.Time `json:"since"`
	Sampled bool      `json:"sampled"`
	// KeyIn is the queue's id if the name is a key that has yet to be cut as a census would.
	KeyIn int `json:"key_in,omitzero"`
}

type totalRow struct {
	entry
	Figures
	Name *string `json:"name"`
}

// ledger has the totals that are yet to be written.
type ledger struct {
	rows map[entry]Figures
	// from is when the time of the sampled ones starts.
	from  time.Time
	isDue bool
	// sampledWaits has what was sampled of each session's wait, to be taken back if the proxy then counts it.
	sampledWaits map[waiter]sampledWait
}

// waiter is more than a session, since a pool's connection waits for one tenant after another.
type waiter struct {
	pid      int
	subjects [3]subject
}

type sampledWait struct {
	ms     int64
	isGone bool
}

// Delay is a wait, a timeout or a refusal that the proxy has seen.
type Delay struct {
	Queue, Key, Role, Outline string
	Shape                     uint64
	PID                       int
	Waited                    time.Duration
	Outcome                   pgslots.Outcome
}

func subjectsOf(queue, key, role string, shape subject) [3]subject {
	return [3]subject{{Queue: queue, Kind: ByKey, Name: key}, {Queue: queue, Kind: ByRole, Name: role},
		{Queue: queue, Kind: ByQuery, Name: shape.Name, Shape: shape.Shape, Role: role}}
}

func newShape(hash uint64, outline string) subject {
	return subject{Shape: int64(hash), Name: outline} //nolint:gosec // only its bits matter
}

func shapeOf(query string) subject {
	query = census.Statement(query)
	text := sqlscan.Read([]byte(query), sqlscan.Options{Cut: census.IsCut(query)})
	return newShape(text.Identify(), text.Outline())
}

// Count adds a delay to the totals.
func (r *Recorder) Count(d Delay) {
	figures := Figures{WaitedMs: d.Waited.Milliseconds()}
	switch d.Outcome { //nolint:exhaustive // the rest only waited
	case pgslots.OutcomeFull:
		figures = Figures{Refused: 1}
	case pgslots.OutcomeTimeout:
		figures.TimedOut = 1
	}
	// A client chooses its key's length. The copy also lets go of the statement that the key was read from.
	key := fmt.Sprintf("%.1000s", d.Key)
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, s := range subjectsOf(d.Queue, key, d.Role, newShape(d.Shape, d.Outline)) {
		if _, known := r.counted[s]; !known && len(r.counted) > mostUnwritten {
			s = subject{Queue: s.Queue, Kind: s.Kind, isOthers: true}
		}
		r.counted[s] = r.counted[s].Plus(figures)
	}
	if d.Outcome != pgslots.OutcomeFull && len(r.ended) < mostUnwritten {
		r.ended[d.PID] = true
	}
}

// noteTotals lets each session that is there stand for the time since the last sample. That is right on average, even for
// statements that are much shorter.
func (r *Recorder) noteTotals(c census.Census) {
	l, elapsed := &r.ledger, c.Time.Sub(r.last.Time)
	if len(l.rows) == 0 {
		l.from = r.last.Time
	}
	if elapsed < 0 || elapsed > longestSample {
		if elapsed = 0; len(l.rows) == 0 {
			l.from = c.Time
		}
	}
	before, ms, full, stoodFull := l.sampledWaits, elapsed.Milliseconds(), c.Full(), map[subject]bool{}
	l.sampledWaits = map[waiter]sampledWait{}
	for who, wait := range before {
		// The proxy may report a wait just after a census has found it gone.
		if !wait.isGone {
			l.sampledWaits[who] = sampledWait{wait.ms, true}
		}
	}
	for _, seen := range everyone(c) {
		t := r.present[seen.Identity()]
		if t.shape.Shape == 0 {
			t.shape = shapeOf(t.latest)
		}
		subjects, figures := subjectsOf(seen.Queue, seen.Key, seen.Role, t.shape), Figures{HeldMs: ms * int64(seen.Weight)}
		if seen.Waiting {
			figures = Figures{WaitedMs: ms}
			who := waiter{seen.PID, subjects}
			l.sampledWaits[who] = sampledWait{ms: before[who].ms + ms}
		} else if seen.WouldWait {
			figures.WaitedMs, figures.WouldWaitMs = ms, ms
		}
		for _, s := range subjects {
			if figures.FullMs = 0; full[seen] && !stoodFull[s] {
				figures.FullMs, stoodFull[s] = ms, true
			}
			l.add(entry{subject: s, Sampled: true}, c.Time, figures)
		}
	}
	r.takeCounts(c)
	l.isDue = c.Time.Sub(l.from) >= min(time.Duration(len(l.rows))*pausePerRow, FineStep) || elapsed == 0
}

func (r *Recorder) takeCounts(c census.Census) {
	if c.Time.IsZero() {
		return
	}
	r.mu.Lock()
	counted, ended := r.counted, r.ended
	r.counted, r.ended = map[subject]Figures{}, map[int]bool{}
	r.mu.Unlock()
	for s, figures := range counted {
		e := entry{subject: s}
		if s.Kind == ByKey && len(s.Name) > spelledBytes {
			if q, err := c.Queue(s.Queue); err == nil {
				e.KeyIn = q.ID
			}
		}
		r.ledger.add(e, c.Time, figures)
	}
	for who, wait := range r.ledger.sampledWaits {
		if !ended[who.pid] {
			continue
		}
		for _, s := range who.subjects {
			r.ledger.add(entry{subject: s}, c.Time, Figures{WaitedMs: -wait.ms})
		}
		delete(r.ledger.sampledWaits, who)
	}
}

func (l *ledger) add(e entry, at time.Time, figures Figures) {
	if figures == (Figures{}) {
		return
	}
	e.Since = at.Truncate(FineStep).UTC()
	if _, known := l.rows[e]; !known && len(l.rows) > mostUnwritten {
		e = entry{subject: subject{Queue: e.Queue, Kind: e.Kind, isOthers: true}, Since: l.from.Truncate(FineStep).UTC(), Sampled: e.Sampled}
	}
	l.rows[e] = l.rows[e].Plus(figures)
}

// due gives the rows if it is time to write them.
func (l *ledger) due() []totalRow {
	rows := []totalRow{}
	if !l.isDue {
		return rows
	}
	for e, figures := range l.rows {
		row := totalRow{entry: e, Figures: figures}
		if !e.isOthers {
			row.Name = &e.Name
		}
		rows = append(rows, row)
	}
	return rows
}
