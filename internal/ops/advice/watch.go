// Package advice watches a database, which need not have pgslots, and writes a policy for it.
package advice

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/interrupt"
)

const (
	// usualPause is short enough for a quick transaction to begin and end between two samples.
	usualPause = 30 * time.Millisecond
	// pausePerCost keeps the sampling to a twentieth of a backend's time.
	pausePerCost  = 20
	speedInterval = time.Second

	activitySQL = `SELECT pid, usename, application_name, encode(convert_to(query, getdatabaseencoding()), 'hex'),
			octet_length(query) + 4 >= pg_size_bytes(current_setting('track_activity_query_size')),
			state = 'active', xact_start IS NOT NULL, coalesce(wait_event_type, ''),
			(extract(epoch FROM coalesce(query_start, backend_start)) * 1e9)::bigint,
			(extract(epoch FROM CASE state WHEN 'active' THEN now() ELSE state_change END) * 1e9)::bigint
		FROM pg_catalog.pg_stat_activity
		WHERE datname = current_database() AND backend_type = 'client backend' AND usename IS NOT NULL
		  AND (state = 'active' OR state LIKE 'idle%') AND pid <> pg_backend_pid() AND application_name NOT LIKE 'pgslots %'`

	// speedSQL reads the clock in a loop, for about 20 ms. The long gaps are when it had to wait for a processor.
	speedSQL = `SELECT coalesce(extract(epoch FROM sum(gap) FILTER (WHERE gap < '0.3 ms')) / nullif(extract(epoch FROM sum(gap)), 0), 1)::float8
		FROM (SELECT moment - lag(moment) OVER () AS gap FROM (SELECT clock_timestamp() AS moment, generate_series(1, 50000)) moments) gaps`
)

// backend is a row of pg_stat_activity. Its times are the server's, since 1970.
type backend struct {
	PID               int
	Role, Application string
	// Query is in hex, since it need not be valid in any encoding.
	Query            string
	IsCut            bool
	IsActive, IsOpen bool
	WaitsFor         string
	// Until is when the statement ended, or else the time of the sample.
	Started, Until time.Duration
}

// probe is the time of SELECT 1, beside that many running statements.
type probe struct {
	took    time.Duration
	running int
}

// watch is all that was seen.
type watch struct {
	length time.Duration
	roles  map[string]*role
	probes []probe
	// speed is the share of its time for which a statement lately got a processor. speeds counts the readings.
	speed  float64
	speeds int
	// latest has each connection's last statement.
	latest map[int]*statement
}

// observe ends early with its context, and keeps what it has seen.
func observe(alive context.Context, conn *pgx.Conn, length time.Duration) (*watch, error) {
	w, ctx := &watch{roles: map[string]*role{}}, context.WithoutCancel(alive)
	started, cheapest := time.Now(), time.Second
	for speedDue := started; w.probes == nil || alive.Err() == nil && time.Since(started) < length; {
		readsSpeed := !time.Now().Before(speedDue)
		if readsSpeed {
			if err := conn.QueryRow(ctx, speedSQL).Scan(&w.speed); err != nil {
				return nil, err
			}
			w.speeds, speedDue = w.speeds+1, time.Now().Add(min(speedInterval, length/10))
		}
		before := time.Now()
		if err := conn.PgConn().Exec(ctx, "SELECT 1").Close(); err != nil {
			return nil, err
		}
		probed := time.Now()
		backends, err := readBackends(ctx, conn)
		if err != nil {
			return nil, err
		}
		cheapest = min(cheapest, time.Since(probed))
		w.probes = append(w.probes, probe{probed.Sub(before), w.note(backends, readsSpeed)})
		// Uneven pauses cannot fall into step with a periodic load.
		pause := max(usualPause, pausePerCost*cheapest)
		interrupt.Sleep(alive, pause/2+rand.N(pause)) //nolint:gosec // no secret
	}
	for _, s := range w.latest {
		s.count(w.speed)
	}
	w.length = time.Since(started)
	return w, nil
}

func readBackends(ctx context.Context, conn *pgx.Conn) ([]backend, error) {
	rows, _ := conn.Query(ctx, activitySQL)
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (b backend, err error) {
		err = row.Scan(&b.PID, &b.Role, &b.Application, &b.Query, &b.IsCut, &b.IsActive, &b.IsOpen, &b.WaitsFor,
			(*int64)(&b.Started), (*int64)(&b.Until))
		return b, err
	})
}

// note takes a sample, and says how many statements run in it.
func (w *watch) note(backends []backend, hasSpeed bool) (running int) {
	latest, loads := make(map[int]*statement, len(backends)), map[*role]load{}
	for _, b := range backends {
		s := w.latest[b.PID]
		if s != nil && s.Started == b.Started {
			delete(w.latest, b.PID)
		} else {
			if w.roles[b.Role] == nil {
				w.roles[b.Role] = newRole()
			}
			s = w.roles[b.Role].begin(b, s)
		}
		s.follow(b)
		latest[b.PID], loads[s.role] = s, loads[s.role].with(s)
		if b.IsActive {
			running++
		}
	}
	for _, over := range w.latest {
		over.count(w.speed)
	}
	w.latest = latest
	for r, l := range loads {
		r.connections, r.peak = max(r.connections, l.connections), max(r.peak, l.open)
		if hasSpeed && w.speed < crowdedSpeed && l.computing > 1 {
			r.crowds = append(r.crowds, crowd{l, w.speed})
		}
	}
	return running
}
