package policy

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/quantity"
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
	// silent keeps its changes out of the difference, where a later step has them.
	silent bool
}

// planner works out the steps from what the database has to what the file asks for.
type planner struct {
	conn  *pgx.Conn
	units units
	prune bool
	// wholeQueues says that a setting that a queue leaves out returns to its default.
	wholeQueues bool
	have        *state
	// roles and queues are the database's.
	roles, queues map[string]*item
	// kept are the queues that the file defines.
	kept  map[string]bool
	steps []step
	// adoptions give queues their parents, once all of them exist.
	adoptions []step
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
	p.detachPrunedChildren()
	p.steps = append(p.steps, p.adoptions...)
	if err := p.bindings(want); err != nil {
		return err
	}
	existing := byName(p.have.destinations)
	for _, d := range want.destinations {
		d = withDefaults(p.prune, destinationFields, d, existing[d.name])
		if err := p.configure(ctx, "destination", "batch_set_destination", releaseFields, d, existing[d.name]); err != nil {
			return err
		}
		if err := p.adjust(ctx, step{}, "destination", "batch_set_delivery", deliveryFields, d, existing[d.name]); err != nil {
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
	want = withDefaults(p.prune, []field{connectionLimit}, want, have)
	alter := "ALTER ROLE " + pgx.Identifier{want.name}.Sanitize()
	if given, ok := want.values[connectionLimit.key]; ok {
		v, err := connectionLimit.read(ctx, p.conn, connectionLimit.key, given.text)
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
	want = withDefaults(p.wholeQueues, queueFields, want, p.queues[want.name])
	keepImpliedKeyFrom(want, have)
	if err := p.configure(ctx, "queue", function, slices.DeleteFunc(slices.Clone(queueFields), func(f field) bool { return f == parent }), want, have); err != nil {
		return err
	}
	p.adopt(want)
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

// withDefaults spells out what a file means by leaving fields out, if that resets them.
func withDefaults(resets bool, fields []field, want, have *item) *item {
	full := *want
	full.values = maps.Clone(want.values)
	for _, f := range fields {
		if _, given := full.values[f.key]; !given && resets && have != nil && f.byDefault != "" && have.values[f.key].text != f.byDefault {
			full.values[f.key] = value{text: f.byDefault, line: want.line}
		}
	}
	return &full
}

// keepImpliedKeyFrom sees no change from the implied key_from to none, while a key bound goes on implying it.
func keepImpliedKeyFrom(want, have *item) {
	if have == nil || have.values["key_from"].text != impliedKeyFrom || !quantity.IsNone(want.values["key_from"].text) {
		return
	}
	if slices.ContainsFunc(keyBounds, func(key string) bool { return !quantity.IsNone(cmp.Or(want.values[key].text, have.values[key].text)) }) {
		delete(want.values, "key_from")
	}
}

// adopt takes a queue from its old parent at once and gives it the new one last, so that parents can swap places.
func (p *planner) adopt(want *item) {
	given, ok := want.values[parent.key]
	old, next := none, nameValue(given.text)
	if have := p.queues[want.name]; have != nil {
		old = have.values[parent.key].text
	}
	if !ok || next.text == old {
		return
	}
	to := func(v value) step {
		change := NewChange(want.name)
		change.set(parent, v)
		s := step{line: given.line, changes: []string{fmt.Sprintf("~ queue %s: parent %s -> %s", want.name, old, next.text)}}
		if p.queues[want.name] == nil {
			s.changes[0] = fmt.Sprintf("+ queue %s: parent %s", want.name, next.text)
		}
		s.sql, s.args = change.statement("alter_queue")
		return s
	}
	if old != none {
		leave := to(value{text: none})
		leave.silent = next.text != none
		p.steps = append(p.steps, leave)
	}
	if next.text != none {
		p.adoptions = append(p.adoptions, to(next))
	}
}

// detachPrunedChildren comes before the adoptions, since a queue that still has a child cannot get a parent.
func (p *planner) detachPrunedChildren() {
	for _, queue := range p.have.queues {
		if p.prune && !p.kept[queue.name] && queue.values[parent.key].text != none {
			p.adopt(&item{name: queue.name, values: map[string]value{parent.key: {text: none}}})
			p.steps[len(p.steps)-1].silent = true
		}
	}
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
	var s step
	if have == nil {
		s.changes = []string{fmt.Sprintf("+ %s %s", what, want.name)}
	}
	return p.adjust(ctx, s, what, function, fields, want, have)
}

// adjust adds the fields that differ to a step, and plans it if it changes anything.
func (p *planner) adjust(ctx context.Context, s step, what, function string, fields []field, want, have *item) error {
	s.line, s.lines = want.line, map[string]int{}
	change := NewChange(want.name)
	for _, f := range fields {
		given, ok := want.values[f.key]
		if !ok {
			continue
		}
		v, err := f.read(ctx, p.conn, f.key, given.text)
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
		change.set(f, v)
		s.lines[f.key] = given.line
	}
	if s.sql, s.args = change.statement(function); len(s.changes) > 0 {
		p.steps = append(p.steps, s)
	}
	return nil
}
