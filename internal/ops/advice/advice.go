package advice

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"
	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/ops/policy"
	"github.com/pgslots/pgslots/pgslots"
)

const shapesShown = 5

// file is a policy that is being written. It is text, since most of it is comments.
type file struct {
	*watch
	text strings.Builder
	// connections is how many the proxy lets the server have.
	connections int
	queues      []pgslots.Queue
	// ofGroups has the queue that a role gets from a group.
	ofGroups map[string]string
	limited  []string
}

// Advise watches the database for that long, or until the context ends, and gives a policy file for it.
func Advise(ctx context.Context, conn *pgx.Conn, length time.Duration) (string, error) {
	f := new(file)
	var seesAll bool
	if err := conn.QueryRow(ctx, "SELECT pg_has_role('pg_read_all_stats', 'USAGE'), ("+admit.ProxyShareExpr+")::integer").Scan(&seesAll, &f.connections); err != nil {
		return "", err
	}
	if !seesAll {
		return "", errors.New("this role cannot see others' transactions; GRANT pg_read_all_stats to it, or connect as a superuser")
	}
	status, err := pgslots.ReadStatus(ctx, conn)
	if f.queues = status.Queues; len(f.queues) > 0 {
		err = conn.QueryRow(ctx, `SELECT json_object_agg(rolname, pgslots._queue_name(queue_id))
			FROM pg_catalog.pg_roles, pgslots._group_queue(oid) queue_id WHERE queue_id IS NOT NULL`).Scan(&f.ofGroups)
	}
	if err != nil && !errors.Is(err, pgslots.ErrNotInstalled) {
		return "", err
	}
	if f.watch, err = observe(ctx, conn, length); err != nil {
		return "", err
	}
	maps.DeleteFunc(f.roles, func(_ string, r *role) bool { return r.peak == 0 && r.quick == 0 && len(r.slowShapes()) == 0 })

	f.line(0, "# From %s in %s. Run it with \"pgslots serve\", and point the application at the proxy.",
		english.Plural(len(f.probes), "sample", ""), display.Milliseconds(f.length.Milliseconds()))
	if len(f.roles) == 0 {
		f.line(0, "# No transaction was seen. Watch for longer, or at a busier time.")
	}
	f.line(0, "roles:")
	for _, name := range slices.Sorted(maps.Keys(f.roles)) {
		f.role(name, f.roles[name])
	}
	if len(f.queues) > 0 {
		var inForce strings.Builder
		if err := policy.ExportQueues(context.WithoutCancel(ctx), conn, &inForce, f.limited); err != nil {
			return "", err
		}
		_, rest, _ := strings.Cut(inForce.String(), "\n")
		f.line(1, "# What is in force already.")
		f.text.WriteString(strings.Replace(rest, "\ndestinations: {}\n", "\n", 1))
	}
	f.serve()
	return f.text.String(), nil
}

// line keeps users' text on its line.
func (f *file) line(depth int, format string, args ...any) {
	f.text.WriteString(strings.Repeat("  ", depth) + display.Text(fmt.Sprintf(format, args...)) + "\n")
}

var plainName = regexp.MustCompile(`^[a-z_][a-z0-9_]*$`)

func quoted(name string) string {
	if plainName.MatchString(name) && !slices.Contains([]string{"null", "true", "false"}, name) {
		return name
	}
	return strconv.Quote(name)
}

// role must not lift a limit that is in force.
func (f *file) role(name string, r *role) {
	bound := slices.IndexFunc(f.queues, func(q pgslots.Queue) bool { return slices.Contains(q.Roles, name) })
	// A queue of its own that is only observed comes from earlier advice, which new advice may replace.
	isTrial := bound >= 0 && f.queues[bound].Observe && f.queues[bound].OwnRole == name && f.queues[bound].Name == name && f.queues[bound].Parent == ""
	switch slow := r.slowShapes(); {
	case bound >= 0 && !isTrial:
		f.line(1, "# %s has queue %q already, which stays as it is.", quoted(name), f.queues[bound].Name)
	case bound < 0 && f.ofGroups[name] != "":
		f.line(1, "# %s uses queue %q through a group.", quoted(name), f.ofGroups[name])
	case bound < 0 && slices.ContainsFunc(f.queues, func(q pgslots.Queue) bool { return q.Name == name }):
		f.line(1, "# %s is left out, since a queue that it does not use has its name.", quoted(name))
	case len(slow) == 0:
		f.line(1, "# %s needs no limit: none of its statements was slow.", quoted(name))
	default:
		f.limited = append(f.limited, name)
		f.line(1, "%s:", quoted(name))
		f.sorting(r, slow)
		f.bounds(r)
		if setting := r.keySetting(); setting != "" {
			f.line(2, "# %s had %d values. If those are tenants or users, uncomment the next line, and they share the slots fairly.", setting, len(r.keys[setting]))
			f.line(2, "# key_from: %s", setting)
		}
		f.line(2, "# Nobody waits yet, and \"pgslots status\" shows who would. To enforce the limit, delete the next line.")
		f.line(2, "observe: true")
	}
}

