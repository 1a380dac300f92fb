package yamlfile

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

const (
	maxMerges       = 1000
	repeatsReported = 5
)

// Entry is one pair of a mapping.
type Entry struct {
	Key string
	// Line is the key's.
	Line  int
	Value yaml.Node
}

// Entries returns a mapping's pairs in the file's order, with merge keys applied. The library's own decoding takes time,
// and for a repeated key memory, in the square of a mapping's size.
func Entries(mapping *yaml.Node) ([]Entry, error) {
	if IsNull(mapping) {
		return nil, nil
	}
	c := collector{taken: map[string]bool{}, visited: map[*yaml.Node]bool{}}
	if err := c.add(mapping); err != nil {
		return nil, err
	}
	slices.SortFunc(c.entries, func(a, b Entry) int {
		return cmp.Or(a.Value.Line-b.Value.Line, a.Value.Column-b.Value.Column, cmp.Compare(a.Key, b.Key))
	})
	return c.entries, nil
}

type collector struct {
	entries []Entry
	taken   map[string]bool
	visited map[*yaml.Node]bool
	merges  int
}

// add takes a mapping's own pairs, and then those that it merges. The first pair with a key wins.
func (c *collector) add(mapping *yaml.Node) error {
	if mapping = resolved(mapping); mapping.Kind != yaml.MappingNode {
		return errors.New(`found a list or a bare value; write "name: value" pairs, without dashes`)
	}
	if c.visited[mapping] {
		return nil
	}
	c.visited[mapping] = true
	own, merged, err := split(mapping)
	if err != nil {
		return err
	}
	for _, entry := range own {
		if !c.taken[entry.Key] {
			c.taken[entry.Key], c.entries = true, append(c.entries, entry)
		}
	}
	if c.merges += len(merged); c.merges > maxMerges {
		return fmt.Errorf(`a mapping merges at most %d others with "<<"; write their pairs out`, maxMerges)
	}
	for _, other := range merged {
		if err := c.add(other); err != nil {
			return err
		}
	}
	return nil
}

// split separates a mapping's own pairs from the values of its merge key.
func split(mapping *yaml.Node) (own []Entry, merged []*yaml.Node, err error) {
	lines := map[string]int{}
	var repeats []string
	for pair := range slices.Chunk(mapping.Content, 2) {
		key, value := pair[0], pair[1]
		entry := Entry{Line: key.Line, Value: *value}
		if IsNull(key) {
			return nil, nil, fmt.Errorf("YAML reads the name %q on line %d as null; put it in quotes", key.Value, key.Line)
		}
		if !Decode(key, &entry.Key) {
			return nil, nil, fmt.Errorf("the name on line %d must be plain text; put it in quotes", key.Line)
		}
		if first, repeated := lines[entry.Key]; repeated {
			repeats = append(repeats, fmt.Sprintf("line %d: key %.80q already defined at line %d", key.Line, entry.Key, first))
			continue
		}
		lines[entry.Key] = key.Line
		switch {
		case key.ShortTag() != "!!merge":
			own = append(own, entry)
		case value.Kind == yaml.SequenceNode:
			merged = value.Content
		default:
			merged = []*yaml.Node{value}
		}
	}
	if more := len(repeats) - repeatsReported; more > 0 {
		repeats = append(repeats[:repeatsReported], fmt.Sprintf("and %d more", more))
	}
	if len(repeats) > 0 {
		return nil, nil, fmt.Errorf("keep one of each key:\n  %s", strings.Join(repeats, "\n  "))
	}
	return own, merged, nil
}
