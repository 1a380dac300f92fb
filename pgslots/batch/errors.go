package batch

import (
	"errors"

	"github.com/pgslots/pgslots/internal/pgcall"
	"github.com/pgslots/pgslots/pgslots"
)

// Other failures match the errors of package pgslots: ErrNotFound for a destination, ErrInvalid, ErrPermission and
// ErrNotInstalled.
var (
	// ErrTooLarge means that a payload is above the destination's MaxBytes.
	ErrTooLarge = errors.New("batch: payload too large")
	// ErrBacklogFull means that the destination's backlog is at its MaxBacklog.
	ErrBacklogFull = errors.New("batch: the backlog is full")
	// ErrNotEmpty means that a destination cannot be dropped, because it has messages.
	ErrNotEmpty = errors.New("batch: the destination has messages")

	errExpired  = errors.New("expired")
	errLost     = errors.New("batch: the batch has gone to another consumer")
	errLinkLost = errors.New("batch: the connection on which the workers were registered has ended")
)

var errorsBySQLState = pgcall.Errors{
	"54Q01": ErrTooLarge,
	"55Q10": errLost,
	"55Q11": ErrBacklogFull,
	"55006": ErrNotEmpty,
	"42704": pgslots.ErrNotFound,
	"42501": pgslots.ErrPermission,
	"22023": pgslots.ErrInvalid,
	"22003": pgslots.ErrInvalid,
	"22021": pgslots.ErrInvalid,
	"3F000": pgslots.ErrNotInstalled,
	"42883": pgslots.ErrNotInstalled,
	"42703": pgslots.ErrNotInstalled,
	"42P01": pgslots.ErrNotInstalled,
}
