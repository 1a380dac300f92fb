// Package history records who waited, from a census about once a second, and reads that back.
package history

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"math/rand/v2"
	"slices"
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

// Recorder turns one census after another into rows.
type Recorder struct {
	id      int64
	present map[census.Identity]*ticket
	levels  map[levelKey]level
	// What the next Write must send.
	changedTickets map[int64]*ticket
	changedLevels  map[levelKey]level
}

// NewRecorder starts with nobody seen.
func NewRecorder() *Recorder {
	return &Recorder{id: newID(), changedTickets: map[int64]*ticket{}, changedLevels: map[levelKey]level{}}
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
	for _, t := range r.present {
		// A row is rewritten when it is a tenth out of date, so that a long line costs few writes.
		if t.wanted && t.Until.Sub(t.written) >= min(t.Until.Sub(t.Since)/10, mostStale) {
			r.changedTickets[t.ID] = t
		}
	}
	r.noteLevels(c)
}

// NoteEnd brings every row up to date with the last census.
func (r *Recorder) NoteEnd() {
	for _, t := range r.present {
		if t.wanted {
			r.changedTickets[t.ID] = t
		}
	}
}

func (r *Recorder) noteTickets(c census.Census) {
	before, admitted := r.present, map[int]time.Time{}
	r.present = map[census.Identity]*ticket{}
	for _, seen := range c.Tickets() {
		t := before[seen.Identity()]
		if t == nil {
			t = &ticket{ID: newID(), Since: seen.Since, PID: seen.PID, Weight: seen.Weight, State: stateActive, Queue: seen.Queue, Key: seen.Key,
				Role: seen.Role, Application: seen.Application, Holders: []int64{}, wanted: seen.Waiting}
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
		t.latest, t.latestRun = query, 0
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
		for _, step := range []time.Duration{FineStep, CoarseStep} {
			key := levelKey{c.Time.Truncate(step).UTC(), int(step.Seconds()), q.ID}
			former, known := before[key]
			if known {
				r.levels[key] = former
			}
			if q.Active == 0 && len(q.Waiters) == 0 {
				continue
			}
			l := level{key, r.id, q.Name, max(former.Active, q.Active), q.EffectiveLimit, max(former.Waiting, len(q.Waiters)),
				max(former.LongestWaitMs, q.LongestWait(c.Time).Milliseconds())}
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
	rows := len(r.changedTickets) + len(r.changedLevels)
	if rows == 0 {
		return 0, nil
	}
	tickets, err := json.Marshal(slices.AppendSeq([]*ticket{}, maps.Values(r.changedTickets)))
	if err != nil {
		return 0, err
	}
	levels, err := json.Marshal(slices.AppendSeq([]level{}, maps.Values(r.changedLevels)))
	if err != nil {
		return 0, err
	}
	if _, err := pgcall.Collect(ctx, db, pgx.RowTo[string], "SELECT pgslots.history_record($1::jsonb, $2::jsonb)::text", string(tickets), string(levels)); err != nil {
		return 0, err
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
