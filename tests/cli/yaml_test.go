package cli_test

import (
	"fmt"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestAnOddFileGetsAShortError(t *testing.T) {
	t.Parallel()
	repeated := "{" + strings.Repeat("a: 1, ", 2000) + "}"
	var distinct strings.Builder
	for i := range 120_000 {
		fmt.Fprintf(&distinct, "k%x,", i)
	}
	for _, c := range []struct{ command, file, want string }{
		{"apply", "roles: " + repeated, "and 1994 more"},
		{"apply", "roles: {<<: " + repeated + "}", "already defined"},
		{"apply", "roles: {a: {active_limit: " + repeated + "}}", "needs one value"},
		{"apply", "roles: {a: {observe: " + repeated + "}}", "true or false"},
		{"apply", "roles: {a: {granted_to: [" + repeated + "]}}", "a list of them"},
		{"apply", "roles: {? " + repeated + ": 1}", "must be plain text"},
		{"apply", "{" + distinct.String() + "}", "unknown key"},
		{"apply", "roles: {<<: [" + strings.Repeat("{}, ", 2000) + "]}", "at most 1000"},
		{"apply", `roles: {a: {settings: {search_path: ["b\0c"]}}}`, "cannot hold a NUL"},
		{"apply", `roles: {"a\0": {}}`, "cannot hold a NUL"},
		{"apply", `roles: {a: {settings: {search_path: [!!binary YgBj]}}}`, "cannot hold a NUL"},
		{"load", `query: "SELECT 1\0"`, "cannot hold a NUL"},
		{"load", repeated, "already defined"},
		{"load", "query: " + repeated, "must be text"},
		{"load", "query: {" + distinct.String() + "}", "must be text"},
		{"load", "{query: q, children: {a: {key: [" + repeated + "]}}}", "a list of them"},
	} {
		cmd := h.CLI(t, nil, c.command, "-")
		cmd.Stdin = strings.NewReader(c.file)
		out := h.Run(t, cmd)
		if out.Code == 0 || len(out.Stderr) > 1000 || !strings.Contains(out.Stderr, c.want) {
			t.Errorf("%s of %.50s: exit %d with %d bytes, want %q: %.300s", c.command, c.file, out.Code, len(out.Stderr), c.want, out.Stderr)
		}
	}
}
