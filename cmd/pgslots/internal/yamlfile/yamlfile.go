// Package yamlfile reads the YAML files that commands take, keeping their order and line numbers.
package yamlfile

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"

	"go.yaml.in/yaml/v3"
)

const maxBytes = 1 << 20

// Read returns a file's one document, or nil if it is empty. kind names the file in errors, and tip is advice on its syntax.
func Read(file io.Reader, kind, tip string) (root *yaml.Node, err error) {
	text, err := io.ReadAll(io.LimitReader(file, maxBytes+1))
	if err != nil {
		return nil, err
	}
	if len(text) > maxBytes {
		return nil, fmt.Errorf("a %s is at most 1 MiB; make it shorter, or split it", kind)
	}
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil:
			return nil, fmt.Errorf("%w (a %s is YAML in UTF-8, indented with spaces; %s)", err, kind, tip)
		case IsNull(document.Content[0]):
		case root != nil:
			return nil, fmt.Errorf("line %d: a second %s; keep one to a file", document.Line, kind)
		default:
			root = document.Content[0]
		}
	}
}

// IsNull reports whether a value was left empty.
func IsNull(value *yaml.Node) bool { return value.ShortTag() == "!!null" }

// Entry is one pair of a mapping.
type Entry struct {
	Key string
	// Line is the key's.
	Line  int
	Value yaml.Node
}

// Entries returns a mapping's pairs in the file's order, with merge keys applied.
func Entries(mapping *yaml.Node) ([]Entry, error) {
	if mapping.Kind == yaml.AliasNode {
		mapping = mapping.Alias
	}
	if mapping.Kind != yaml.MappingNode && !IsNull(mapping) {
		return nil, errors.New(`found a list or a bare value; write "name: value" pairs, without dashes`)
	}
	lines := map[string]int{}
	for i := 0; i < len(mapping.Content); i += 2 {
		key := mapping.Content[i]
		if IsNull(key) { // Decode would drop it.
			return nil, fmt.Errorf("YAML reads the name %q on line %d as null; put it in quotes", key.Value, key.Line)
		}
		lines[key.Value] = key.Line
	}
	var values map[string]yaml.Node
	if err := mapping.Decode(&values); err != nil {
		return nil, err
	}
	var pairs []Entry
	for key, value := range values {
		pairs = append(pairs, Entry{Key: key, Line: cmp.Or(lines[key], value.Line), Value: value})
	}
	slices.SortFunc(pairs, func(a, b Entry) int {
		return cmp.Or(a.Value.Line-b.Value.Line, a.Value.Column-b.Value.Column, cmp.Compare(a.Key, b.Key))
	})
	return pairs, nil
}
