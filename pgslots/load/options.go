package load

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/budget"
)

const leastBytes = 4096

const defaultMaxStall = 5 * time.Minute

// Options tune a load. The zero value works.
type Options struct {
	// Lanes is the most connections that a pool gives to the load, up to 64. Zero means 4. The load never waits for
	// more than one, and opens no more than its widest level can use.
	Lanes int
	// Queue, Key, Timeout and OnWait are those of pgslots.Options. Timeout bounds the waits for the Budget, a connection and
	// the first slot together. Wait.Queue is always Queue: a load does not ask which one the database chose.
	Queue   string
	Key     string
	Timeout time.Duration
	OnWait  func(context.Context, pgslots.Wait)
	// LockTimeout bounds a lane's wait for a table lock. DDL that waits for one lane can block another, a deadlock that
	// PostgreSQL cannot see. Zero means 5 seconds; a shorter lock_timeout of the session's is kept. It also bounds a wait
	// for the Budget that the caller's own transaction or stream may be holding up.
	LockTimeout time.Duration
	// Setup, if set, runs in the transaction of every lane before any query, on several lanes at once. It is the place for
	// SET LOCAL and set_config, as row-level security needs them. What it sets lasts until that transaction ends.
	Setup func(context.Context, *pgx.Conn) error

	// MaxBytes is what Stream may hold at once, at least 4 KiB. Zero means 64 MiB, or less under a Budget: half of what is
	// free there, and more for as long as a large root needs it. All and Graph ignore it.
	MaxBytes int64
	// MaxTotalBytes ends All or Graph with ErrTooLarge when their rows come to more, counted as Stream counts them. The
	// queries must then be able to stand as subqueries. Zero leaves the bound to Budget, if there is one. Stream ignores it.
	MaxTotalBytes int64
	// Budget, if set, is where a load reserves its MaxBytes or MaxTotalBytes, before it takes a slot or a connection and
	// until it ends. Without MaxTotalBytes, All and Graph reserve bytes as their rows arrive. If too few are free they give
	// back all that they hold, wait for more, and start again.
	Budget *budget.Budget
	// MaxStall ends a Stream on a pool, and frees its snapshot and slots, when the consumer takes longer than this over
	// one root. Zero means 5 minutes, and pgslots.Unlimited sets no bound.
	MaxStall time.Duration

	// MaxEntities ends a Graph load that reaches more. Zero means 1,000,000.
	MaxEntities int
}

func (o Options) withDefaults() (Options, error) {
	defaultBytes := int64(64 << 20)
	if o.Budget != nil {
		defaultBytes = min(defaultBytes, o.Budget.Stats().Capacity)
	}
	o.Lanes, o.LockTimeout = cmp.Or(o.Lanes, 4), cmp.Or(o.LockTimeout, 5*time.Second)
	o.MaxBytes, o.MaxEntities = cmp.Or(o.MaxBytes, defaultBytes), cmp.Or(o.MaxEntities, 1_000_000)
	switch {
	case o.Lanes < 1 || o.Lanes > 64:
		return o, fmt.Errorf("%w: Lanes must be 1 to 64, not %d", pgslots.ErrInvalid, o.Lanes)
	case o.MaxBytes < leastBytes:
		return o, fmt.Errorf("%w: MaxBytes must be at least 4096, not %d", pgslots.ErrInvalid, o.MaxBytes)
	case o.LockTimeout < time.Millisecond || o.LockTimeout.Milliseconds() > math.MaxInt32:
		return o, fmt.Errorf("%w: LockTimeout must be 1 ms to 24 days, not %v", pgslots.ErrInvalid, o.LockTimeout)
	case o.Timeout < 0 || o.MaxStall < pgslots.Unlimited || o.MaxEntities < 0 || o.MaxTotalBytes < 0:
		return o, fmt.Errorf("%w: Timeout, MaxStall, MaxTotalBytes and MaxEntities must not be negative", pgslots.ErrInvalid)
	}
	return o, nil
}

// await runs a wait that comes before the slot's, and leaves in Timeout what remains of it.
func (o *Options) await(ctx context.Context, what string, wait func(context.Context) error) error {
	if o.Timeout == 0 {
		return wait(ctx)
	}
	started := time.Now()
	bounded, cancel := context.WithTimeout(ctx, o.Timeout)
	defer cancel()
	err := wait(bounded)
	o.Timeout = max(o.Timeout-time.Since(started), time.Millisecond)
	if err == nil || bounded.Err() == nil || ctx.Err() != nil {
		return err
	}
	err = fmt.Errorf("%w: the load's Timeout ran out in the wait for %s (%w)", pgslots.ErrTimeout, what,
		&pgslots.Refusal{Cause: pgslots.CauseTimeout, Queue: o.Queue, Key: o.Key})
	if o.OnWait != nil {
		o.OnWait(ctx, pgslots.Wait{Queue: o.Queue, Key: o.Key, Weight: 1, Duration: time.Since(started), Outcome: pgslots.OutcomeTimeout, Err: err})
	}
	return err
}

func (o *Options) reserve(ctx context.Context, bytes int64) (permit *budget.Permit, err error) {
	err = o.await(ctx, "its Budget", func(ctx context.Context) (err error) {
		permit, err = o.Budget.Reserve(ctx, bytes)
		return err
	})
	return permit, err
}

var (
	// ErrSeveralRows means that a to-one relation found more than one row for a key.
	ErrSeveralRows = errors.New("several rows for one key")
	// ErrStrayRow means that a relation's query returned a row whose key was not among those passed to it.
	ErrStrayRow = errors.New("a row's key is not one that was asked for")
	// ErrTooLarge means that one root with its descendants does not fit MaxBytes, or that a load outgrew MaxTotalBytes,
	// its Budget or MaxEntities.
	ErrTooLarge = errors.New("too large")
	// ErrTableChanged means that a table which the load read was truncated, rewritten or replaced after the snapshot was
	// taken, so that rows may be missing. Run the load again, in a new transaction.
	ErrTableChanged = errors.New("load: a table changed under the snapshot")
	// ErrStalled means that a Stream's consumer took longer than MaxStall.
	ErrStalled = errors.New("load: the consumer stalled")
)

// RootPath is the Path of a plan's root query.
const RootPath = "$root"

// Error is the failure of one query of a load.
type Error struct {
	// Path is RootPath, or the names of the relations that lead to the query, such as "subtasks.assignee".
	Path string
	Err  error
}

func (e *Error) Error() string { return "load " + e.Path + ": " + e.Err.Error() }

func (e *Error) Unwrap() error { return e.Err }
