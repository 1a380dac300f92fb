package upkeep_test

import (
	"io"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestOnATerminalDiscardAsksBeforeItDeletesAllDeadLetters(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec("SELECT pgslots.batch_set_destination('d', max_age => '0', max_attempts => 1)")
	for _, c := range []struct {
		flag, typed string
		left        int
	}{{"--yes=false", "\n", 2}, {"--id=1", "", 3}, {"--yes=false", "y\n", 0}, {"--yes", "", 0}} {
		db.Admin.Exec("SELECT pgslots.batch_enqueue_many('d', '{a,b}')").
			Exec("SELECT pgslots.batch_fail(batch_id, 'bad', array_agg(message_id)) FROM pgslots.batch_claim('c') GROUP BY batch_id")
		person, program := openTerminal(t)
		var screen h.Transcript
		go func() { _, _ = io.Copy(&screen, person) }()
		cmd := h.CLI(t, nil, "batch", "dead", "discard", "d", c.flag, "--dsn", db.DSN)
		cmd.Stdin, cmd.Stdout, cmd.Stderr = program, program, program
		h.Check(t, cmd.Start())
		if c.typed != "" {
			h.Await(t, "the question", true, func() bool { return strings.Contains(screen.String(), "[y/N]") })
			h.Contains(t, screen.String(), "every dead letter of d")
			_, err := person.WriteString(c.typed)
			h.Check(t, err)
		}
		h.Equal(t, "succeeded", cmd.Wait() == nil, c.typed != "\n")
		h.Expect(db.Admin, c.left, "SELECT count(*) FROM pgslots.batch_dead_letters")
	}
}
