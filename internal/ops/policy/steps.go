package policy

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
)

// step is one statement, and the lines of the difference that it makes.
type step struct {
	changes []string
	line    int
	sql     string
	args    []string
	// setting is the name of the role's setting that it makes, if any.
	setting string
	// lines are those of its keys, which the server's errors name.
	lines map[string]int
}

// planner works out the steps from what the database has to what the file asks for.
type planner struct {
	conn  *pgx.Conn
	units units
	prune bool
	have  *state
	// roles and queues are the database's.
	roles, queues map[string]*item
	// kept are the queues that the file defines.
	kept  map[string]bool
	steps []step
}

func (p *planner) add(line int, change, sql string, args ...string) {
	p.steps = append(p.steps, step{changes: []string{change}, line: line, sql: sql, args: args})
}

// plan puts connection limits first, so that a queue does not warn of waiters that they bound.
func (p *planner) plan(ctx context.Context, want *Policy) error {
	for _, role := range want.roles {
		if err := p.role(ctx, role); err != nil {
			return err
		}
	}
	for _, queue := range want.queues {
		function := "alter_queue"
		if p.queues[queue.name] == nil {
			function = "create_queue"
		}
		if err := p.queue(ctx, function, queue, p.queues[queue.name]); err != nil {
			return err
		}
	}
	for _, role := range want.roles {
		if err := p.ownQueue(ctx, role); err != nil {
			return err
		}
	}
	if err := p.bindings(want); err != nil {
		return err
	}
	existing := byName(p.have.destinations)
	for _, d := range want.destinations {
		if err := p.configure(ctx, "destination", "batch_set_destination", destinationFields, d, existing[d.name]); err != nil {
			return err
		}
	}
	if p.prune {
		p.dropTheRest(want)
	}
	return nil
}

func (p *planner) role(ctx context.Context, want *item) error {
	have := p.roles[want.name]
	if have == nil {
		return atLine(want.line, "role %q does not exist; CREATE ROLE first, or correct the name: the nearest is %q",
			want.name, nearest(want.name, slices.Sorted(maps.Keys(p.roles))))
	}
	alter := "ALTER ROLE " + pgx.Identifier{want.name}.Sanitize()
	if given, ok := want.values[connectionLimit.key]; ok {
		v, err := connectionLimit.read(ctx, p.conn, given.text)
		if err != nil {
			return atLine(given.line, "%w", err)
		}
		if old := have.values[connectionLimit.key].text; old != v.text {
			p.add(given.line, fmt.Sprintf("~ role %s: connection_limit %s -> %s", want.name, old, v.text), alter+" CONNECTION LIMIT "+cmp.Or(v.sql, v.text))
		}
	}

	here := alter + " IN DATABASE " + pgx.Identifier{p.have.database}.Sanitize()
	for _, name := range slices.Sorted(maps.Keys(want.settings)) {
		given := want.settings[name]
		old, exists := have.settings[name]
		if exists && old.text == given.text {
			continue
		}
		text, err := p.units.read(ctx, p.conn, name, given.text)
		if err != nil {
			return atLine(given.line, "%w", err)
		}
		change, scope := fmt.Sprintf("+ role %s: %s %s", want.name, name, text), alter
		if exists {
			if oldText, _ := p.units.read(ctx, p.conn, name, old.text); oldText == text {
				continue
			}
			change = fmt.Sprintf("~ role %s: %s %s -> %s", want.name, name, old.text, text)
		}
		if old.inDatabase {
			scope = here // It would hide one made for all databases.
		}
		p.add(given.line, change, scope+" SET "+pgx.Identifier{cmp.Or(old.storedAs, name)}.Sanitize()+" TO "+settingSQL(name, text))
		p.steps[len(p.steps)-1].setting = name
	}
	for _, name := range slices.Sorted(maps.Keys(have.settings)) {
		if _, wanted := want.settings[name]; p.prune && !wanted {
			reset := " RESET " + pgx.Identifier{have.settings[name].storedAs}.Sanitize()
			p.add(want.line, fmt.Sprintf("- role %s: %s", want.name, name), alter+reset+"; "+here+reset)
		}
	}
	return nil
}

func (p *planner) ownQueue(ctx context.Context, role *item) error {
	if !role.hasOwnQueue() {
		return nil
	}
	bound := p.roles[role.name].queue.text
	if p.have.ownQueues[role.name] != "" || bound == role.name {
		queue := *role
		queue.name = bound
		return p.queue(ctx, "alter_queue", &queue, p.queues[bound])
	}
	first := len(p.steps)
	err := p.queue(ctx, "set_role_limit", role, nil)
	if err == nil && bound != "" {
		p.steps[first].changes = append(p.steps[first].changes, fmt.Sprintf("~ role %s: queue %s -> %[1]s", role.name, bound))
	}
	return err
}

