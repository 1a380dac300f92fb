package policy

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
)

// texts lists all the text in a policy that is not a quantity, by where it stands.
func (p *Policy) texts() (all []string) {
	for section, items := range [][]*item{p.roles, p.queues, p.destinations} {
		for _, it := range items {
			note := func(what, key string, v value) {
				all = append(all, fmt.Sprintf("%d %q %s %q: %q", section, it.name, what, key, v.text))
			}
			note("queue", "", it.queue)
			note("parent", "", it.values["parent"])
			for _, role := range it.grantedTo {
				note("grant", "", role)
			}
			for c, queue := range it.when {
				note("when", c.String(), queue)
			}
			for name, v := range it.settings {
				note("setting", name, v)
			}
		}
	}
	slices.Sort(all)
	return all
}

// FuzzPolicy checks that whatever names and settings a file gives, an export gives them back.
func FuzzPolicy(f *testing.F) {
	example, err := os.ReadFile("../../../examples/policy.yaml")
	if err != nil {
		f.Fatal(err)
	}
	f.Add(string(example))
	f.Add(`Roles: {"<<": &a {queue: "null", when: {"a = b*": "1"}, settings: {search_path: [$user, A], a.b: "x\n y"}}, b: {<<: *a}}`)
	f.Add("queues:\n  a: {parent: 'true', granted_to: [x, '~']}\ndestinations: &d {d: {<<: *d}}")
	f.Add("queues:\n  a: {parent: 'true', granted_to: [x, '~']}\ndestinations: {d: {ordered: true}}")
	f.Fuzz(func(t *testing.T, file string) {
		p, err := Read(strings.NewReader(file))
		// A !!binary value can hold bytes that no database has in a name.
		if err != nil || strings.Contains(file, "binary") {
			return
		}
		// An export has only the quantities that the server took, and leaves out a parent of none.
		for _, it := range slices.Concat(p.roles, p.queues, p.destinations) {
			for key, v := range it.values {
				if key != "parent" || v.text == none {
					delete(it.values, key)
				}
			}
		}
		var exported strings.Builder
		if err := p.write(&exported); err != nil {
			t.Fatal(err)
		}
		again, err := Read(strings.NewReader(exported.String()))
		if err != nil {
			t.Fatalf("%v in\n%s", err, &exported)
		}
		if got, want := again.texts(), p.texts(); !slices.Equal(got, want) {
			t.Errorf("got %s, want %s from\n%s", got, want, &exported)
		}
	})
}

func FuzzCondition(f *testing.F) {
	for _, text := range []string{"application_name=worker*", " App.Kind = a=b ", "=x", "a="} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		c, err := ParseCondition(text)
		if err != nil {
			return
		}
		for _, variant := range []string{c.String(), "\t" + c.Setting + " = " + c.Pattern + "\r\n"} {
			if again, err := ParseCondition(variant); again != c || err != nil {
				t.Errorf("%q gives %q and %v, want %q", variant, again, err, c)
			}
		}
	})
}

// FuzzList checks that any names survive in a list, and that a list as it was typed means what its clean form does.
func FuzzList(f *testing.F) {
	f.Add(`$user, "Pu""b,lic" ,X`, "")
	f.Fuzz(func(t *testing.T, text, other string) {
		if strings.Contains(text+other, "\x00") {
			return // Read refuses it.
		}
		for _, name := range quotedLists {
			lists := [][]string{{text, other}}
			if typed, err := splitList(name, text); err == nil {
				lists = append(lists, typed)
			}
			for _, want := range lists {
				if got, err := splitList(name, joinList(name, want)); err != nil || !slices.Equal(got, want) {
					t.Errorf("%s: got %q and %v, want %q", name, got, err, want)
				}
			}
		}
	})
}
