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
	// OutcomeRetry counts a failure, and sends it again unless its attempts or its time have run out.
	OutcomeRetry Outcome = "retry"
	// OutcomeRelease sends it again, and spends no attempt.
	OutcomeRelease Outcome = "release"
)

// Result is what a handler decided for one message.
type Result struct {
	MessageID int64
	Outcome   Outcome
	Err       error
	// Delay is the time given to RetryAfter or Postpone. Zero leaves it to the destination's RetryDelay.
	Delay time.Duration
}

// Results is what a handler returns to give each message, by its ID, a result of its own: nil for done, [Dead],
// [Reject], [RetryAfter], [Postpone], [Unavailable] or any other error. A message that is left out is delivered again at no cost.
// An [ExactlyOnce] handler's transaction commits with the results.
func Results(byID map[int64]error) error {
	results := resultsByID{}
	for id, err := range byID {
		results[id] = usable(err)
	}
	return results
}

type resultsByID map[int64]error

func (r resultsByID) has(id int64) bool {
	_, ok := r[id]
	return ok
}

func (r resultsByID) failed() []int64 {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(r)), func(id int64) bool { return r[id] == nil })
}

func (r resultsByID) Error() string {
	failed := r.failed()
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

// singlesOut reports whether an error is about some messages of the batch, which it names or which splitting must find.
func singlesOut(b Batch, err error) bool {
	if err == nil || hasResults(err) {
		return false
	}
	v := judge(err)
	return v.fault == messagesFault && v.outcome == "" || v.fault == unknownFault && len(b.Messages) > 1
}

// checkResults fails the batch of a handler whose results would have it delivered again for ever.
func checkResults(b Batch, err error) error {
	byID, ok := errors.AsType[resultsByID](err)
	if !ok {
		return err
	}
	known := 0
	for _, m := range b.Messages {
		if byID.has(m.ID) {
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
