package proxy

import (
	"encoding/hex"
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/pgslots/pgslots/internal/hosted"
	"github.com/pgslots/pgslots/internal/sqlscan"
	"github.com/pgslots/pgslots/internal/waitmetrics"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/proxy/internal/triage"
)

// shortestDelay tells a wait from the round trips that even a free slot takes.
const shortestDelay = 5 * time.Millisecond

// report counts and logs an attempt to take a slot. A client that hung up counts as one that canceled.
func (a *admission) report() {
	if !a.asked {
		return
	}
	wait := pgslots.Wait{Weight: 1, Duration: time.Since(a.started), Outcome: pgslots.OutcomeAdmitted}
	if a.failure != nil {
		wait.Err = pgconn.ErrorResponseToPgError(a.failure)
		switch a.failure.Code {
		case queueTimeout:
			wait.Outcome, wait.Err = pgslots.OutcomeTimeout, errors.Join(pgslots.ErrTimeout, wait.Err)
		case queueFull:
			wait.Outcome, wait.Err = pgslots.OutcomeFull, errors.Join(pgslots.ErrQueueFull, wait.Err)
		case queryCanceled:
			wait.Outcome = pgslots.OutcomeCanceled
		default:
			wait.Outcome = pgslots.OutcomeError
		}
	}
	p, who := a.proxy, a.hello.account()
	if a.route.sorts() {
		a.tally.count(triage.Slow)
	}
	if a.wentAhead {
		a.tally.countAs("went_ahead")
		p.Logger.Info("a waiter went ahead with no slot, because others were waiting for its locks",
			"database", who.database, "role", who.role, "shape", a.request.text.Outline())
	}
	if p.waits != nil {
		p.waits.Record(wait, who.database, who.role)
	}
	if p.OnWait != nil {
		p.OnWait(who.database, who.role, wait)
	}
	if p.OnDelay != nil && a.whose.Queue != "" && (wait.Duration >= shortestDelay || wait.Outcome == pgslots.OutcomeFull || wait.Outcome == pgslots.OutcomeTimeout) {
		p.OnDelay(a.whose.of(a.request.text), wait)
	}
	if p.LogWaits > 0 && wait.Duration > p.LogWaits {
		queue, _ := hex.DecodeString(a.destination.at(0))
		key, _ := hex.DecodeString(a.destination.at(1))
		p.Logger.Info("a client waited", "duration", wait.Duration.Round(time.Millisecond), "outcome", wait.Outcome,
			"queue", string(queue), "key", string(key), "database", who.database, "role", who.role,
			"client", a.client.conn.RemoteAddr().String(), "statement", a.request.text.Excerpt())
	}
}

// origin is a Statement but for its text, which takes longer to describe.
type origin struct {
	hosted.Statement
	unicode bool
}

// originOf needs mu.
func (s *session) originOf(text *sqlscan.Text, in *route) origin {
	queue, _, _ := strings.Cut(in.Name, "\x00")
	pid, _ := strconv.Atoi(s.backend.pid)
	return origin{hosted.Statement{Database: s.hello.database, Role: s.hello.role, Queue: queue, Key: s.tenantOf(text, in), PID: pid}, s.spelling.isUnicode()}
}

func (o origin) of(text *sqlscan.Text) hosted.Statement {
	o.Role, o.Queue, o.Key = storable(o.Role, o.unicode), storable(o.Queue, o.unicode), storable(o.Key, o.unicode)
	o.Shape, o.Outline = text.Identify(), storable(text.Outline(), o.unicode)
	return o.Statement
}

func (s *session) reportShape(text *sqlscan.Text, whose origin, slow bool, took time.Duration) {
	message := "a shape has become quick"
	if slow {
		message = "a shape has become slow"
	}
	s.proxy.Logger.Info(message, "took", took.Round(time.Millisecond/10), "database", s.hello.database, "role", s.hello.role, "key", whose.Key, "shape", text.Outline())
	if slow && s.proxy.OnSlow != nil {
		s.proxy.OnSlow(whose.of(text), took)
	}
}

// tally counts a session's statements, if there are metrics.
type tally struct {
	statements *prometheus.CounterVec
	who        account
	// quick saves looking up the commonest.
	quick prometheus.Counter
}

func (t *tally) count(verdict triage.Verdict) {
	switch {
	case t.statements == nil:
	case verdict == triage.Trial:
		t.countAs("trial")
	case verdict == triage.Slow:
		t.countAs("slow")
	case t.quick == nil:
		t.quick = t.countAs("quick")
	default:
		t.quick.Inc()
	}
}

func (t *tally) countAs(kind string) (counter prometheus.Counter) {
	if t.statements != nil {
		counter = t.statements.WithLabelValues(waitmetrics.Labels(t.who.database, t.who.role, kind)...)
		counter.Inc()
	}
	return counter
}
