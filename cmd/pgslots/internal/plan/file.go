// Package plan reads the plan files of "pgslots load", and turns them into loads that give JSON.
package plan

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/pgslots/pgslots/internal/sqltext"
	"github.com/pgslots/pgslots/internal/yamlfile"
	"github.com/pgslots/pgslots/pgslots/load"
)

const (
	maxDepth   = 16
	maxQueries = 256
)

// Node is one query of a plan.
type Node struct {
	name, path     string
	line           int
	query          string
	parentKey, key []string
	omit           []string
	one            bool
	children       []*Node

	// The rest is filled in by Check.
	args                     []any
	columns, shown           []column
	parentKeyParts, keyParts []keyPart
	// typed are casts that give parameters another type than the query alone would.
	typed []string
	// parameters has the element type of each array that the query takes.
	parameters []string
}

func (n *Node) errorf(format string, args ...any) error {
	return fmt.Errorf("line %d, %s: %w", n.line, n.path, fmt.Errorf(format, args...))
}

// Read parses a plan file.
func Read(file io.Reader) (*Node, error) {
	root, err := yamlfile.Read(file, "plan", 1, `quote a query that contains ": "`)
	if err != nil {
		return nil, err
	}
	if root == nil {
		return nil, errors.New(`the plan is empty; it needs at least "query: SELECT ..."`)
	}
	return new(parser).node(root, "", load.RootPath, 0)
}

// parser counts queries, since aliases can make a small file stand for a huge plan.
type parser struct{ queries int }

func (p *parser) node(value *yaml.Node, name, path string, depth int) (*Node, error) {
	n := &Node{name: name, path: path, line: value.Line}
	if p.queries++; p.queries > maxQueries {
		return nil, n.errorf("a plan has at most %d queries; split it", maxQueries)
	}
	if depth > maxDepth {
		return nil, n.errorf("children nest at most %d deep; flatten the plan with a join", maxDepth)
	}
	allowed := []string{"query", "children", "omit"}
	if depth > 0 {
		allowed = append(allowed, "parent_key", "key", "one")
	}
	pairs, err := yamlfile.Entries(value)
	if err != nil {
		return nil, n.errorf("expected each of the keys %s at most once: %w", strings.Join(allowed, ", "), err)
	}
	seen := map[string]bool{}
	for _, pair := range pairs {
		key, at := strings.ToLower(pair.Key), &Node{path: path, line: pair.Line}
		if !slices.Contains(allowed, key) {
			return nil, at.errorf("unknown key %q; here the keys are %s", pair.Key, strings.Join(allowed, ", "))
		}
		if seen[key] {
			return nil, at.errorf("%s is given twice; keep one", key)
		}
		seen[key] = true
		if key == "children" {
			if n.children, err = p.children(n, &pair.Value, depth+1); err != nil {
				return nil, err
			}
		} else if want := n.set(key, &pair.Value); want != "" {
			return nil, at.errorf("%s must be %s", key, want)
		}
	}
	switch {
	case n.query == "":
		return nil, n.errorf("query is missing")
	case depth > 0 && (len(n.parentKey) == 0 || len(n.key) == 0):
		return nil, n.errorf("a child needs parent_key, a column of its parent's query, and key, the column of its own that equals it")
	case len(n.parentKey) != len(n.key):
		return nil, n.errorf("parent_key and key must name as many columns each, and name %d and %d", len(n.parentKey), len(n.key))
	}
	return n, nil
}

// set returns what the value should have been, if it is wrong.
func (n *Node) set(key string, value *yaml.Node) (want string) {
	switch key {
	case "query":
		if !yamlfile.Decode(value, &n.query) {
			return "text"
		}
		n.query = strings.TrimSpace(sqltext.WithoutEnding(n.query))
	case "one":
		if !yamlfile.Decode(value, &n.one) {
			return "true or false, without quotes"
		}
	default:
		columns := map[string]*[]string{"key": &n.key, "parent_key": &n.parentKey, "omit": &n.omit}[key]
		var column string
		if yamlfile.Decode(value, &column) && column != "" {
			*columns = []string{column}
		} else if !yamlfile.Decode(value, columns) {
			return "a column's name, or a list of them"
		}
	}
	return ""
}

func (p *parser) children(parent *Node, value *yaml.Node, depth int) (children []*Node, err error) {
	pairs, err := yamlfile.Entries(value)
	if err != nil {
		return nil, parent.errorf("children must map names, each once, to queries: %w", err)
	}
	for _, pair := range pairs {
		path := pair.Key
		if depth > 1 {
			path = parent.path + "." + pair.Key
		}
		child, err := p.node(&pair.Value, pair.Key, path, depth)
		if err != nil {
			return nil, err
		}
		children = append(children, child)
	}
	return children, nil
}
