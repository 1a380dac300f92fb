package faults_test

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/pgcall"
)

// failure is a client's call that failed. Its Kind is one that a fault can cause, or else the error's text.
type failure struct {
	span
	Kind, Text  string
	Connections []connection
}

// blow is what a fault did to one backend, to all connections at one port, or with neither to every connection.
type blow struct {
	pid, port int
	// causes are the kinds of failure that it can cause there.
	causes []string
}

// excuse is a blow, and the time from its fault until every client was admitted again.
type excuse struct {
	span
	blow
}

const (
	cancelled      = "57014"
	loginRefused   = "28000"
	lostConnection = "lost connection"
)

var disconnections = []string{lostConnection, "57P01", "57P02", "57P03", "08001", "08006"}

func classify(err error) string {
	code := pgcall.SQLState(err)
	broken := []error{io.EOF, io.ErrUnexpectedEOF, syscall.ECONNRESET, syscall.ECONNREFUSED, syscall.EPIPE, pgconn.ErrConnClosed}
	switch {
	case code == cancelled, code == loginRefused, slices.Contains(disconnections, code):
		return code
	case code == "" && slices.ContainsFunc(broken, func(kind error) bool { return errors.Is(err, kind) }):
		return lostConnection
	}
	return err.Error()
}

// wrongAnswers are the failures that no fault explains.
func (y *history) wrongAnswers() (violations []string) {
	y.mu.Lock()
	defer y.mu.Unlock()
	unexplained := map[string][]failure{}
	for _, f := range y.failures {
		if f.Kind != errOwnTimeout.Error() && !slices.ContainsFunc(y.excuses, f.isExplainedBy) {
			unexplained[f.Kind] = append(unexplained[f.Kind], f)
		}
	}
	for _, alike := range unexplained {
		violations = append(violations, fmt.Sprintf("%d times, with no fault to explain it: %+v", len(alike), alike[0]))
	}
	return violations
}

func (f failure) isExplainedBy(e excuse) bool {
	// A pool finds that an idle connection has gone only when it next uses it, but a cancel does not keep.
	inTime := f.To.After(e.From) && (f.Kind != cancelled || f.From.Before(e.To))
	return inTime && slices.Contains(e.causes, f.Kind) && slices.ContainsFunc(f.Connections, e.hit)
}

// A backend can be signalled before its client has learnt its pid.
func (e excuse) hit(c connection) bool {
	return c.Opened.Before(e.To) && (e.port == 0 || e.port == c.Port) && (e.pid == 0 || e.pid == c.PID || c.PID == 0)
}

func TestOnlyAFaultThatHitItsConnectionExplainsAFailure(t *testing.T) {
	at := func(second int64) span { return span{time.Unix(second, 0), time.Unix(second+2, 0)} }
	cancel := &pgconn.PgError{Code: cancelled}
	const server, proxy = 5432, 6432
	excuses := []excuse{
		{at(10), blow{pid: 7, causes: []string{cancelled}}}, {at(20), blow{pid: 8, causes: disconnections}},
		{at(30), blow{port: proxy, causes: disconnections}}, {at(40), blow{causes: disconnections}},
	}
	for name, c := range map[string]struct {
		err            error
		port, pid      int
		opened, failed int64
		wrong          int
	}{
		"a cancel":                             {cancel, server, 7, 0, 11, 0},
		"a cancel of another backend":          {cancel, server, 8, 0, 11, 1},
		"a cancel before the fault":            {cancel, server, 7, 0, 1, 1},
		"a cancel after the fault":             {cancel, server, 7, 0, 21, 1},
		"a disconnection by a cancel":          {io.EOF, server, 7, 0, 11, 1},
		"a terminated backend, noticed late":   {io.EOF, server, 8, 0, 25, 0},
		"another backend":                      {io.EOF, server, 9, 0, 21, 1},
		"a later backend with the same pid":    {io.EOF, server, 8, 24, 25, 1},
		"a killed proxy":                       {io.EOF, proxy, 9, 0, 31, 0},
		"a client that does not use the proxy": {io.EOF, server, 9, 0, 31, 1},
		"a crash, noticed late":                {io.EOF, server, 9, 0, 50, 0},
		"a connection from after the crash":    {io.EOF, server, 9, 45, 50, 1},
		"a refusal during the crash":           {syscall.ECONNREFUSED, server, 0, 41, 41, 0},
		"a refusal after the crash":            {syscall.ECONNREFUSED, server, 0, 50, 50, 1},
		"an error that no fault causes":        {errors.New("cannot scan"), server, 8, 0, 21, 1},
		"the caller's own timeout":             {errOwnTimeout, server, 9, 0, 1, 0},
	} {
		y := newHistory()
		y.excuses = excuses
		y.failures = []failure{{at(c.failed), classify(c.err), c.err.Error(), []connection{{c.port, c.pid, time.Unix(c.opened, 0)}}}}
		h.Equal(t, name, len(y.wrongAnswers()), c.wrong)
	}
}
