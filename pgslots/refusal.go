package pgslots

import (
	"encoding/json"
	"errors"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgslots/pgslots/internal/pgcall"
)

// Refusal says why a caller was turned away. Find it with errors.As in any error that matches ErrTimeout or ErrQueueFull.
type Refusal struct {
	Cause Cause
	// Queue is the queue's name. It is Options.Queue where neither the caller nor anyone ahead of it has reached the database.
	Queue string
	// Key is the caller's. The database gives its first hundred characters.
	Key string
	// Ahead is how many were still waiting in front of the caller, or 0 for a pause.
	Ahead int

	err error
}

// Cause is the rule by which a caller was turned away.
type Cause string

// The causes. All but the first match ErrQueueFull.
const (
	CauseTimeout       Cause = "timeout"
	CauseMaxWaiting    Cause = "max_waiting"
	CauseKeyMaxWaiting Cause = "key_max_waiting"
	CausePaused        Cause = "paused"
)

func (r *Refusal) Error() string {
	if r.err == nil {
		return "pgslots: refused: " + string(r.Cause)
	}
	return r.err.Error()
}

func (r *Refusal) Unwrap() error { return r.err }

// Classify makes an error that came through another library, such as that of a "SELECT slot_acquire()" in GORM or of any
// statement behind the proxy, match ErrTimeout, ErrQueueFull, ErrTooHeavy, ErrHoldsLocks or ErrAlreadyAdmitted, and carry
// a Refusal. It returns any other error as it is.
func Classify(err error) error {
	if _, done := errors.AsType[*Refusal](err); done {
		return err
	}
	code, classified := pgcall.SQLState(err), admissionErrors.Classify(err)
	cause, refused := map[string]Cause{"55Q01": CauseTimeout, "55Q02": CauseMaxWaiting}[code]
	if !refused {
		return classified
	}
	refusal := &Refusal{Cause: cause, err: classified}
	_ = json.Unmarshal([]byte(detailOf(err)), refusal)
	return refusal
}

// pqError is lib/pq's.
type pqError interface {
	error
	Get(field byte) string
}

func detailOf(err error) string {
	if fromPgx, ok := errors.AsType[*pgconn.PgError](err); ok {
		return fromPgx.Detail
	}
	if fromPq, ok := errors.AsType[pqError](err); ok {
		return fromPq.Get('D')
	}
	return ""
}
