package triage

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/sqlscan"
)

func TestMain(m *testing.M) {
	h.SeedProperties(3000)
	m.Run()
}

const limit, quick, slow = 50 * time.Millisecond, time.Millisecond, time.Second

type bench struct {
	*Triage
	t     *testing.T
	queue *Queue
}

func newBench(t *testing.T) bench {
	return bench{New(), t, &Queue{Slots: 1, SlowerThan: limit}}
}

func shaped(shape, kin, key uint64) Statement {
	return Statement{Shape: sqlscan.Shape{Hash: shape, Kin: kin}, Key: key}
}

func (b bench) ran(s Statement, times ...time.Duration) {
	for _, took := range times {
		b.Start(s, b.queue).End(took)
	}
}

// expect leaves the statement running or waiting.
func (b bench) expect(what string, s Statement, want Verdict) (*Run, *Waiter) {
	b.t.Helper()
	w := b.Join(s, b.queue, make(chan struct{}, 1))
	verdict, run := w.Judge()
	if h.Equal(b.t, what, verdict, want); run != nil {
		w.Leave()
	}
	return run, w
}

func TestMostOfTheLastFiveTimesDecide(t *testing.T) {
	for i, c := range []struct {
		times []time.Duration
		want  Verdict
	}{
		{nil, Trial}, {[]time.Duration{quick}, Quick}, {[]time.Duration{slow}, Slow}, {[]time.Duration{limit + 1}, Trial},
		{[]time.Duration{quick, slow}, Quick}, {[]time.Duration{quick, quick, quick, slow, slow}, Quick}, {[]time.Duration{quick, quick, slow, slow, slow}, Slow},
		{[]time.Duration{slow, slow, slow, quick}, Trial}, {[]time.Duration{slow, slow, slow, quick, slow}, Slow}, {[]time.Duration{slow, slow, slow, quick, quick, quick}, Quick},
	} {
		b := newBench(t)
		b.ran(shaped(1, 1, 0), c.times...)
		b.expect(fmt.Sprint("case ", i), shaped(1, 1, 0), c.want)
	}
}

func TestRunsThatAreSlowTogetherOnlyRaiseADoubt(t *testing.T) {
	for retrial, want := range map[time.Duration]Verdict{quick: Quick, slow: Slow} {
		b, s := newBench(t), shaped(1, 1, 0)
		b.ran(s, quick, quick, quick)
		var runs []*Run
		for range 8 {
			runs = append(runs, b.Start(s, b.queue))
		}
		for _, run := range runs {
			run.End(slow)
		}
		trial, _ := b.expect("after them", s, Trial)
		b.expect("beside the trial", s, Follow)
		trial.End(retrial)
		b.expect("after the trial", s, want)
	}
}

func TestOverdueRunsAreOutliersOnceALaterOneHasBeenQuick(t *testing.T) {
	b, s := newBench(t), shaped(1, 1, 0)
	b.ran(s, quick)
	first, second := b.Start(s, b.queue), b.Start(s, b.queue)
	first.Overrun()
	later, _ := b.expect("beside one", s, Quick)
	second.Overrun()
	_, w := b.expect("beside two", s, Check)
	w.Suspects()
	w.Checked(nil)
	b.expect("when neither is blocked", s, Slow)
	later.End(quick)
	b.expect("after a quick one", s, Quick)
}

func TestAFloodOfNewShapesLeavesATrialForOthers(t *testing.T) {
	b := newBench(t)
	trial, _ := b.expect("the first", shaped(1, 7, 0), Trial)
	b.expect("the second", shaped(2, 7, 0), Follow)
	trial.Overrun()
	b.expect("the second, asked again", shaped(2, 7, 0), Untried)
	b.expect("another kind", shaped(3, 8, 0), Untried)
	beyond, _ := b.expect("that one, asked again", shaped(3, 8, 0), Trial)
	beyond.End(quick)
	trial.End(slow)
	b.expect("more of the flood", shaped(4, 7, 0), Untried)
	b.expect("a third kind", shaped(5, 9, 0), Trial)
}

func TestOneKeyDoesNotMakeAShapeSlowForOthers(t *testing.T) {
	b, large, small := newBench(t), shaped(1, 1, 1), shaped(1, 1, 2)
	b.ran(large, slow, slow, slow)
	trial, _ := b.expect("a new key", small, Trial)
	trial.End(quick)
	for range 3 {
		b.Start(large, b.queue).Overrun()
	}
	b.expect("the large one", large, Slow)
	b.expect("the small one", small, Quick)
	for key := range uint64(3) {
		b.ran(shaped(1, 1, 10+key), slow)
	}
	b.expect("a new key, after many slow ones", shaped(1, 1, 3), Slow)
}

