package pgslots

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/pgcall"
)

// Querier is a pgx pool, connection or transaction. A change made through a transaction takes effect at its commit.
type Querier interface {
	Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error)
}

// Unlimited is the limit that sets no bound. As a queue's number of waiters, it leaves the bound that all queues share.
const Unlimited = -1

// Settings are a queue's settings. A nil field leaves that setting as it is; a new queue needs ActiveLimit.
//
//	pgslots.Settings{ActiveLimit: new(4), QueueTimeout: new(5 * time.Minute)}
type Settings struct {
	// ActiveLimit is the weight that may be held at once, up to 10,000. Zero holds everyone back.
	ActiveLimit *int
	// QueueTimeout ends a wait with ErrTimeout. Zero waits for ever.
	QueueTimeout *time.Duration
	// MaxWaiting is how many may wait before newcomers get ErrQueueFull. Queues with none share half of max_connections.
	MaxWaiting *int
	// IdleTimeout ends the session of a holder that stays idle in its transaction. Zero never does.
	IdleTimeout *time.Duration
	// Observe lets everyone through, and shows in the status who would have waited.
	Observe *bool
	// KeyFrom names the setting whose values share the queue fairly, such as "app.tenant". Empty is none.
	KeyFrom *string
	// KeyLimit is the most weight that one key holds, and KeyMaxWaiting the most waiters that it has. Without KeyFrom,
	// either makes the queue read Options.Key.
	KeyLimit, KeyMaxWaiting *int
	// SlowerThan makes only the statements that are expected to run for longer take a slot, behind the proxy. Zero is none.
	SlowerThan *time.Duration
	// ServerWide makes the limit count the holders of the queues of this name in all databases. It costs a read of the lock table for
	// each admission, and does not go with keys, a parent or Observe.
	ServerWide *bool
	// Parent is a queue in which each admission takes its weight too. Empty is none.
	Parent *string
}

// SetRoleLimit gives a role a queue named after it, or changes that queue. The name is exact and unquoted.
func SetRoleLimit(ctx context.Context, db Querier, role string, settings Settings) error {
	return configure(ctx, db, "set_role_limit", role, settings)
}

// CreateQueue creates a queue for roles to be bound to, or to be granted.
func CreateQueue(ctx context.Context, db Querier, queue string, settings Settings) error {
	return configure(ctx, db, "create_queue", queue, settings)
}

// AlterQueue changes a queue, also for those already waiting.
func AlterQueue(ctx context.Context, db Querier, queue string, settings Settings) error {
	return configure(ctx, db, "alter_queue", queue, settings)
}

// DropQueue removes a queue and lets its waiters through.
func DropQueue(ctx context.Context, db Querier, queue string) error {
	return call(ctx, db, "SELECT pgslots.drop_queue($1)", queue)
}

// PauseQueue admits nobody until ResumeQueue, whatever the settings are or become. Holders carry on. Newcomers wait,
// or with reject get ErrQueueFull at once.
func PauseQueue(ctx context.Context, db Querier, queue string, reject bool) error {
	return call(ctx, db, "SELECT pgslots.pause_queue($1, $2)", queue, reject)
}

// ResumeQueue ends a pause, if there is one.
func ResumeQueue(ctx context.Context, db Querier, queue string) error {
	return call(ctx, db, "SELECT pgslots.resume_queue($1)", queue)
}

// BindRole makes a queue the one that a role and its members use when they name none.
func BindRole(ctx context.Context, db Querier, queue, role string) error {
	return call(ctx, db, "SELECT pgslots.bind_role($1, $2)", queue, role)
}

// UnbindRole takes a role off its queue, if it has one. The queue stays.
func UnbindRole(ctx context.Context, db Querier, role string) error {
	return call(ctx, db, "SELECT pgslots.unbind_role($1)", role)
}

// BindRoleWhen is BindRole for the calls in which a setting matches a pattern, where * is any text. It comes before the role's
// plain binding.
func BindRoleWhen(ctx context.Context, db Querier, queue, role, setting, pattern string) error {
	return call(ctx, db, "SELECT pgslots.bind_role_when($1, $2, $3, $4)", queue, role, setting, pattern)
}

// UnbindRoleWhen undoes BindRoleWhen.
func UnbindRoleWhen(ctx context.Context, db Querier, role, setting, pattern string) error {
	return call(ctx, db, "SELECT pgslots.unbind_role_when($1, $2, $3)", role, setting, pattern)
}

// GrantQueue lets a role and its members name a queue. The role "public" is everyone.
func GrantQueue(ctx context.Context, db Querier, queue, role string) error {
	return call(ctx, db, "SELECT pgslots.grant_queue($1, $2)", queue, role)
}

// RevokeQueue undoes GrantQueue.
func RevokeQueue(ctx context.Context, db Querier, queue, role string) error {
	return call(ctx, db, "SELECT pgslots.revoke_queue($1, $2)", queue, role)
}

// SetEnabled turns all queuing in the database off or on. The limits are kept.
func SetEnabled(ctx context.Context, db Querier, enabled bool) error {
	return call(ctx, db, "SELECT pgslots.set_enabled($1)", enabled)
}

// configure calls configure_queue only if it must, since a role may have been granted the other function alone.
func configure(ctx context.Context, db Querier, function, name string, s Settings) error {
	expression := "pgslots." + function + "($1, $2, $3, $4, $5, $6)"
	args := []any{name, s.ActiveLimit, pgcall.Interval(s.QueueTimeout), s.MaxWaiting, pgcall.Interval(s.IdleTimeout), s.Observe}
	if s.KeyFrom == nil && s.KeyLimit == nil && s.KeyMaxWaiting == nil && s.Parent == nil && s.SlowerThan == nil && s.ServerWide == nil {
		return call(ctx, db, "SELECT "+expression, args...)
	}
	return call(ctx, db, "SELECT pgslots.configure_queue("+expression+`, pg_catalog.jsonb_strip_nulls(pg_catalog.jsonb_build_object(
		'key_from', $7::text, 'key_limit', $8::integer, 'key_max_waiting', $9::integer, 'parent', $10::text, 'slower_than', $11::text,
		'server_wide', $12::boolean)))`,
		append(args, s.KeyFrom, s.KeyLimit, s.KeyMaxWaiting, s.Parent, pgcall.Interval(s.SlowerThan), s.ServerWide)...)
}

func call(ctx context.Context, db Querier, sql string, args ...any) error {
	_, err := collect(ctx, db, pgx.RowTo[[]byte], sql, args...)
	return err
}

func collect[T any](ctx context.Context, db Querier, scan pgx.RowToFunc[T], sql string, args ...any) ([]T, error) {
	values, err := pgcall.Collect(ctx, db, scan, sql, args...)
	return values, classifyOwn(err)
}