// queue has no have for a queue that is new, or new to its role.
func (p *planner) queue(ctx context.Context, function string, want, have *item) error {
	p.kept[want.name] = true
	if _, given := want.values["active_limit"]; have == nil && !given {
		return atLine(want.line, "queue %q is new, and needs an active_limit; none sets no limit", want.name)
	}
	if err := p.configure(ctx, "queue", function, queueFields, want, have); err != nil {
		return err
	}
	var granted []value
	if existing := p.queues[want.name]; existing != nil {
		granted = existing.grantedTo
	}
	for _, role := range missing(want.grantedTo, granted) {
		p.add(role.line, fmt.Sprintf("+ queue %s: granted_to %s", want.name, role.text), "SELECT pgslots.grant_queue($1, $2)", want.name, role.text)
	}
	if p.prune {
		for _, role := range missing(granted, want.grantedTo) {
			p.add(want.line, fmt.Sprintf("- queue %s: granted_to %s", want.name, role.text), "SELECT pgslots.revoke_queue($1, $2)", want.name, role.text)
		}
	}
	return nil
}

func missing(names, from []value) (absent []value) {
	present := map[string]bool{}
	for _, name := range from {
		present[name.text] = true
	}
	for _, name := range names {
		if !present[name.text] {
			present[name.text], absent = true, append(absent, name)
		}
	}
	return absent
}

// configure calls a function with the values that differ.
func (p *planner) configure(ctx context.Context, what, function string, fields []field, want, have *item) error {
	s := step{line: want.line, args: []string{want.name}, lines: map[string]int{}}
	arguments := []string{"$1"}
	if have == nil {
		s.changes = []string{fmt.Sprintf("+ %s %s", what, want.name)}
	}
	for _, f := range fields {
		given, ok := want.values[f.key]
		if !ok {
			continue
		}
		v, err := f.read(ctx, p.conn, given.text)
		switch {
		case err != nil:
			return atLine(given.line, "%w", err)
		case have == nil:
			s.changes = append(s.changes, fmt.Sprintf("+ %s %s: %s %s", what, want.name, f.key, v.text))
		case have.values[f.key].text != v.text:
			s.changes = append(s.changes, fmt.Sprintf("~ %s %s: %s %s -> %s", what, want.name, f.key, have.values[f.key].text, v.text))
		default:
			continue
		}
		s.args, s.lines[f.key] = append(s.args, cmp.Or(v.sql, v.text)), given.line
		arguments = append(arguments, fmt.Sprintf("%s => $%d", f.key, len(s.args)))
	}
	if s.sql = "SELECT pgslots." + function + "(" + strings.Join(arguments, ", ") + ")"; len(s.changes) > 0 {
		p.steps = append(p.steps, s)
	}
	return nil
}

func (p *planner) bindings(want *Policy) error {
	for _, role := range want.roles {
		queue, old := role.queue.text, p.roles[role.name].queue.text
		switch {
		case queue != "" && !p.kept[queue] && p.prune:
			return atLine(role.queue.line, "queue %q is not in the file, so --prune would drop it; define it under queues", queue)
		case queue == "" || queue == old:
		case old == "":
			p.add(role.queue.line, fmt.Sprintf("+ role %s: queue %s", role.name, queue), "SELECT pgslots.bind_role($1, $2)", queue, role.name)
		default:
			p.add(role.queue.line, fmt.Sprintf("~ role %s: queue %s -> %s", role.name, old, queue), "SELECT pgslots.bind_role($1, $2)", queue, role.name)
		}
	}
	return nil
}

func (p *planner) dropTheRest(want *Policy) {
	roles, destinations := byName(want.roles), byName(want.destinations)
	for _, role := range p.have.roles {
		if wanted := roles[role.name]; role.queue.text != "" && (wanted == nil || wanted.queue.text == "" && !wanted.hasOwnQueue()) {
			p.add(0, fmt.Sprintf("- role %s: queue %s", role.name, role.queue.text), "SELECT pgslots.unbind_role($1)", role.name)
		}
	}
	for _, queue := range p.have.queues {
		if !p.kept[queue.name] {
			p.add(0, "- queue "+queue.name, "SELECT pgslots.drop_queue($1)", queue.name)
		}
	}
	for _, d := range p.have.destinations {
		if destinations[d.name] == nil {
			p.add(0, "- destination "+d.name, "SELECT pgslots.batch_drop_destination($1)", d.name)
		}
	}
}
