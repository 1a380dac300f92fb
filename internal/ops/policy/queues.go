package policy

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/pgcall"
	"github.com/pgslots/pgslots/pgslots"
)

const none = "none"

// QueueSetting is a setting of a queue: a key of the file, and a flag.
type QueueSetting struct {
	field
	// Usage is the flag's.
	Usage string
	of    func(pgslots.Queue) value
	// optional settings are made with configure_queue. An export leaves them out while they have their default.
	optional bool
}

// QueueSettings are all of them.
var QueueSettings = []QueueSetting{
	{field{"active_limit", count, ""}, "the `number` of slots; none lifts the limit",
		func(q pgslots.Queue) value { return countValue(q.ActiveLimit) }, false},
	{field{"queue_timeout", timeout, none}, "end a wait after this `duration`, such as 30s or 5min; none waits for ever",
		func(q pgslots.Queue) value { return timeoutValue(q.QueueTimeout) }, false},
	{field{"max_waiting", count, none}, "refuse newcomers once this `number` wait; none shares half of max_connections",
		func(q pgslots.Queue) value { return countValue(q.MaxWaiting) }, false},
	{field{"idle_timeout", timeout, none}, "disconnect a holder idle in its transaction for this `duration`; none never does",
		func(q pgslots.Queue) value { return timeoutValue(q.IdleTimeout) }, false},
	{field{"observe", boolean, "false"}, "let everyone through, and show who would have waited; --observe=false enforces the limit",
		func(q pgslots.Queue) value { return value{text: strconv.FormatBool(q.Observe)} }, false},
	{field{"key_from", setting, none}, "let the values of this `setting`, such as app.tenant, share the slots fairly; none is first come, first served",
		func(q pgslots.Queue) value { return nameValue(q.KeyFrom) }, true},
	{field{"key_limit", count, none}, "let one key hold at most this `number` of slots; none sets no limit",
		func(q pgslots.Queue) value { return countValue(q.KeyLimit) }, true},
	{field{"key_max_waiting", count, none}, "refuse a key's newcomers once this `number` of them wait; none sets no bound",
		func(q pgslots.Queue) value { return countValue(q.KeyMaxWaiting) }, true},
	{field{"slower_than", timeout, none}, "behind the proxy, let only statements that run longer than this `duration` wait; none limits every transaction",
		func(q pgslots.Queue) value { return timeoutValue(q.SlowerThan) }, true},
	{field{"server_wide", boolean, "false"}, "count the holders of the queues of this name in all databases; each admission then reads the lock table",
		func(q pgslots.Queue) value { return value{text: strconv.FormatBool(q.ServerWide)} }, true},
	{parent, "also take each slot in this `queue`, whose limit is a total for its children; none leaves it",
		func(q pgslots.Queue) value { return nameValue(q.Parent) }, true},
}

// A queue with one of the keyBounds reads impliedKeyFrom unless it is told otherwise, and shows that.
const impliedKeyFrom = "pgslots.key"

var keyBounds = []string{"key_limit", "key_max_waiting"}

var parent = field{"parent", name, none}

var queueFields = func() (fields []field) {
	for _, s := range QueueSettings {
		fields = append(fields, s.field)
	}
	return fields
}()

func (f field) isOptional() bool {
	return slices.ContainsFunc(QueueSettings, func(s QueueSetting) bool { return s.optional && s.field == f })
}

// Flag is the name of the setting's flag.
func (s QueueSetting) Flag() string { return strings.ReplaceAll(s.key, "_", "-") }

// IsSwitch says that the flag takes no value.
func (s QueueSetting) IsSwitch() bool { return s.kind == boolean }

// InUse lists the queue's optional settings that differ from their default, such as "key limit 2".
func InUse(q pgslots.Queue) (settings []string) {
	for _, s := range QueueSettings {
		if v := s.of(q); s.optional && v.text != s.byDefault {
			settings = append(settings, strings.ReplaceAll(s.key, "_", " ")+" "+v.text)
		}
	}
	return settings
}

// Change is a call of one of the SQL functions that take a name and then settings.
type Change struct {
	arguments []string
	args      []string
	optional  map[string]*string
}

// NewChange starts a change of the role, queue or destination of that name.
func NewChange(name string) *Change {
	return &Change{arguments: []string{"$1"}, args: []string{name}, optional: map[string]*string{}}
}

// Set reads a value as it was typed. An error calls it what.
func (c *Change) Set(ctx context.Context, conn *pgx.Conn, s QueueSetting, what, text string) error {
	v, err := s.read(ctx, conn, what, text)
	if err == nil {
		c.set(s.field, v)
	}
	return err
}

func (c *Change) set(f field, v value) {
	switch text := cmp.Or(v.sql, v.text); {
	case !f.isOptional():
		c.args = append(c.args, text)
		c.arguments = append(c.arguments, fmt.Sprintf("%s => $%d", f.key, len(c.args)))
	case v.text == none:
		c.optional[f.key] = nil
	default:
		c.optional[f.key] = &text
	}
}

// IsEmpty says that nothing is set.
func (c *Change) IsEmpty() bool { return len(c.args) == 1 && len(c.optional) == 0 }

// statement calls configure_queue only if it must, since a role may have been granted the other function alone.
func (c *Change) statement(function string) (sql string, args []string) {
	call := "pgslots." + function + "(" + strings.Join(c.arguments, ", ") + ")"
	if len(c.optional) == 0 {
		return "SELECT " + call, c.args
	}
	settings, _ := json.Marshal(c.optional) // Text always can be.
	return fmt.Sprintf("SELECT pgslots.configure_queue(%s, $%d)", call, len(c.args)+1), append(c.args, string(settings))
}

// Make calls the function, such as create_queue.
func (c *Change) Make(ctx context.Context, conn *pgx.Conn, function string) error {
	sql, args := c.statement(function)
	return pgcall.Errors{"3F000": pgslots.ErrNotInstalled, "42883": pgslots.ErrNotInstalled}.Classify(execute(ctx, conn, sql, args))
}

// Condition says when a binding applies.
type Condition struct{ Setting, Pattern string }

// ParseCondition reads SETTING=PATTERN.
func ParseCondition(text string) (Condition, error) {
	setting, pattern, _ := strings.Cut(text, "=")
	c := Condition{strings.ToLower(strings.TrimSpace(setting)), strings.TrimSpace(pattern)}
	if c.Setting == "" || c.Pattern == "" {
		return c, fmt.Errorf("a condition is SETTING=PATTERN, such as application_name=worker*, and %.100q is not", text)
	}
	return c, nil
}

func (c Condition) String() string { return c.Setting + "=" + c.Pattern }

func compareConditions(a, b Condition) int { return cmp.Compare(a.String(), b.String()) }
