package faults_test

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	h "github.com/pgslots/pgslots/internal/harness"
)

// shortestLease is how long a waiter may be away before anyone may pass it.
const shortestLease = 3 * time.Second

// wait is a stay in one line. Its process and arrival stamp tell it from others, through all its transactions.
type wait struct {
	PID, Arrived int64
	// Line is "total", a queue, or "key " and a key.
	Line string
}

// sighting is a waiter in the lock table. Its Place is 0 at the gate.
type sighting struct {
	wait
	Place   int
	Present bool
}

// standing has the stretches throughout which a waiter was surely not to be passed.
type standing struct {
	stretches []span
	place     int
	leaseEnds time.Time
}

// note takes in a sighting that was made at some moment of that span. A stretch ends where the waiter can have been absent, or
// has gone back to an earlier line and so lost its place in this one.
func (s *standing) note(seen sighting, during span) {
	switch {
	case during.To.Before(s.leaseEnds) && (s.place == 0 || s.place == seen.Place):
		s.stretches[len(s.stretches)-1].To = during.From
	case seen.Present:
		s.stretches = append(s.stretches, span{during.To, during.To})
	default:
		return
	}
	s.place = seen.Place
	if seen.Present {
		s.leaseEnds = during.From.Add(shortestLease)
	}
}

// inLine decodes the lock table by itself: a gate that is held or wanted, or a place, beside an arrival's stamp.
// A sitter also locks the place ahead of its own for an instant.
const inLine = `
	WITH locks AS MATERIALIZED (
		SELECT pid, mode, granted, (classid::bigint << 32) + objid::bigint - x'7073000000000000'::bigint AS key FROM pg_locks
		WHERE locktype = 'advisory' AND database = pgslots._database_oid()
	), standing AS (
		SELECT pid, (key >> 16) & x'fffffff'::bigint AS id, coalesce(max(key & 65535) FILTER (WHERE key >> 44 = 14 AND mode = 'ShareLock'), 0) AS place,
		       bool_or(key >> 44 IN (1, 14) AND mode = 'ExclusiveLock' AND (granted OR key >> 44 = 1)) AS present,
		       max(max(key) FILTER (WHERE key >> 44 = 6)) OVER (PARTITION BY pid) AS arrived,
		       bool_or((key >> 44, key & 65535, mode) IN ((1, 0, 'ExclusiveLock'), (13, 0, 'ShareLock'))) AS stands
		FROM locks GROUP BY 1, 2
	)
	SELECT pid, arrived, lines.name, place, present FROM standing JOIN lines() USING (id) WHERE stands AND arrived IS NOT NULL`

// watchLine notes who stands in which line.
func (w *world) watchLine(ctx context.Context) {
	for ; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
		conn, err := pgx.Connect(ctx, *w.serverDSN.Load())
		if err != nil {
			continue
		}
		for err == nil {
			var sightings []sighting
			before := time.Now()
			rows, _ := conn.Query(ctx, inLine)
			sightings, err = pgx.CollectRows(rows, pgx.RowToStructByPos[sighting])
			w.history.noteSightings(sightings, span{before, time.Now()})
			time.Sleep(3*time.Millisecond + 2*time.Since(before)) // Leaves the clients a processor.
		}
		_ = conn.Close(ctx)
	}
}

func (y *history) noteSightings(sightings []sighting, during span) {
	y.mu.Lock()
	defer y.mu.Unlock()
	lengths := map[string]int{}
	for _, seen := range sightings {
		if y.waits[seen.wait] == nil {
			y.waits[seen.wait] = new(standing)
		}
		y.waits[seen.wait].note(seen, during)
		lengths[seen.Line]++
		y.longestLine = max(y.longestLine, lengths[seen.Line])
	}
}

func (w *world) awaitLineOf(length int) {
	h.Await(w.t, "the sight of a long line", true, func() (seen bool) {
		w.history.update(func() { seen = w.history.longestLine >= length })
		return seen
	})
}
