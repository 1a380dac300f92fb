package admit

import (
	"context"
	"encoding/json"
	"math"
	"time"

	"github.com/pgslots/pgslots/internal/sqltext"
)

// Bounds are a queue's rules for its waiters.
type Bounds struct {
	// Queue and Key are those of the session that asked.
	Queue         string  `json:"queue"`
	Key           string  `json:"key"`
	TimeoutMs     float64 `json:"timeout_ms"`
	MaxWaiting    int     `json:"max_waiting"`
	KeyMaxWaiting int     `json:"key_max_waiting"`
}

// NoBounds lets any number wait for ever.
var NoBounds = Bounds{MaxWaiting: math.MaxInt, KeyMaxWaiting: math.MaxInt}

// Any reports whether a waiter can be refused.
func (b Bounds) Any() bool {
	return b.TimeoutMs > 0 || min(b.MaxWaiting, b.KeyMaxWaiting) < math.MaxInt
}

// Timeout is zero for none.
func (b Bounds) Timeout() time.Duration {
	return time.Duration(min(b.TimeoutMs, math.MaxInt32)) * time.Millisecond
}

// ReadBounds asks for those of a queue, or of the role's own. A database that is yet to be upgraded tells none.
func ReadBounds(ctx context.Context, ask Asker, queue string) (Bounds, error) {
	bounds := NoBounds
	// By prepare_wait() the proxy knows this for part of the asking, and takes no slot for it.
	tells, err := ask(ctx, nil, "(pgslots.prepare_wait() AND pg_catalog.to_regproc('pgslots.slot_bounds') IS NOT NULL)::text")
	if tells != "true" || err != nil {
		return bounds, err
	}
	answer, err := ask(ctx, nil, "pgslots.slot_bounds("+sqltext.Literal(queue)+")::text")
	if err == nil {
		err = json.Unmarshal([]byte(answer), &bounds)
	}
	return bounds, err
}
