package policy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"go.yaml.in/yaml/v3"

	"github.com/pgslots/pgslots/pgslots"
)

const sampleInterval = 100 * time.Millisecond

// concurrency counts a role's samples by the number of transactions that it had open.
type concurrency map[int]int

func (c concurrency) samples() (total int) {
	for _, samples := range c {
		total += samples
	}
	return total
}

func (c concurrency) percentile(percent int) (open int) {
	left := (c.samples()*percent + 99) / 100
	for _, open = range slices.Sorted(maps.Keys(c)) {
		if left -= c[open]; left <= 0 {
			break
		}
	}
	return open
}

// Advise watches the database, which need not have pgslots, for that long or until the context ends. It then writes a
// policy that observes each role at its 95th percentile.
func Advise(ctx context.Context, conn *pgx.Conn, length time.Duration, w io.Writer) error {
	var seesAll bool
	if err := conn.QueryRow(ctx, "SELECT pg_has_role('pg_read_all_stats', 'USAGE')").Scan(&seesAll); err != nil {
		return err
	}
	if !seesAll {
		return errors.New("this role cannot see others' transactions; GRANT pg_read_all_stats to it, or connect as a superuser")
	}
	status, err := pgslots.ReadStatus(ctx, conn)
	if err != nil && !errors.Is(err, pgslots.ErrNotInstalled) {
		return err
	}

	roles, samples, started := map[string]concurrency{}, 0, time.Now()
	ticker := time.NewTicker(sampleInterval)
	defer ticker.Stop()
	for ; samples == 0 || ctx.Err() == nil && time.Since(started) < length; samples++ {
		var open map[string]int
		if err := conn.QueryRow(context.WithoutCancel(ctx), `SELECT json_object_agg(usename, count) FROM (
			SELECT usename, count(*) FROM pg_catalog.pg_stat_activity
			WHERE datname = current_database() AND backend_type = 'client backend' AND xact_start IS NOT NULL
			  AND pid <> pg_backend_pid() AND usename IS NOT NULL GROUP BY 1) open`).Scan(&open); err != nil {
			return err
		}
		for role, transactions := range open {
			if roles[role] == nil {
				roles[role] = concurrency{}
			}
			roles[role][transactions]++
		}
		<-ticker.C
	}
	length = time.Since(started)

	var ofGroups map[string]string
	if len(status.Queues) > 0 {
		if err := conn.QueryRow(context.WithoutCancel(ctx), `SELECT json_object_agg(rolname, pgslots._queue_name(queue_id))
			FROM pg_catalog.pg_roles, pgslots._group_queue(oid) queue_id WHERE queue_id IS NOT NULL`).Scan(&ofGroups); err != nil {
			return err
		}
	}
	return write(w, advice(roles, samples, length, status.Queues, ofGroups))
}

// advice must not lift a limit that is in force. ofGroups has the queue that a role gets from a group.
func advice(roles map[string]concurrency, samples int, length time.Duration, queues []pgslots.Queue, ofGroups map[string]string) *yaml.Node {
	bound, taken := map[string]string{}, map[string]bool{}
	for _, q := range queues {
		taken[q.Name] = true
		for _, role := range q.Roles {
			bound[role] = q.Name
		}
	}
	all := mapping()
	for _, role := range slices.Sorted(maps.Keys(roles)) {
		seen, node, remark := roles[role], mapping(), ""
		switch {
		case bound[role] != "":
			add(node, "queue", quoted(bound[role]))
		case ofGroups[role] != "":
			remark = fmt.Sprintf("; it uses queue %q through a group", ofGroups[role])
		case taken[role]:
			remark = "; a queue that it does not use has its name"
		default:
			add(node, "active_limit", plain(strconv.Itoa(seen.percentile(95))))
			add(node, "observe", plain("true"))
		}
		add(all, role, node)
		all.Content[len(all.Content)-2].HeadComment = fmt.Sprintf("median %d, p95 %d, peak %d; at work in %d of %d samples%s",
			seen.percentile(50), seen.percentile(95), seen.percentile(100), seen.samples(), samples, remark)
	}
	root := mapping()
	add(root, "roles", all)
	root.HeadComment = fmt.Sprintf("Each role's open transactions over %v, in the samples where it had any.\n"+
		"With observe: true nobody waits, and \"pgslots status\" shows how many would.", length.Round(sampleInterval))
	if len(roles) == 0 {
		root.HeadComment = fmt.Sprintf("No transaction was seen in %v. Watch for longer, or at a busier time.", length.Round(sampleInterval))
	}
	return root
}
