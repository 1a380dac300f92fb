// Package history records who waited, who used the slots and what pgslots did about it, and reads that back.
package history

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/ops/census"
	"github.com/pgslots/pgslots/internal/pgcall"
)

const (
	// mostHolders is how many holds a wait names.
	mostHolders = 20
	// mostStale is the longest that the row of a ticket that is still there goes without an update.
	mostStale = 30 * time.Second
	// mostUnwritten bounds what is kept in memory while the database takes no writes.
	mostUnwritten = 20_000
)

// FineStep and CoarseStep are the lengths of the steps in which a queue's peaks are kept.
const (
	FineStep   = 10 * time.Second
	CoarseStep = 5 * time.Minute
)

// The states of a ticket's row.
const (
	stateActive   = "active"
	stateWaiting  = "waiting"
	stateAdmitted = "admitted"
	stateEnded    = "ended"
	stateObserved = "observed"
)

// ticket is a row of pgslots._history_ticket.
type ticket struct {
	ID          int64     `json:"id"`
	Since       time.Time `json:"since"`
	Until       time.Time `json:"until"`
	PID         int       `json:"pid,omitzero"`
	Weight      int       `json:"weight"`
	State       string    `json:"state"`
	Queue       string    `json:"queue"`
	Key         string    `json:"key,omitzero"`
	Role        string    `json:"role"`
	Application string    `json:"application_name"`
	Query       string    `json:"query,omitzero"`
	Holders     []int64   `json:"holders"`

	behind []*ticket
	// A hold is written only once it is wanted: someone has waited behind it. written is Until as it was last written.
	wanted  bool
	written time.Time
	// Query is the statement that was seen for the most samples in a row, and latest the one seen last.
	latest                string
	latestRun, longestRun int
	// shape is that of latest.
	shape subject
}

// level is a row of pgslots._history_level.
type level struct {
	levelKey
	Recorder       int64  `json:"recorder"`
	Queue          string `json:"queue"`
	Active         int    `json:"active"`
	EffectiveLimit int    `json:"effective_limit"`
	Waiting        int    `json:"waiting"`
	LongestWaitMs  int64  `json:"longest_wait_ms"`
}

type levelKey struct {
	Since   time.Time `json:"since"`
	Seconds int       `json:"seconds"`
	QueueID int       `json:"queue_id"`
}

// Recorder turns one census after another into rows. Only Count and Event may be called from other goroutines.
type Recorder struct {
	id      int64
	last    census.Census
	present map[census.Identity]*ticket
	// wouldWait has the waits that observed queues have spared those who are present.
	wouldWait map[census.Identity]*ticket
	ledger    ledger
	levels    map[levelKey]level
	// What the next Write must send.
	changedTickets map[int64]*ticket
	changedLevels  map[levelKey]level
	unsent         []Event

	// mu guards what other goroutines have handed in.
	mu      sync.Mutex
	events  []Event
	counted map[subject]Figures
	// ended has the sessions whose waits were counted.
	ended map[int]bool
}

// NewRecorder starts with nobody seen.
func NewRecorder() *Recorder {
	return &Recorder{id: newID(), changedTickets: map[int64]*ticket{}, changedLevels: map[levelKey]level{},
		ledger: ledger{rows: map[entry]Figures{}}, counted: map[subject]Figures{}, ended: map[int]bool{}}
}

func newID() int64 { return rand.Int64() } //nolint:gosec // no secret

// Note takes in a census.
func (r *Recorder) Note(c census.Census) {
	if len(r.changedTickets)+len(r.changedLevels) > mostUnwritten {
		clear(r.changedTickets)
		clear(r.changedLevels)
	}
	r.noteTickets(c)
	r.noteBlockers(c)
	r.noteObserved(c)
	for _, t := range r.tickets() {
		// A row is rewritten when it is a tenth out of date, so that a long line costs few writes.
		if t.wanted && t.Until.Sub(t.written) >= min(t.Until.Sub(t.Since)/10, mostStale) {
			r.changedTickets[t.ID] = t
		}
	}
	r.noteLevels(c)
	r.noteTotals(c)
	r.noteChanges(c)
	r.last = c
}

