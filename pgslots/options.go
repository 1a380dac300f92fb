package pgslots

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"
)

// Options say which slot to take and how long to wait. The zero value takes one slot of the role's queue.
type Options struct {
	// Queue names a queue that the role was granted. Empty means the role's own.
	Queue string
	// Key says whose work this is, such as a tenant's. In a queue that has keys they take turns, as they do in a Line. It is
	// sent as the setting pgslots.key, and counts unless the queue reads another setting that has a value. It does win
	// over application_name.
	Key string
	// Timeout bounds the whole wait: in the Line, for a connection and in the database. It can shorten the queue's
	// timeout but not lengthen it. Zero sets no bound.
	Timeout time.Duration
	// Weight is the number of slots to take. Zero means one.
	Weight int
	// TxOptions are those of the new transaction. BeginQuery must be empty, and for database/sql CommitQuery too.
	TxOptions pgx.TxOptions
	// Line, if set, is where the goroutine waits before it takes a connection. Without one, waiters use up to half of the pool.
	Line *Line
	// OnWait, if set, is called on the caller's goroutine as each attempt ends, however short it was.
	OnWait func(context.Context, Wait)
	// NameQueue makes Wait.Queue the name of the queue that the database chose, when Queue is empty.
	NameQueue bool
}

// Wait reports one attempt to take a slot.
type Wait struct {
	// Queue is Options.Queue, so it is empty for the role's own unless Options.NameQueue is set.
	Queue  string
	Key    string
	Weight int
	// Duration includes the time in the Line and for a connection.
	Duration time.Duration
	Outcome  Outcome
	// Err is what the call returns.
	Err error
}

// Outcome is how an attempt ended. Its values suit a metric's label.
type Outcome string

// The outcomes.
const (
	OutcomeAdmitted Outcome = "admitted"
	OutcomeBusy     Outcome = "busy"
	OutcomeTimeout  Outcome = "timeout"
	OutcomeFull     Outcome = "full"
	OutcomeCanceled Outcome = "canceled"
	OutcomeError    Outcome = "error"
)

func outcomeOf(err error) Outcome {
	switch {
	case err == nil:
		return OutcomeAdmitted
	case errors.Is(err, ErrBusy):
		return OutcomeBusy
	case errors.Is(err, ErrTimeout):
		return OutcomeTimeout
	case errors.Is(err, ErrQueueFull):
		return OutcomeFull
	case errors.Is(err, context.Canceled):
		return OutcomeCanceled
	default:
		return OutcomeError
	}
}

// validate covers what goes into SQL as text. The server judges the rest.
func (o Options) validate() error {
	tx := o.TxOptions
	switch {
	case o.Timeout < 0:
		return fmt.Errorf("%w: Options.Timeout is %v; use 0 for no timeout", ErrInvalid, o.Timeout)
	case !utf8.ValidString(o.Queue) || strings.ContainsRune(o.Queue, 0):
		return fmt.Errorf("%w: Options.Queue %q must be UTF-8 with no NUL byte", ErrInvalid, o.Queue)
	case tx.BeginQuery != "":
		return fmt.Errorf("%w: TxOptions.BeginQuery must be empty; run those statements after Begin", ErrInvalid)
	case !slices.Contains([]pgx.TxIsoLevel{"", pgx.ReadUncommitted, pgx.ReadCommitted, pgx.RepeatableRead, pgx.Serializable}, tx.IsoLevel),
		!slices.Contains([]pgx.TxAccessMode{"", pgx.ReadWrite, pgx.ReadOnly}, tx.AccessMode),
		!slices.Contains([]pgx.TxDeferrableMode{"", pgx.Deferrable, pgx.NotDeferrable}, tx.DeferrableMode):
		return fmt.Errorf("%w: TxOptions %+v must use pgx's constants", ErrInvalid, tx)
	}
	return nil
}
