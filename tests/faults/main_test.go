// Package faults_test runs every kind of client at once under injected faults, and checks the history of admissions.
// "make soak" is the long run.
package faults_test

import (
	"flag"
	"os"
	"slices"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

var (
	seed   = flag.Uint64("seed", 1, "fixes the order and the victims of the faults, and what each client asks for")
	rounds = flag.Int("rounds", 1, "how often to go through the faults")
)

func TestMain(m *testing.M) {
	if spec := os.Getenv(clientVariable); spec != "" {
		runClient(spec)
		return
	}
	h.Main(m)
}

func TestTheHistoryHoldsUnderFaults(t *testing.T) {
	w := newWorld(t)
	outbox := w.startOutbox()
	for range *rounds {
		var round []fault
		for _, f := range faults {
			round = append(round, slices.Repeat([]fault{f}, f.perRound)...)
		}
		w.random.Shuffle(len(round), func(i, j int) { round[i], round[j] = round[j], round[i] })
		for _, f := range round {
			w.inject(f)
		}
	}
	outbox.finish()
	w.windDown()
	for _, violation := range slices.Concat(w.history.overLimit(), w.history.outOfOrder(), w.history.wrongAnswers()) {
		t.Error(violation)
	}
	t.Logf("seed %d\n%s", *seed, w.history.summary())
}

func TestTheHistoryShowsBrokenCode(t *testing.T) {
	for name, mutant := range map[string]struct {
		function, old, broken string
		check                 func(*history) []string
	}{
		"a gate that newcomers pass": {"_nobody_waits", "ELSE false", "ELSE true", (*history).outOfOrder},
		"a limit that is one high":   {"_routes", "ELSE q_1.active_limit", "ELSE q_1.active_limit + 1", (*history).overLimit},
		"a bench that heads pass":    {"_is_only_probed", "RETURN NOT", "RETURN true OR NOT", (*history).outOfOrder},
		"a head that gives up early": {"_look", "turn := turn + 1;", "IF random() < 0.05 THEN RAISE lock_not_available; END IF;", (*history).wrongAnswers},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			source := h.Value[string](w.admin, "SELECT pg_get_functiondef($1::text::regproc)", "pgslots."+mutant.function)
			h.Contains(t, source, mutant.old)
			w.admin.Exec(strings.Replace(source, mutant.old, mutant.broken, 1))
			w.setLimit(2)
			h.Await(t, "a violation", true, func() bool {
				w.awaitProgress()
				return len(mutant.check(w.history)) > 0
			})
		})
	}
}
