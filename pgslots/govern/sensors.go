package govern

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/internal/ops/rule"
)

// sensor takes one signal's readings, on a connection of its own, so that a slow one holds up no other.
type sensor struct {
	signal *rule.Signal
	// title names it in an error.
	title string
	// setup is what its session needs beyond the timeouts.
	setup          string
	pause, timeout time.Duration
	read           func(context.Context, *pgx.Conn) (float64, error)
	// outside, if set, takes the place of read for as long as it has something to say.
	outside *Latencies
}

func (c Config) sensors() (sensors []*sensor) {
	const pause, timeout = 250 * time.Millisecond, 3 * time.Second
	if c.Latency > 0 {
		sensors = append(sensors, &sensor{
			signal: &rule.Signal{Name: "latency", Goal: c.Latency.Seconds(), Percentile: true, Probe: c.Latencies == nil, Seconds: true}, title: "the probe",
			pause: 18 * time.Millisecond, timeout: max(4*c.Latency, time.Second), read: timeOf(c.Probe), outside: c.Latencies,
			setup: "SET default_transaction_read_only = on",
		})
	}
	if c.ReplicaLag > 0 {
		sensors = append(sensors, &sensor{
			signal: &rule.Signal{Name: "replica_lag", Goal: c.ReplicaLag.Seconds(), Seconds: true}, title: "the replica lag",
			pause: pause, timeout: timeout, read: lagReader(&lagMeter{roll: roll{log: c.logger()}}),
			setup: pinSearchPath,
		})
	}
	for i, s := range c.Signals {
		sensors = append(sensors, &sensor{
			signal: &rule.Signal{Name: fmt.Sprint("signal_", i+1), Goal: s.Below}, title: fmt.Sprint("signal ", i+1),
			pause: pause, timeout: timeout, read: numberFrom(s.SQL),
			setup: "SET extra_float_digits = 1",
		})
	}
	return sensors
}

// settings leave the timeout to the server, so that no statement runs on after the governor has given up on it.
func (s *sensor) settings() string {
	return fmt.Sprintf("SET statement_timeout = %d; SET pgslots.queue_timeout = '1ms'; %s", min(s.timeout.Milliseconds(), math.MaxInt32), s.setup)
}

// watch takes readings until the context ends.
func (g *governor) watch(ctx context.Context, s *sensor) {
	var conn *pgx.Conn
	defer func() {
		if conn != nil {
			interrupt.Close(ctx, conn.PgConn())
		}
	}()
	if s.outside != nil {
		s.outside.take() // These are from before the governor took office.
	}
	quickest := s.timeout
	// complained is when the failure that still lasts was last logged.
	var complained time.Time
	for {
		g.listen(ctx, s)
		var value float64
		var err error
		if conn == nil || conn.IsClosed() {
			conn, err = g.connect(ctx, s.settings())
		}
		pause := max(s.pause, 250*time.Millisecond)
		if started := time.Now(); err == nil {
			if value, err = s.take(ctx, conn); err == nil {
				// A costly query takes about a fifth of a core at most.
				quickest = min(quickest, time.Since(started))
				pause = max(s.pause, min(4*quickest, time.Second))
			}
		}
		if ctx.Err() != nil {
			return
		}
		if err != nil && time.Since(complained) > time.Minute {
			complained = time.Now()
			g.log.Warn("a signal fails, and counts as unhealthy", "signal", s.signal.Name, "error", err)
		} else if err == nil && !complained.IsZero() {
			complained = time.Time{}
			g.log.Info("a signal works again", "signal", s.signal.Name)
		}
		g.note(s, value, err)
		// Uneven pauses cannot fall into step with a periodic load.
		interrupt.Sleep(ctx, pause/2+rand.N(pause)) //nolint:gosec // no secret
	}
}

// listen takes the readings from outside, and returns once they have fallen silent.
func (g *governor) listen(ctx context.Context, s *sensor) {
	for heard := (time.Time{}); s.outside != nil; {
		for _, took := range s.outside.take() {
			heard = time.Now()
			g.note(s, took.Seconds(), nil)
		}
		if time.Since(heard) > longestSilence || !interrupt.Sleep(ctx, s.pause) {
			return
		}
	}
}

func (g *governor) note(s *sensor, value float64, err error) {
	g.readings.Lock()
	defer g.readings.Unlock()
	s.signal.Note(rule.Reading{At: time.Now(), Value: value, Err: err})
}

func (s *sensor) take(ctx context.Context, conn *pgx.Conn) (float64, error) {
	ctx, cancel := context.WithTimeout(ctx, s.timeout+time.Second)
	defer cancel()
	value, err := s.read(ctx, conn)
	// A query that opens a transaction must not keep its locks and its snapshot.
	return value, errors.Join(err, leaveTransaction(ctx, conn))
}

func leaveTransaction(ctx context.Context, conn *pgx.Conn) (err error) {
	if !conn.IsClosed() && conn.PgConn().TxStatus() != 'I' {
		_, err = conn.Exec(ctx, "ROLLBACK")
	}
	return err
}

func timeOf(probe []string) func(context.Context, *pgx.Conn) (float64, error) {
	if len(probe) == 0 {
		probe = []string{"SELECT 1"}
	}
	return func(ctx context.Context, conn *pgx.Conn) (float64, error) {
		started := time.Now()
		for _, statement := range probe {
			if err := conn.PgConn().Exec(ctx, statement).Close(); err != nil {
				return 0, err
			}
		}
		return time.Since(started).Seconds(), nil
	}
}

var errNotOneNumber = errors.New("the query must give one number, in one row and one column")

func numberFrom(query string) func(context.Context, *pgx.Conn) (float64, error) {
	return func(ctx context.Context, conn *pgx.Conn) (value float64, err error) {
		result := conn.PgConn().ExecParams(ctx, query, nil, nil, nil, nil)
		rows, isNull, columns := 0, true, len(result.FieldDescriptions())
		var notNumber error
		for ; result.NextRow(); rows++ {
			if isNull = columns != 1 || result.Values()[0] == nil; !isNull {
				value, notNumber = strconv.ParseFloat(string(result.Values()[0]), 64)
			}
		}
		switch _, err = result.Close(); {
		case err != nil:
			return 0, err
		case columns != 1 || rows > 1:
			return 0, fmt.Errorf("%w, and gave %d rows of %d columns", errNotOneNumber, rows, columns)
		case notNumber != nil:
			return 0, fmt.Errorf("%w; cast a boolean to integer, and take extract(epoch FROM ...) of an interval", errNotOneNumber)
		case isNull || math.IsNaN(value):
			return 0, errors.New("the query gave no row, NULL or NaN; if that is healthy, use coalesce() to give 0")
		}
		return value, nil
	}
}
