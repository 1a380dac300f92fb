package plan

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"unicode/utf8"
)

// spelled writes a plan in YAML's flow style, with no aliases and with every text in quotes.
func (n *Node) spelled(depth int) (text string, queries, deepest int) {
	list := func(names []string) (quoted string) {
		for _, name := range names {
			quoted += fmt.Sprintf("%+q,", name)
		}
		return "[" + quoted + "]"
	}
	text, queries, deepest = fmt.Sprintf("{query: %+q, omit: %s, ", n.query, list(n.omit)), 1, depth
	if depth > 0 {
		text += fmt.Sprintf("key: %s, parent_key: %s, one: %t, ", list(n.key), list(n.parentKey), n.one)
	}
	text += "children: {"
	for _, child := range n.children {
		beneath, more, reached := child.spelled(depth + 1)
		text, queries, deepest = text+fmt.Sprintf("? %+q: %s, ", child.name, beneath), queries+more, max(deepest, reached)
	}
	return text + "}}", queries, deepest
}

// FuzzPlan checks that a plan is within its bounds, and reads the same when it is written in another way.
func FuzzPlan(f *testing.F) {
	example, err := os.ReadFile("../../../../examples/tasks.yaml")
	if err != nil {
		f.Fatal(err)
	}
	f.Add(string(example))
	f.Add("Query: SELECT 1; -- one\nomit: [a, b]\nchildren:\n  a: &a {query: x, key: k, parent_key: [p], one: true}\n  b: {<<: *a, one: false}")
	f.Add("query: x\nchildren: &c {a: {query: x, key: k, parent_key: p, children: *c}}")
	f.Fuzz(func(t *testing.T, file string) {
		plan, err := Read(strings.NewReader(file))
		// A !!binary value can hold bytes that no quoted text can.
		if err != nil || !utf8.ValidString(file) || strings.Contains(file, "binary") {
			return
		}
		want, queries, depth := plan.spelled(0)
		if queries > maxQueries || depth > maxDepth {
			t.Fatalf("%d queries, %d deep", queries, depth)
		}
		again, err := Read(strings.NewReader(want))
		if err != nil {
			t.Fatalf("%s: %v", want, err)
		}
		if got, _, _ := again.spelled(0); got != want {
			t.Errorf("%s reads as %s", want, got)
		}
	})
}
