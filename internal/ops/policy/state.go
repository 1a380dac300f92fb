package policy

import (
	"context"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/batch"
)

// state is what a database has. Its queues include the roles' own, and its roles are all of the server's.
type state struct {
	Policy
	database string
	// ownQueues has the name of a role's own queue. It is the role's name, unless a rename has found that taken.
	ownQueues map[string]string
	// strangers are the roles that may not connect to the database.
	strangers map[string]bool
}

// readQueues leaves out the destinations.
func readQueues(ctx context.Context, conn *pgx.Conn) (*state, error) {
	status, err := pgslots.ReadStatus(ctx, conn)
	if err != nil {
		return nil, err
	}
	s := &state{ownQueues: map[string]string{}, strangers: map[string]bool{}}
	if err := conn.QueryRow(ctx, "SELECT current_database()").Scan(&s.database); err != nil {
		return nil, err
	}
	if err := s.readRoles(ctx, conn); err != nil {
		return nil, err
	}
	roles := byName(s.roles)
	for _, q := range status.Queues {
		queue := newItem(q.Name, 0)
		for _, setting := range QueueSettings {
			queue.values[setting.key] = setting.of(q)
		}
		for _, role := range q.GrantedTo {
			queue.grantedTo = append(queue.grantedTo, value{text: role})
		}
		for _, role := range q.Roles {
			if roles[role] != nil {
				roles[role].queue = value{text: q.Name}
			}
		}
		if q.OwnRole != "" {
			s.ownQueues[q.OwnRole] = q.Name
		}
		s.queues = append(s.queues, queue)
	}

	for _, b := range status.Bindings {
		if roles[b.Role] != nil && b.Setting != "" {
			roles[b.Role].when[Condition{b.Setting, b.Pattern}] = value{text: b.Queue}
		}
	}
	return s, nil
}

func readState(ctx context.Context, conn *pgx.Conn) (*state, error) {
	s, err := readQueues(ctx, conn)
	if err != nil {
		return nil, err
	}
	destinations, err := batch.Destinations(ctx, conn)
	for _, d := range destinations {
		s.destinations = append(s.destinations, withValues(d.Name, destinationFields, countValue(d.MaxCount), sizeValue(d.MaxBytes),
			durationValue(d.MaxAge), countValue(d.UrgentPriority), countValue(d.MaxAttempts), countValue(d.MaxBacklog), durationValue(d.RetryDelay),
			durationValue(d.RetryFor), value{text: strconv.FormatBool(d.Ordered)}, countValue(d.MaxInFlight), rateValue(d.Rate), durationValue(d.DedupWindow)))
	}
	return s, err
}

func withValues(name string, fields []field, values ...value) *item {
	it := newItem(name, 0)
	for i, f := range fields {
		it.values[f.key] = values[i]
	}
	return it
}

func (s *state) readRoles(ctx context.Context, conn *pgx.Conn) error {
	rows, _ := conn.Query(ctx, `
		SELECT r.rolname, r.rolconnlimit, NOT coalesce(has_database_privilege(r.oid, d.oid, 'CONNECT'), false), r.rolconfig, here.setconfig
		FROM pg_catalog.pg_roles r
		JOIN pg_catalog.pg_database d ON d.datname = current_database()
		LEFT JOIN pg_catalog.pg_db_role_setting here ON here.setrole = r.oid AND here.setdatabase = d.oid
		ORDER BY r.rolname`)
	var err error
	s.roles, err = pgx.CollectRows(rows, func(row pgx.CollectableRow) (*item, error) {
		var name string
		var connections int
		var stranger bool
		var everywhere, here []string
		err := row.Scan(&name, &connections, &stranger, &everywhere, &here)
		role := withValues(name, []field{connectionLimit}, countValue(connections))
		for i, assignment := range append(everywhere, here...) {
			setting, text, _ := strings.Cut(assignment, "=")
			role.settings[strings.ToLower(setting)] = value{text: text, inDatabase: i >= len(everywhere), storedAs: setting}
		}
		s.strangers[name] = stranger
		return role, err
	})
	return err
}