func (f *file) sorting(r *role, slow []*shape) {
	if r.quick > 0 {
		f.line(2, "# It has quick statements, which must not wait, and these slow ones:")
	} else {
		f.line(2, "# All of its statements were slow, so every transaction takes a slot:")
	}
	for _, s := range slow[:min(len(slow), shapesShown)] {
		f.line(2, "#   %d of about %s: %s", s.slow, display.Milliseconds(s.took.Milliseconds()/int64(s.slow)), display.Excerpt(s.outline, 100))
	}
	if more := len(slow) - shapesShown; more > 0 {
		f.line(2, "#   and %s", english.Plural(more, "more shape", ""))
	}
	if r.quick > 0 {
		f.line(2, "slower_than: %s", slowerThan(slow[0]))
	}
}

func (f *file) bounds(r *role) {
	limit, shortest := f.limit(r), 1
	if c, crowded := f.typicalCrowd(r); crowded {
		f.line(2, "# It had %d transactions at once, and the server ran at %.0f%% of its speed. At full speed, %.1f would get as much done.",
			c.open, 100*c.speed, c.worth())
		f.line(2, "# A little less than that leaves room for quick statements.")
	} else {
		f.line(2, "# It had at most %s at once, and did not crowd the processors. This leaves it room to grow.", english.Plural(r.peak, "transaction", ""))
		shortest = max(limit-f.floor(r), 1) // A governor's lowering then refuses nobody.
	}
	f.line(2, "active_limit: %d", limit)

	pool := min(r.connections, f.connections)
	if f.line(2, "# It had %s, and the server has room for %d.", english.Plural(r.connections, "connection", ""), f.connections); pool/2 > limit {
		f.line(2, "# With this many waiting, half of them are still free. Those who find the line full get the error 55Q02.")
	} else {
		f.line(2, "# Its slots alone can take half of those, so the line is short. Those who find it full get the error 55Q02.")
	}
	f.line(2, "max_waiting: %d", max(pool/2-limit, shortest))
}

// floor leaves a role that has crowded nobody what it has used.
func (f *file) floor(r *role) int {
	if _, crowded := f.typicalCrowd(r); crowded {
		return 1
	}
	return min(max(r.peak, 1), f.limit(r))
}

func (f *file) serve() {
	f.line(0, "serve:")
	f.line(1, "# The application connects here, and logs in as it does today.")
	f.line(1, "proxy: {listen: 127.0.0.1:6433}")
	f.line(1, "# The page, the metrics and /readyz.")
	f.line(1, "monitor: {listen: 127.0.0.1:9774}")
	f.line(1, "# Cancels a schema change that waits for its lock, once others have stood behind it for this long.")
	f.line(1, "guard: {after: 1s}")
	governed := slices.DeleteFunc(slices.Clone(f.queues), func(q pgslots.Queue) bool { return q.GovernorPID == 0 || slices.Contains(f.limited, q.Name) })
	if len(f.limited)+len(governed) == 0 {
		return
	}
	calm, goal := f.goal()
	f.line(1, "# SELECT 1 takes %s when nothing is in its way. While it takes longer than this goal, a governor lowers the limit.", calm.Round(10*time.Microsecond))
	f.line(1, "# Without the floor it may also leave the last slot empty for most of the time, which suits a backfill.")
	f.line(1, "govern:")
	for _, name := range f.limited {
		f.line(2, "%s: {latency: %s, floor: %d}", quoted(name), goal, f.floor(f.roles[name]))
	}
	for _, q := range governed {
		f.line(2, "%s: {latency: %s, floor: %d} # It has a governor, whose own goals are not in the database.", quoted(q.Name), goal, min(q.ActiveLimit, 1))
	}
}