func (r *Recorder) tickets() []*ticket {
	return slices.AppendSeq(slices.Collect(maps.Values(r.present)), maps.Values(r.wouldWait))
}

// everyone lists those who count in a queue, whether they have asked for a slot or not.
func everyone(c census.Census) []*census.Ticket {
	all := c.Tickets()
	for _, q := range c.Queues {
		for _, t := range q.Uncalled {
			if t.Queue == q.Name {
				all = append(all, t)
			}
		}
	}
	return all
}

func newTicket(seen *census.Ticket, state string) *ticket {
	return &ticket{ID: newID(), Since: seen.Since, PID: seen.PID, Weight: seen.Weight, State: state, Queue: seen.Queue, Key: seen.Key,
		Role: seen.Role, Application: seen.Application, Holders: []int64{}, wanted: seen.Waiting || state == stateObserved}
}

// NoteEnd brings every row up to date with the last census.
func (r *Recorder) NoteEnd() {
	r.takeCounts(r.last)
	r.ledger.isDue = true
	for _, t := range r.tickets() {
		if t.wanted {
			r.changedTickets[t.ID] = t
		}
	}
}

func (r *Recorder) noteTickets(c census.Census) {
	before, admitted := r.present, map[int]time.Time{}
	r.present = map[census.Identity]*ticket{}
	for _, seen := range everyone(c) {
		t := before[seen.Identity()]
		if t == nil {
			t = newTicket(seen, stateActive)
		}
		if seen.Waiting {
			t.State = stateWaiting
		} else {
			admitted[seen.PID] = seen.Since
		}
		t.Until = c.Time
		t.noteQuery(seen.Query)
		r.present[seen.Identity()] = t
	}
	for identity, t := range before {
		if r.present[identity] != nil || !t.wanted {
			continue
		}
		if at, found := admitted[t.PID]; t.State == stateWaiting && found && !at.Before(t.Since) {
			t.State, t.Until = stateAdmitted, at
		} else if t.State == stateWaiting {
			t.State = stateEnded
		}
		r.changedTickets[t.ID] = t
	}
}

func (t *ticket) noteQuery(query string) {
	if query != t.latest {
		t.latest, t.latestRun, t.shape = query, 0, subject{}
	}
	if t.latestRun++; t.latestRun >= t.longestRun {
		t.Query, t.longestRun = query, t.latestRun
	}
}

// noteBlockers gives each wait the holds that it has been behind for longest.
func (r *Recorder) noteBlockers(c census.Census) {
	for w, prospect := range c.Prospects() {
		if line := prospect.Line; line != nil {
			r.standBehind(r.present[w.Identity()], line.Holders[:min(len(line.Holders), mostHolders)])
		}
	}
}

// noteObserved gives each who would wait a row, behind those who would run. Their times are hidden without pg_read_all_stats.
func (r *Recorder) noteObserved(c census.Census) {
	before := r.wouldWait
	r.wouldWait = map[census.Identity]*ticket{}
	for _, q := range c.Queues {
		if !q.Observe || q.WouldWait == 0 {
			continue
		}
		all := slices.DeleteFunc(slices.Concat(q.Holders, q.Uncalled), func(t *census.Ticket) bool { return t.Since.UnixMilli() == 0 })
		var running []*census.Ticket
		byKey, held := map[string][]*census.Ticket{}, map[string]int{}
		for _, t := range all {
			if !t.WouldWait {
				running, byKey[t.Key], held[t.Key] = append(running, t), append(byKey[t.Key], t), held[t.Key]+t.Weight
			}
		}
		for _, seen := range all {
			if !seen.WouldWait {
				continue
			}
			t, ahead := cmp.Or(before[seen.Identity()], r.wouldWait[seen.Identity()]), running
			if t == nil {
				t = newTicket(seen, stateObserved)
			}
			if q.KeyLimit >= 0 && held[seen.Key]+seen.Weight > q.KeyLimit {
				ahead = byKey[seen.Key]
			}
			t.Until, t.Query, r.wouldWait[seen.Identity()] = c.Time, r.present[seen.Identity()].Query, t
			r.standBehind(t, ahead[:min(len(ahead), mostHolders)])
		}
	}
	for identity, t := range before {
		if r.wouldWait[identity] == nil {
			r.changedTickets[t.ID] = t
		}
	}
}

