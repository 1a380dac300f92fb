package pgslots_test

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

// "go mod tidy" also follows the tests of each package that a program imports, and records their modules in its go.sum.
func TestTheLibrarysTestsAddNoModuleToAProgram(t *testing.T) {
	t.Parallel()
	const module = "github.com/pgslots/pgslots"
	list := func(format string, args ...string) []string {
		out, err := exec.CommandContext(t.Context(), "go", append([]string{"list", "-deps", "-f", "{{if .Module}}" + format + "{{end}}"}, args...)...).Output()
		h.Check(t, err)
		return slices.Compact(slices.Sorted(strings.FieldsSeq(string(out))))
	}
	for _, name := range []string{"pgslots/load", "pgslots/batch", "pgslots/metrics"} {
		own := list(`{{if eq .Module.Path "`+module+`"}}{{.ImportPath}}{{end}}`, module+"/"+name)
		h.Equal(t, "the modules of "+name+" with its tests (one that needs the harness belongs in tests/library)",
			strings.Join(list("{{.Module.Path}}", append([]string{"-test"}, own...)...), " "), strings.Join(list("{{.Module.Path}}", own...), " "))
	}
}
