package policy

import (
	"errors"
	"io"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/pgslots/pgslots/internal/yamlfile"
)

const (
	maxMebibytes = 64
	// maxAliased bounds the values that aliases can add to a file.
	maxAliased = 200_000
)

// Read parses a policy file. Its values are judged when it is applied.
func Read(file io.Reader) (*Policy, error) {
	root, err := yamlfile.Read(file, "policy", maxMebibytes, `quote a value that contains ": " or starts with a quote`)
	if err != nil {
		return nil, err
	}
	if root == nil {
		return nil, errors.New(`the policy is empty; it needs "roles:", "queues:", "destinations:" or "serve:"`)
	}
	p, r := new(Policy), &reader{room: maxAliased + countNodes(root)}
	err = r.eachKey(root, []string{"roles", "queues", "destinations", "serve"}, func(section string, e *yamlfile.Entry) (err error) {
		switch section {
		case "roles":
			p.roles, err = r.items(e, roleFields, "queue", "when", "granted_to", "settings")
		case "queues":
			p.queues, err = r.items(e, queueFields, "granted_to")
		case "serve":
			p.serve = e
		default:
			p.destinations, err = r.items(e, destinationFields)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	queues := byName(p.queues)
	for _, role := range p.roles {
		if role.hasOwnQueue() && role.queue.text != "" {
			return nil, atLine(role.queue.line, "role %q has both a queue and settings for one of its own; keep one", role.name)
		}
		if role.hasOwnQueue() && queues[role.name] != nil {
			return nil, atLine(role.line, "role %q has a queue of its own, and line %d defines another of that name; keep one", role.name, queues[role.name].line)
		}
	}
	return p, nil
}

func (it *item) hasOwnQueue() bool {
	return len(it.grantedTo) > 0 || slices.ContainsFunc(queueFields, func(f field) bool { return it.values[f.key].text != "" })
}

type reader struct{ room int }

func countNodes(node *yaml.Node) int {
	count := 1
	for _, child := range node.Content {
		count += countNodes(child)
	}
	return count
}

func (r *reader) count(line, values int) error {
	if r.room -= values; r.room < 0 {
		return atLine(line, "aliases may add at most %d values to a policy; write them out, or split it", maxAliased)
	}
	return nil
}

func (r *reader) conditions(it *item, e *yamlfile.Entry) error {
	entries, err := yamlfile.Entries(&e.Value)
	if err != nil {
		return atLine(e.Line, `when takes lines such as "application_name=worker*: jobs": %w`, err)
	}
	for _, e := range entries {
		c, err := ParseCondition(e.Key)
		if err != nil {
			return atLine(e.Line, "%w", err)
		}
		if _, twice := it.when[c]; twice {
			return atLine(e.Line, "%s is given twice; keep one", c)
		}
		if it.when[c], err = scalar(&e); err != nil {
			return err
		}
		if it.when[c].text == "" {
			return atLine(e.Line, "%s is empty; name a queue, or leave it out", c)
		}
	}
	return r.count(e.Line, len(entries))
}

// eachKey visits a mapping whose keys have no letter case. With no list of valid ones, any will do.
func (r *reader) eachKey(mapping *yaml.Node, valid []string, visit func(string, *yamlfile.Entry) error) error {
	entries, err := yamlfile.Entries(mapping)
	if err != nil {
		return atLine(mapping.Line, "%w", err)
	}
	if err := r.count(mapping.Line, len(entries)); err != nil {
		return err
	}
	seen := map[string]bool{}
	for _, e := range entries {
		key := strings.ToLower(e.Key)
		switch {
		case valid != nil && !slices.Contains(valid, key):
			keys := strings.Join(valid, ", ")
			if slices.Contains(valid, "settings") {
				keys += "; what ALTER ROLE sets, such as statement_timeout, goes under settings"
			}
			return atLine(e.Line, "unknown key %q; the nearest is %q, and here the keys are %s", e.Key, nearest(key, valid), keys)
		case seen[key]:
			return atLine(e.Line, "%s is given twice; keep one", key)
		}
		seen[key] = true
		if err := visit(key, &e); err != nil {
			return err
		}
	}
	return nil
}

func (r *reader) items(section *yamlfile.Entry, fields []field, others ...string) (items []*item, err error) {
	entries, err := yamlfile.Entries(&section.Value)
	if err != nil {
		return nil, atLine(section.Line, "%w", err)
	}
	var valid []string
	for _, f := range fields {
		valid = append(valid, f.key)
	}
	valid = append(valid, others...)
	for _, named := range entries {
		it := newItem(named.Key, named.Line)
		if err := r.eachKey(&named.Value, valid, func(key string, e *yamlfile.Entry) error { return r.set(it, key, e) }); err != nil {
			return nil, err
		}
		items = append(items, it)
	}
	return items, nil
}

func (r *reader) set(it *item, key string, e *yamlfile.Entry) (err error) {
	switch key {
	case "settings":
		return r.eachKey(&e.Value, nil, func(name string, e *yamlfile.Entry) (err error) {
			if e.Value.Kind == yaml.SequenceNode {
				var elements []string
				elements, err = r.names(e)
				it.settings[name] = value{text: joinList(name, elements), line: e.Line}
			} else {
				it.settings[name], err = scalar(e)
			}
			return err
		})
	case "when":
		return r.conditions(it, e)
	case "granted_to":
		names, err := r.names(e)
		for _, name := range names {
			it.grantedTo = append(it.grantedTo, value{text: name, line: e.Line})
		}
		return err
	}
	if slices.ContainsFunc(allFields, func(f field) bool { return f.key == key && f.kind == boolean }) {
		var on bool
		if yamlfile.IsNull(&e.Value) || !yamlfile.Decode(&e.Value, &on) {
			return atLine(e.Line, "%s must be true or false, without quotes", key)
		}
		it.values[key] = value{text: strconv.FormatBool(on), line: e.Line}
		return nil
	}
	v, err := scalar(e)
	switch {
	case err == nil && strings.TrimSpace(v.text) == "":
		return atLine(e.Line, "%s is empty; give it a value, or leave it out", key)
	case key == "queue":
		it.queue = v
	default:
		it.values[key] = v
	}
	return err
}

func scalar(e *yamlfile.Entry) (value, error) {
	v := value{line: e.Line}
	if yamlfile.IsNull(&e.Value) || !yamlfile.Decode(&e.Value, &v.text) {
		return v, atLine(e.Line, "%s needs one value; give it one, or leave the key out", e.Key)
	}
	return v, nil
}

func (r *reader) names(e *yamlfile.Entry) (names []string, err error) {
	if one, err := scalar(e); err == nil {
		return []string{one.text}, nil
	}
	var elements []*string // Decoded as strings, a null would be dropped.
	if !yamlfile.Decode(&e.Value, &elements) {
		return nil, atLine(e.Line, "%s must be a name, or a list of them", e.Key)
	}
	for _, name := range elements {
		if name == nil {
			return nil, atLine(e.Line, "%s has an entry that is empty, or that YAML reads as null; remove it, or put it in quotes", e.Key)
		}
		names = append(names, *name)
	}
	return names, r.count(e.Line, len(names))
}
