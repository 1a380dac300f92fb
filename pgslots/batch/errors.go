package batch

import (
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"time"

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
	"42P01": pgslots.ErrNotInstalled,
}

// fault is whose fault a handler's error is.
type fault int

const (
	unknownFault fault = iota
	messagesFault
	sinkFault
)

type verdict struct {
	error
	fault      fault
	messageIDs []int64
	// outcome and delay are set by Dead and RetryAfter.
	outcome Outcome
	delay   time.Duration
}

func (v verdict) Unwrap() error { return v.error }

// Reject is a handler's error when the messages are at fault. Those that are named spend an attempt, and the others are
// delivered again without spending one. With no names the batch is split until the bad ones stand alone.
func Reject(err error, messageIDs ...int64) error {
	if err == nil {
		return nil
	}
	return verdict{error: err, fault: messagesFault, messageIDs: messageIDs}
}

// Unavailable is a handler's error when the sink is at fault. The batch is handed back, and spends no attempt.
func Unavailable(err error) error {
	if err == nil {
		return nil
	}
	return verdict{error: err, fault: sinkFault}
}

// judge takes the handler's word, and otherwise recognises what it can.
func judge(err error) verdict {
	if said, ok := errors.AsType[verdict](err); ok {
		said.error = err
		return said
	}
	code := pgcall.SQLState(err)
	hasPrefix := func(prefix string) bool { return strings.HasPrefix(code, prefix) }
	_, network := errors.AsType[net.Error](err)
	switch {
	case slices.ContainsFunc([]string{"22", "23"}, hasPrefix):
		return verdict{error: err, fault: messagesFault}
	case slices.ContainsFunc([]string{"08", "25006", "28", "3", "40", "42", "53", "55", "57P", "58"}, hasPrefix),
		// A batch that times out may be one that always will.
		network && !errors.Is(err, context.DeadlineExceeded), errors.Is(err, io.ErrUnexpectedEOF):
		return verdict{error: err, fault: sinkFault}
	}
	return verdict{error: err}
}
