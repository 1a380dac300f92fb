package policy

import (
	"fmt"
	"maps"
	"slices"
)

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
		if err := p.conditions(role); err != nil {
			return err
		}
	}
	return nil
}

func (p *planner) conditions(role *item) error {
	for _, c := range slices.SortedFunc(maps.Keys(role.when), compareConditions) {
		queue, old := role.when[c], p.roles[role.name].when[c].text
		change := fmt.Sprintf("~ role %s: when %s queue %s -> %s", role.name, c, old, queue.text)
		switch {
		case !p.kept[queue.text] && p.prune:
			return atLine(queue.line, "queue %q is not in the file, so --prune would drop it; define it under queues", queue.text)
		case queue.text == old:
			continue
		case old == "":
			change = fmt.Sprintf("+ role %s: when %s queue %s", role.name, c, queue.text)
		}
		p.add(queue.line, change, "SELECT pgslots.bind_role_when($1, $2, $3, $4)", queue.text, role.name, c.Setting, c.Pattern)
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
