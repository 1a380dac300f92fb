package policy

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/jackc/pgx/v5"
	"go.yaml.in/yaml/v3"
)

// Export writes the file that the database already matches.
func Export(ctx context.Context, conn *pgx.Conn, w io.Writer) error {
	s, err := readState(ctx, conn)
	if err != nil {
		return err
	}
	return s.policy().write(w)
}

// ExportQueues writes only the queues and their roles, apart from those roles. Its first line is the heading of the roles.
func ExportQueues(ctx context.Context, conn *pgx.Conn, w io.Writer, except []string) error {
	s, err := readQueues(ctx, conn)
	if err != nil {
		return err
	}
	for _, role := range s.roles {
		clear(role.values)
		clear(role.settings)
	}
	p := s.policy()
	p.roles = slices.DeleteFunc(p.roles, func(role *item) bool { return slices.Contains(except, role.name) })
	return p.write(w)
}

// policy gives each role its own queue's settings.
func (s *state) policy() *Policy {
	for _, q := range s.queues {
		// Written out, it would become a setting of its own, which outlasts the bounds.
		bounded := slices.ContainsFunc(keyBounds, func(key string) bool { return q.values[key].text != none })
		if bounded && q.values["key_from"].text == impliedKeyFrom {
			delete(q.values, "key_from")
		}
	}
	var p Policy
	shared := byName(s.queues)
	for _, role := range s.roles {
		bound := role.queue.text != "" || len(role.when) > 0
		if role.values[connectionLimit.key].text == "none" {
			delete(role.values, connectionLimit.key)
		}
		if own := shared[s.ownQueues[role.name]]; own != nil && own.name == role.name {
			maps.Copy(role.values, own.values)
			role.grantedTo, role.queue = own.grantedTo, value{}
			delete(shared, own.name)
		}
		if bound || len(role.values)+len(role.settings) > 0 && !s.strangers[role.name] {
			p.roles = append(p.roles, role)
		}
	}
	p.queues = slices.DeleteFunc(s.queues, func(q *item) bool { return shared[q.name] == nil })
	p.destinations = s.destinations
	return &p
}

func (p *Policy) write(w io.Writer) error {
	root := mapping()
	add(root, "roles", section(p.roles, roleFields))
	add(root, "queues", section(p.queues, queueFields))
	add(root, "destinations", section(p.destinations, destinationFields))
	var file bytes.Buffer
	encoder := yaml.NewEncoder(&file)
	encoder.SetIndent(2)
	if err := errors.Join(encoder.Encode(root), encoder.Close()); err != nil {
		return err
	}
	if file.Len() > maxMebibytes<<20 {
		return fmt.Errorf("the policy would be over %d MiB, which apply cannot read; grant queues to groups instead of to each role", maxMebibytes)
	}
	_, err := file.WriteTo(w)
	return err
}

func mapping() *yaml.Node { return &yaml.Node{Kind: yaml.MappingNode} }

// quoted is quoted where YAML would read it as something else, and plain never is.
func quoted(text string) *yaml.Node {
	node := &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: text}
	if text == "<<" {
		node.Style = yaml.DoubleQuotedStyle
	}
	return node
}

func plain(text string) *yaml.Node { return &yaml.Node{Kind: yaml.ScalarNode, Value: text} }

func add(to *yaml.Node, key string, value *yaml.Node) {
	to.Content = append(to.Content, quoted(key), value)
}

func section(items []*item, fields []field) *yaml.Node {
	all := mapping()
	for _, it := range items {
		node := mapping()
		for _, f := range fields {
			switch v, given := it.values[f.key]; {
			case !given || v.text == f.byDefault && f.isOptional():
			case f.kind == name:
				add(node, f.key, quoted(v.text))
			default:
				add(node, f.key, plain(v.text))
			}
		}
		if it.queue.text != "" {
			add(node, "queue", quoted(it.queue.text))
		}
		if len(it.when) > 0 {
			conditions := mapping()
			for _, c := range slices.SortedFunc(maps.Keys(it.when), compareConditions) {
				add(conditions, c.String(), quoted(it.when[c].text))
			}
			add(node, "when", conditions)
		}
		if len(it.grantedTo) > 0 {
			names := &yaml.Node{Kind: yaml.SequenceNode, Style: yaml.FlowStyle}
			for _, role := range it.grantedTo {
				names.Content = append(names.Content, quoted(role.text))
			}
			add(node, "granted_to", names)
		}
		if len(it.settings) > 0 {
			settings := mapping()
			for _, name := range slices.Sorted(maps.Keys(it.settings)) {
				add(settings, name, quoted(it.settings[name].text))
			}
			add(node, "settings", settings)
		}
		add(all, it.name, node)
	}
	return all
}
