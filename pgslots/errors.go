package pgslots

import (
	"errors"

	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/internal/pgcall"
)

var (
	// ErrTimeout means that the wait outlasted the queue's timeout, Options.Timeout or the context's deadline. In the
	// last case the error also matches context.DeadlineExceeded.
	ErrTimeout = errors.New("pgslots: timed out waiting for a slot")
	// ErrQueueFull means that the queue, the key or the Line already has its most waiters, or that the queue is paused and
	// rejects newcomers. A Refusal tells which.
	ErrQueueFull = errors.New("pgslots: too many waiters")
	// ErrBusy means that a try form found no free slot, or others waiting.
	ErrBusy = errors.New("pgslots: no slot is free")
	// ErrTooHeavy means that the weight is above the queue's limit.
	ErrTooHeavy = errors.New("pgslots: weight is above the limit")
	// ErrHoldsLocks means that others could not go on because of a lock that the transaction took before its wait.
	ErrHoldsLocks = errors.New("pgslots: cannot wait while holding locks")
	// ErrAlreadyAdmitted means that the transaction holds a slot of another queue, or less weight than it asks for.
	ErrAlreadyAdmitted = errors.New("pgslots: the transaction is already admitted")
	// ErrSlotLost means that the connection behind a Hold ended, or went silent, while the work ran.
	ErrSlotLost = admit.ErrLost
	// ErrNotFound means that there is no such queue or role.
	ErrNotFound = errors.New("pgslots: not found")
	// ErrExists means that the queue's name is taken.
	ErrExists = errors.New("pgslots: already exists")
	// ErrPermission means that the role may not use that queue, or may not change limits.
	ErrPermission = errors.New("pgslots: not allowed")
	// ErrInvalid means a bad option or argument.
	ErrInvalid = errors.New("pgslots: invalid argument")
	// ErrNotInstalled means that the database has no pgslots, or an older one than this library needs.
	ErrNotInstalled = errors.New(`pgslots: not installed in this database, or too old (run "pgslots migrate")`)
)

// admissionErrors have codes of our own, and so mean the same in any statement.
var admissionErrors = pgcall.Errors{
	"55Q01": ErrTimeout,
	"55Q02": ErrQueueFull,
	"55Q03": ErrTooHeavy,
	"25Q01": ErrHoldsLocks,
	"25Q02": ErrAlreadyAdmitted,
}

// classifyOwn is for the errors of this package's statements.
func classifyOwn(err error) error { return generalErrors.Classify(Classify(err)) }

var generalErrors = pgcall.Errors{
	"42704": ErrNotFound,
	"42710": ErrExists,
	"42501": ErrPermission,
	"22023": ErrInvalid,
	"2BP01": ErrInvalid,      // a parent that has children
	"22003": ErrInvalid,      // a number too large for its argument
	"22021": ErrInvalid,      // a name that is not text
	"3F000": ErrNotInstalled, // no schema
	"42883": ErrNotInstalled, // no function
	"42P01": ErrNotInstalled, // no view
	"42703": ErrNotInstalled, // no column
}
