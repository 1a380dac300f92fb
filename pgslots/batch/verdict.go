package batch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgslots/pgslots/internal/pgcall"
)

// fault is whose fault a handler's error is.
type fault int

const (
	unknownFault fault = iota
	messagesFault
	sinkFault
	// nobodysFault is a sink that works, and asks for time.
	nobodysFault
)

type verdict struct {
	error
	fault      fault
	messageIDs []int64
	// outcome and delay are set by Dead, RetryAfter and Postpone.
	outcome Outcome
	delay   time.Duration
	// throttled says that the delay is for the whole destination.
	throttled bool
}

func (v verdict) Unwrap() error { return v.error }

// Reject is a handler's error when the messages are at fault. Those that are named spend an attempt, and the others are
// delivered again without spending one. With no names the batch is split until the bad ones stand alone. It is a failure
// even if err is nil.
func Reject(err error, messageIDs ...int64) error {
	return verdict{error: causeOr(err, "the handler rejected it"), fault: messagesFault, messageIDs: messageIDs}
}

// Unavailable is a handler's error when the sink is at fault. The batch spends no attempt, and is retried for the
// destination's RetryFor. It is a failure even if err is nil.
func Unavailable(err error) error {
	return verdict{error: causeOr(err, "the sink is unavailable"), fault: sinkFault}
}

// Dead is a handler's error for a message that can never succeed. It becomes a dead letter at once.
func Dead(err error) error {
	return verdict{error: causeOr(err, "the handler gave up on it"), fault: messagesFault, outcome: OutcomeDead}
}

// RetryAfter is a handler's error when the sink asks for time, as with HTTP's 429. No worker starts a batch of the destination
// until the delay has passed. For the message it is the same as [Postpone].
func RetryAfter(err error, delay time.Duration) error { return later(err, delay, true) }

// Postpone is a handler's error for one message that should be tried again after the delay, while the others go on. It spends
// no attempt, and can be repeated for the destination's RetryFor. A message that keeps failing waits longer and longer, up to
// five minutes or the delay, whichever is more.
func Postpone(err error, delay time.Duration) error { return later(err, delay, false) }

func later(err error, delay time.Duration, throttled bool) error {
	const longest = 99 * 365 * 24 * time.Hour
	return verdict{
		error: causeOr(err, "the handler asked for a retry"), fault: nobodysFault,
		outcome: OutcomeRetry, delay: min(max(delay, time.Microsecond), longest), throttled: throttled,
	}
}

func causeOr(err error, text string) error { return cmp.Or(usable(err), errors.New(text)) }

// usable replaces an error that is a nil pointer, whose methods would panic.
func usable(err error) error {
	if value := reflect.ValueOf(err); value.Kind() == reflect.Pointer && value.IsNil() {
		return fmt.Errorf("the handler's error is a nil %T", err)
	}
	return err
}

// judge takes the handler's word, and otherwise recognises what it can.
func judge(err error) verdict {
	if said, ok := errors.AsType[verdict](err); ok {
		said.error = err
		return said
	}
	// A batch that times out may be one that always will.
	if _, network := errors.AsType[net.Error](err); network && !errors.Is(err, context.DeadlineExceeded) || errors.Is(err, io.ErrUnexpectedEOF) {
		return verdict{error: err, fault: sinkFault}
	}
	refusal, ok := errors.AsType[*pgconn.PgError](err)
	if !ok {
		refusal = &pgconn.PgError{Code: pgcall.SQLState(err)}
	}
	return verdict{error: err, fault: faultOf(refusal)}
}

// faultOf reads an error from PostgreSQL. Where one SQLSTATE has two meanings, the routine tells them apart in every language.
func faultOf(e *pgconn.PgError) fault {
	switch {
	case e.Code == "2200H": // A sequence has run out.
		return sinkFault
	case e.Code == "23514" && e.Routine == "ExecFindPartition": // A wild key, or a partition that is yet to be made.
		return unknownFault
	case inClass(e.Code, "22", "23"), e.Code == "42501" && e.Routine == "ExecWithCheckOptions": // The last is row security.
		return messagesFault
	case inClass(e.Code, "08", "25006", "28", "3D", "40", "53", "55", "57P", "58"):
		return sinkFault
	case inClass(e.Code, "3F", "42") && e.Where == "" && (e.Position > 0 || e.Code == "42501"):
		// About the statement itself. Values and triggers raise errors of these classes too.
		return sinkFault
	}
	return unknownFault
}

func inClass(code string, classes ...string) bool {
	return slices.ContainsFunc(classes, func(class string) bool { return strings.HasPrefix(code, class) })
}
