package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
)

func (p *planner) bindings(want *Policy) error {
	for _, role := range want.roles {
		have := p.roles[role.name]
		err := p.bind(role.name+":", have.queue, role.queue, "SELECT pgslots.bind_role($1, $2)", role.name)
		for _, c := range slices.SortedFunc(maps.Keys(role.when), compareConditions) {
			err = cmp.Or(err, p.bind(role.name+": when "+c.String(), have.when[c], role.when[c],
				"SELECT pgslots.bind_role_when($1, $2, $3, $4)", role.name, c.Setting, c.Pattern))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// bind plans a statement that takes the queue and then args, if the file names another queue than the old one.
func (p *planner) bind(who string, old, queue value, sql string, args ...string) error {
	args = append([]string{queue.text}, args...)
	switch {
	case queue.text != "" && !p.kept[queue.text] && p.prune:
		return atLine(queue.line, "queue %q is not in the file, so --prune would drop it; define it under queues", queue.text)
	case queue.text == "" || queue.text == old.text:
	case old.text == "":
		p.add(queue.line, fmt.Sprintf("+ role %s queue %s", who, queue.text), sql, args...)
	default:
		p.add(queue.line, fmt.Sprintf("~ role %s queue %s -> %s", who, old.text, queue.text), sql, args...)
	}
	return nil
}

func (p *planner) dropTheRest(want *Policy) {
	roles, destinations := byName(want.roles), byName(want.destinations)
	for _, role := range p.have.roles {
		if wanted := roles[role.name]; role.queue.text != "" && (wanted == nil || wanted.queue.text == "" && !wanted.hasOwnQueue()) {
			p.add(0, fmt.Sprintf("- role %s: queue %s", role.name, role.queue.text), "SELECT pgslots.unbind_role($1)", role.name)
		}
		for _, c := range slices.SortedFunc(maps.Keys(role.when), compareConditions) {
			if wanted := roles[role.name]; wanted == nil || wanted.when[c].text == "" {
				p.add(0, fmt.Sprintf("- role %s: when %s queue %s", role.name, c, role.when[c].text),
					"SELECT pgslots.unbind_role_when($1, $2, $3)", role.name, c.Setting, c.Pattern)
			}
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
