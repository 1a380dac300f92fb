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
	Kind string
}

// excuse is the time from a fault until every client was admitted again, and what it may have caused.
type excuse struct {
	span
	causes []string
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
	unexplained := map[string]int{}
	for _, f := range y.failures {
		if f.Kind != errOwnTimeout.Error() && !slices.ContainsFunc(y.excuses, f.isExplainedBy) {
			unexplained[f.Kind]++
		}
	}
	for kind, times := range unexplained {
		violations = append(violations, fmt.Sprintf("%d times, with no fault to explain it: %s", times, kind))
	}
	return violations
}

func (f failure) isExplainedBy(e excuse) bool {
	// A pool finds that an idle connection has gone only when it next uses it.
	return slices.Contains(e.causes, f.Kind) && f.To.After(e.From) && (f.Kind != cancelled || f.From.Before(e.To))
}

func TestOnlyAFaultExplainsAFailure(t *testing.T) {
	at := func(second int64) span { return span{time.Unix(second, 0), time.Unix(second+2, 0)} }
	cancel := &pgconn.PgError{Code: cancelled}
	for _, c := range []struct {
		err           error
		second, wrong int
	}{
		{cancel, 11, 0}, {cancel, 1, 1}, {cancel, 21, 1}, {io.EOF, 21, 0}, {io.EOF, 11, 1},
		{errors.New("cannot scan"), 21, 1}, {errOwnTimeout, 1, 0},
	} {
		y := newHistory()
		y.excuses = []excuse{{at(10), []string{cancelled}}, {at(20), disconnections}}
		y.failures = []failure{{at(int64(c.second)), classify(c.err)}}
		h.Equal(t, fmt.Sprint(c), len(y.wrongAnswers()), c.wrong)
	}
}
