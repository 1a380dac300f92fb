// Package faults_test runs every kind of client at once under injected faults, and checks the history of admissions.
// "make soak" is the long run.
package faults_test

import (
	"flag"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
)

var (
	seed       = flag.Uint64("seed", 1, "fixes the order and the victims of the faults, and what each client asks for")
	rounds     = flag.Int("rounds", 1, "how often each database goes through the faults")
	admissions = flag.Int("admissions", 1, "go on with new databases until so many admissions have been checked")
	messages   = flag.Int("messages", 1, "and so many messages")
)

func TestMain(m *testing.M) {
	if spec := os.Getenv(clientVariable); spec != "" {
		runClient(spec)
		return
	}
	h.Main(m)
}

// Each database has a history of its own, which bounds the memory, and repeats the upgrade.
func TestTheHistoryHoldsUnderFaults(t *testing.T) {
	checked, started := totals{}, time.Now()
	for n := uint64(1); !t.Failed() && (checked.sum("admissions") < *admissions || checked.sum("messages") < *messages); n++ {
		t.Run("database", func(t *testing.T) { liveThroughFaults(newWorld(t, n), checked) })
		t.Logf("%d admissions and %d messages after %s", checked.sum("admissions"), checked.sum("messages"), time.Since(started).Round(time.Second))
	}
	t.Logf("seed %d\n%s", *seed, checked)
}

func liveThroughFaults(w *world, checked totals) {
	w.volumes = volumes(checked)
	w.pace.easy.Store(w.lacksOnlyAdmissions())
	w.startOnTheRelease()
	w.awaitProgress()
	w.inject(fault{name: "upgrades", strike: (*world).upgrade})
	w.startToday()
	w.startMixedAndWide()
	outbox := w.startOutbox()
	w.awaitProgress()
	for range *rounds {
		var round []fault
		for _, f := range faults {
			times := f.perRound
			if testing.Short() {
				times = (times + 2) / 3
			}
			round = append(round, slices.Repeat([]fault{f}, times)...)
		}
		w.random.Shuffle(len(round), func(i, j int) { round[i], round[j] = round[j], round[i] })
		for _, f := range round {
			w.inject(f)
		}
	}
	checked.add("messages", "outbox", outbox.finish())
	w.windDown()
	violations := slices.Concat(w.history.overLimit(), w.history.outOfOrder(), w.history.wrongAnswers())
	if len(violations) > 0 {
		w.t.Errorf("%d violations, among them:\n%s", len(violations), strings.Join(violations[:min(len(violations), 20)], "\n"))
	}
	w.history.addTo(checked)
}

func TestTheHistoryShowsBrokenCode(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 0)
	w.migrate()
	w.startFirstClients()
	w.startToday()
	for _, mutant := range []struct {
		name, function, old, broken string
		check                       func(*history) []string
		// provoke gives the broken code a chance to show. Chance alone takes long to pass a sitter.
		provoke func()
	}{
		{"a line that newcomers pass", "_take", "IF NOT pgslots._is_empty(", "IF false AND NOT pgslots._is_empty(", (*history).outOfOrder, w.awaitProgress},
		{"a limit that is one high", "_routes", "ELSE q_1.active_limit", "ELSE q_1.active_limit + 1", (*history).overLimit, w.awaitProgress},
		{"a bench that heads pass", "_spell_of_waiting", "WHEN pgslots._nobody_sits(", "WHEN true OR pgslots._nobody_sits(", (*history).outOfOrder, w.stopClient},
		{"a waiter that gives up early", "_wait", "IF pgslots._now() >=", "IF random() < 0.05 OR pgslots._now() >=", (*history).wrongAnswers, w.awaitProgress},
		{"a sitter that has no lease", "_is_absent", "BEGIN", "BEGIN RETURN NOT pgslots._is_present(place);", (*history).outOfOrder, w.stopClient},
	} {
		source := h.Value[string](w.admin.Exec("SET quote_all_identifiers = off"), "SELECT pg_get_functiondef($1::text::regproc)", "pgslots."+mutant.function)
		h.Contains(t, source, mutant.old)
		w.awaitProgress()
		// What the last mutant did must not count for this one.
		w.history.update(func() { w.history.visits, w.history.failures = nil, nil; clear(w.history.waits) })
		w.admin.Exec(strings.Replace(source, mutant.old, mutant.broken, 1))
		w.setLimit(2)
		h.Await(t, "a violation by "+mutant.name, true, func() bool {
			mutant.provoke()
			return len(mutant.check(w.history)) > 0
		})
		w.admin.Exec(source)
		w.setLimit(2)
	}
}