func TestAKeysFirstRunMayBeAnOutlier(t *testing.T) {
	b := newBench(t)
	b.ran(shaped(1, 1, 1), quick, quick)
	b.ran(shaped(1, 1, 2), slow)
	trial, _ := b.expect("after one slow run", shaped(1, 1, 2), Trial)
	trial.End(slow)
	b.expect("after two", shaped(1, 1, 2), Slow)
}

func TestAShapeThatIsLikelyToBeSlowIsTriedWhenNobodyElseWaits(t *testing.T) {
	b := newBench(t)
	trial, _ := b.expect("the first", shaped(1, 7, 0), Trial)
	trial.Overrun()
	_, w := b.expect("one of its kin", shaped(2, 7, 0), Untried)
	trial.End(slow)
	verdict, _ := w.Judge()
	h.Equal(t, "once the trial has ended", verdict, Trial)
}

func TestAFloodOfShapesIsForgottenBeforeOneInUse(t *testing.T) {
	b := newBench(t)
	b.ran(shaped(1, 1, 0), slow, slow)
	for shape := range uint64(maxRecords) {
		b.ran(shaped(2+shape, 2, 0), quick)
	}
	h.Equal(t, "records", b.records.Len(), maxRecords)
	b.expect("the slow one", shaped(1, 1, 0), Slow)
}

// Whatever happens, a waiter that may pass has been woken, the first trials keep to their number, and nothing is left.
func TestNoWaiterIsForgotten(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		triage, queue := New(), &Queue{Slots: rapid.IntRange(1, 3).Draw(t, "slots"), SlowerThan: limit}
		var runs []*Run
		var waiters []*Waiter
		wakes := map[*Waiter]chan struct{}{}
		judge := func(w *Waiter) {
			if verdict, run := w.Judge(); run != nil {
				w.Leave()
				runs, waiters = append(runs, run), slices.DeleteFunc(waiters, w.is)
			} else if verdict == Check {
				w.Suspects()
				w.Checked(rapid.SampledFrom([][]string{nil, {""}}).Draw(t, "blocked"))
				wakes[w] <- struct{}{}
			}
		}
		takeRun := func() *Run {
			if len(runs) == 0 {
				t.Skip()
			}
			return runs[rapid.IntRange(0, len(runs)-1).Draw(t, "run")]
		}
		t.Repeat(map[string]func(*rapid.T){
			"ask": func(t *rapid.T) {
				shape, wake := rapid.Uint64Range(1, 6).Draw(t, "shape"), make(chan struct{}, 8)
				w := triage.Join(shaped(shape, shape%3, rapid.Uint64Range(0, 2).Draw(t, "key")), queue, wake)
				waiters, wakes[w] = append(waiters, w), wake
				judge(w)
			},
			"overrun":  func(*rapid.T) { takeRun().Overrun() },
			"withdraw": func(*rapid.T) { takeRun().Withdraw() },
			"end": func(t *rapid.T) {
				run := takeRun()
				run.End(rapid.SampledFrom([]time.Duration{quick, limit + 1, slow}).Draw(t, "took"))
				runs = slices.DeleteFunc(runs, func(other *Run) bool { return other == run })
			},
			"": func(t *rapid.T) {
				for {
					i := slices.IndexFunc(waiters, func(w *Waiter) bool { return len(wakes[w]) > 0 })
					if i < 0 {
						break
					}
					for len(wakes[waiters[i]]) > 0 {
						<-wakes[waiters[i]]
					}
					judge(waiters[i])
				}
				for _, w := range waiters {
					verdict, _ := triage.judge(w.subject, w)
					h.Equal(t, "a sleeping waiter may pass", verdict == Quick || verdict == Trial, false)
				}
				askedOnce := slices.DeleteFunc(slices.Clone(runs), func(run *Run) bool { return run.lane == nil || run.shape.asked > 1 })
				h.Equal(t, "first trials fit", len(askedOnce) <= queue.Slots, true)
				h.Equal(t, "all trials fit, with one more", len(triage.lanes) == 0 || len(triage.lanes[""].trials) <= queue.Slots+1, true)
			},
		})
		for _, w := range waiters {
			w.Leave()
		}
		for _, run := range runs {
			run.Withdraw()
		}
		h.Equal(t, "lanes", len(triage.lanes), 0)
	})
}
