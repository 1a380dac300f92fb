package batch

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"
)

// Outcome is what becomes of a message.
type Outcome string

// The outcomes.
const (
	OutcomeDone Outcome = "done"
	// OutcomeDead makes it a dead letter at once.
	OutcomeDead Outcome = "dead"
	// OutcomeRetry counts a failure, and sends it again unless that was its last attempt.
	OutcomeRetry Outcome = "retry"
	// OutcomeRelease sends it again, and spends no attempt.
	OutcomeRelease Outcome = "release"
)

// Result is what a handler decided for one message.
type Result struct {
	MessageID int64
	Outcome   Outcome
	Err       error
	// Delay is the time given to RetryAfter. Zero leaves it to the destination's RetryDelay.
	Delay time.Duration
}

// Dead is a handler's error for a message that can never succeed. It becomes a dead letter at once.
func Dead(err error) error {
	return verdict{error: cmp.Or(err, errors.New("the handler gave up on it")), fault: messagesFault, outcome: OutcomeDead}
}

// RetryAfter is a handler's error for a message that should be tried again after the delay. It spends an attempt.
func RetryAfter(err error, delay time.Duration) error {
	const longest = 99 * 365 * 24 * time.Hour
	return verdict{
		error: cmp.Or(err, errors.New("the handler asked for a retry")), fault: messagesFault,
		outcome: OutcomeRetry, delay: min(max(delay, time.Microsecond), longest),
	}
}

// Results is what a handler returns to give each message, by its ID, a result of its own: nil for done, [Dead],
// [RetryAfter], [Unavailable], or any other error to spend an attempt. A message that is left out is delivered again at no
// cost. An [ExactlyOnce] handler's transaction commits with the results.
func Results(byID map[int64]error) error { return resultsByID(maps.Clone(byID)) }

type resultsByID map[int64]error

func (r resultsByID) Error() string {
	failed := slices.DeleteFunc(slices.Sorted(maps.Keys(r)), func(id int64) bool { return r[id] == nil })
	if len(failed) == 0 {
		return fmt.Sprintf("%d messages are done", len(r))
	}
	return fmt.Sprintf("%d of %d messages failed, the first with: %v", len(failed), len(r), r[failed[0]])
}

// excusing keeps what the handler decided, and puts its other errors down to an outage.
func (r resultsByID) excusing(outage error) resultsByID {
	for id, err := range r {
		if err != nil && judge(err).outcome == "" {
			r[id] = Unavailable(outage)
		}
	}
	return r
}

func hasResults(err error) bool {
	_, ok := errors.AsType[resultsByID](err)
	return ok
}

// checkResults fails the batch of a handler whose results would have it delivered again for ever.
func checkResults(b Batch, err error) error {
	byID, ok := errors.AsType[resultsByID](err)
	if !ok {
		return err
	}
	known := 0
	for _, m := range b.Messages {
		if _, ok := byID[m.ID]; ok {
			known++
		}
	}
	if known < len(byID) || known == 0 && !b.isStopping() {
		return Reject(errors.New("the handler's Results name no message, or one that is not in the batch"))
	}
	return err
}

// resultsOf says what a handler's error means for each message.
func resultsOf(b Batch, err error) []Result {
	byID, ok := errors.AsType[resultsByID](err)
	if !ok {
		byID = resultsByID{}
		var named []int64
		if err != nil {
			named = judge(err).messageIDs
		}
		for _, id := range named {
			byID[id] = err
		}
		for _, m := range b.Messages {
			if len(named) == 0 {
				byID[m.ID] = err
			}
		}
	}
	results := make([]Result, len(b.Messages))
	for i, m := range b.Messages {
		r := Result{MessageID: m.ID, Outcome: OutcomeRelease}
		if cause, given := byID[m.ID]; given && cause == nil {
			r.Outcome = OutcomeDone
		} else if given {
			v := judge(cause)
			if r.Err, r.Delay = cause, v.delay; v.fault != sinkFault {
				r.Outcome = cmp.Or(v.outcome, OutcomeRetry)
			}
		}
		results[i] = r
	}
	return results
}
