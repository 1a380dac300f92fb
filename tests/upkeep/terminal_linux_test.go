package upkeep_test

import (
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/schema"
)

// openTerminal returns the end that a person types into and reads, and the end that a program gets.
func openTerminal(t *testing.T) (person, program *os.File) {
	t.Helper()
	person, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	h.Check(t, err)
	h.Check(t, unix.IoctlSetPointerInt(int(person.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(person.Fd()), unix.TIOCGPTN)
	h.Check(t, err)
	program, err = os.OpenFile(fmt.Sprintf("/dev/pts/%d", number), os.O_RDWR|unix.O_NOCTTY, 0)
	h.Check(t, err)
	t.Cleanup(func() { _, _ = program.Close(), person.Close() })
	return person, program
}

func TestOnATerminalMigrateAsksBeforeItPublishesTables(t *testing.T) {
	t.Parallel()
	db := h.NewEmptyDB(t)
	db.Admin.Exec("CREATE PUBLICATION everything FOR ALL TABLES")
	installed := func() bool {
		version, err := schema.Version(t.Context(), h.Config(t, db.DSN))
		h.Check(t, err)
		return version > 0
	}
	const endOfInput = "\x04"
	for _, c := range []struct {
		flag, typed string
		goesOn      bool
	}{{"--yes=false", "\n", false}, {"--yes=false", endOfInput, false}, {"--yes=false", " Y\n", true}, {"--yes", "", true}} {
		person, program := openTerminal(t)
		var screen h.Transcript
		go func() { _, _ = io.Copy(&screen, person) }()
		cmd := h.CLI(t, nil, "migrate", c.flag, "--dsn", db.DSN)
		cmd.Stdin, cmd.Stdout, cmd.Stderr = program, program, program
		h.Check(t, cmd.Start())
		if c.typed != "" {
			h.Await(t, "the question", true, func() bool { return strings.Contains(screen.String(), "[y/N]") })
			h.Contains(t, screen.String(), `"everything"`)
			h.Equal(t, "installed before the answer", installed(), false)
			_, err := person.WriteString(c.typed)
			h.Check(t, err)
		}
		h.Equal(t, "succeeded after "+c.typed, cmd.Wait() == nil, c.goesOn)
		h.Equal(t, "installed", installed(), c.goesOn)
		_, err := schema.Uninstall(t.Context(), h.Config(t, db.DSN), false)
		h.Check(t, err)
	}
}