func (r *Recorder) standBehind(wait *ticket, holders []*census.Ticket) {
	for _, holder := range holders {
		if hold := r.present[holder.Identity()]; !slices.Contains(wait.behind, hold) {
			wait.behind = append(wait.behind, hold)
		}
	}
	overlap := func(hold *ticket) time.Duration { return min(hold.Until.Sub(hold.Since), hold.Until.Sub(wait.Since)) }
	slices.SortStableFunc(wait.behind, func(a, b *ticket) int { return cmp.Compare(overlap(b), overlap(a)) })
	wait.behind, wait.Holders = wait.behind[:min(len(wait.behind), mostHolders)], wait.Holders[:0]
	for _, hold := range wait.behind {
		hold.wanted, wait.Holders = true, append(wait.Holders, hold.ID)
	}
}

func (r *Recorder) noteLevels(c census.Census) {
	before := r.levels
	r.levels = map[levelKey]level{}
	for _, q := range c.Queues {
		active, waiting, longest := q.Active+len(q.Uncalled), len(q.Waiters)+q.WouldWait, q.LongestWait(c.Time)
		for _, t := range slices.Concat(q.Holders, q.Uncalled) {
			if r.wouldWait[t.Identity()] != nil {
				longest = max(longest, c.Time.Sub(t.Since))
			}
		}
		for _, step := range []time.Duration{FineStep, CoarseStep} {
			key := levelKey{c.Time.Truncate(step).UTC(), int(step.Seconds()), q.ID}
			former, known := before[key]
			if known {
				r.levels[key] = former
			}
			if active == 0 && waiting == 0 && q.EffectiveLimit == q.Limit && !q.Paused {
				continue
			}
			l := level{key, r.id, q.Name, max(former.Active, active), q.EffectiveLimit, max(former.Waiting, waiting), max(former.LongestWaitMs, longest.Milliseconds())}
			if q.Paused {
				l.EffectiveLimit = 0
			}
			if known && former.EffectiveLimit >= 0 && (l.EffectiveLimit < 0 || former.EffectiveLimit < l.EffectiveLimit) {
				l.EffectiveLimit = former.EffectiveLimit
			}
			if r.levels[key] = l; l != former {
				r.changedLevels[key] = l
			}
		}
	}
}

// Write sends what has changed, if anything, and says how many rows that was. After an error the next call sends it again.
func (r *Recorder) Write(ctx context.Context, db pgcall.Querier) (int, error) {
	totals, events := r.ledger.due(), r.takeEvents()
	rows := len(r.changedTickets) + len(r.changedLevels) + len(totals) + len(events)
	if rows == 0 {
		return 0, nil
	}
	var arguments []any
	for _, list := range []any{slices.AppendSeq([]*ticket{}, maps.Values(r.changedTickets)), slices.AppendSeq([]level{}, maps.Values(r.changedLevels)), totals, events} {
		encoded, err := json.Marshal(list)
		if err != nil {
			return 0, err
		}
		arguments = append(arguments, string(encoded))
	}
	sampled := []any{nil, nil}
	if len(totals) > 0 {
		sampled = []any{r.ledger.from.UTC().Format(time.RFC3339Nano), r.last.Time.UTC().Format(time.RFC3339Nano)}
	}
	if _, err := pgcall.Collect(ctx, db, pgx.RowTo[string], "SELECT pgslots.history_record($1::jsonb, $2::jsonb, $3::jsonb, $4::jsonb, $5::timestamptz, $6::timestamptz)::text",
		append(arguments, sampled...)...); err != nil {
		return 0, err
	}
	if r.unsent = nil; len(totals) > 0 {
		clear(r.ledger.rows)
	}
	for _, t := range r.changedTickets {
		t.written = t.Until
	}
	clear(r.changedTickets)
	clear(r.changedLevels)
	return rows, nil
}

// Prune deletes what is older than keep, and thins the rest to that many bytes of rows.
func Prune(ctx context.Context, db pgcall.Querier, keep time.Duration, maxBytes int64) error {
	_, err := pgcall.Collect(ctx, db, pgx.RowTo[string], "SELECT pgslots.history_prune($1::interval, $2)::text", pgcall.Interval(&keep), maxBytes)
	return err
}
