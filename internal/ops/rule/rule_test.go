package rule_test

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/pgslots/pgslots/internal/ops/rule"
)

// bench has one signal, which must stay below 10, and a queue with a limit of 16.
type bench struct {
	rule.Rule
	now time.Time
}

func newBench(floor float64) *bench {
	return &bench{rule.Rule{Floor: floor, Signals: []*rule.Signal{{Name: "it", Goal: 10}}}, time.Unix(1e9, 0)}
}

// run returns the limit after each quarter of a second.
func (b *bench) run(length time.Duration, load func(limit int) rule.Load, value func(limit int) float64) (limits []int) {
	for end := b.now.Add(length); b.now.Before(end); {
		b.now = b.now.Add(250 * time.Millisecond)
		b.Signals[0].Note(rule.Reading{At: b.now, Value: value(b.Limit)})
		limits = append(limits, b.Step(b.now, load(b.Limit)).Limit)
	}
	return limits
}

func full(limit int) rule.Load { return rule.Load{Ceiling: 16, Active: limit, HeadWeight: 1} }

func always[T any](value T) func(int) T { return func(int) T { return value } }

func expectLimits(t *testing.T, got []int, want ...int) {
	t.Helper()
	if got = slices.Compact(got); !slices.Equal(got, want) {
		t.Fatalf("limits: got %v, want %v", got, want)
	}
}

func TestItCutsToTheFloorAndClimbsBackByOne(t *testing.T) {
	b := newBench(0)
	b.Step(b.now, full(16))
	expectLimits(t, b.run(10*time.Second, full, always(99.0)), 16, 8, 4, 2, 1, 0)
	expectLimits(t, b.run(6*time.Second, full, always(0.0)), 1, 2, 3, 4)
}

func TestBelowOneSlotItCutsTheShareOfTheTime(t *testing.T) {
	b := newBench(rule.LeastShare)
	var levels []float64
	for _, value := range []float64{99, 99, 99, 99, 99, 0, 0, 0, 0, 0} {
		b.run(time.Second, always(rule.Load{Ceiling: 16, Active: 1}), always(value))
		levels = append(levels, b.Level())
	}
	if want := []float64{16, 0.3, 0.05, 0.2, 0.8, 1, 2}; !slices.Equal(slices.Compact(levels), want) {
		t.Fatalf("levels: got %v, want %v", levels, want)
	}
}

func TestACutMustShowBeforeTheNext(t *testing.T) {
	b := newBench(1)
	expectLimits(t, b.run(time.Hour, always(full(16)), always(99.0)), 16, 8)
	expectLimits(t, b.run(2*time.Second, always(full(8)), always(99.0)), 8, 4)
}

func TestALimitRisesOnlyIfTheSlotIsWanted(t *testing.T) {
	b := newBench(4)
	b.run(10*time.Second, full, always(99.0))
	b.run(2*time.Second, always(rule.Load{Ceiling: 16, Active: 2}), always(99.0))
	b.Step(b.now, rule.Load{Ceiling: 15}) // A new ceiling makes it forget that the queue was full.
	expectLimits(t, b.run(time.Minute, always(rule.Load{Ceiling: 15, Active: 2}), always(0.0)), 4)
	// Callers that only try never wait.
	expectLimits(t, b.run(time.Minute, always(rule.Load{Ceiling: 15, Active: 4}), always(0.0)), 5)
}

func TestTheLimitThatFailedIsTriedMoreAndMoreRarely(t *testing.T) {
	b := newBench(1)
	limits := b.run(3*time.Minute, full, func(limit int) float64 { return 2 * float64(limit) })
	var tries []int
	for i := 40; i < len(limits); i++ {
		if limits[i] == 5 && limits[i-1] == 4 {
			tries = append(tries, i)
		}
	}
	if len(tries) < 3 || tries[2]-tries[1] <= tries[1]-tries[0] || len(tries) > 8 || slices.Max(limits[40:]) != 5 || slices.Min(limits[40:]) < 3 {
		t.Fatalf("tries at %v in %v", tries, slices.Compact(limits))
	}
}

func TestAHeavyWaiterRunsAloneUnlessTheQueueIsStopped(t *testing.T) {
	for floor, want := range map[float64]int{1: 5, 0: 0} {
		b := newBench(floor)
		b.run(10*time.Second, full, always(99.0))
		expectLimits(t, b.run(time.Second, always(rule.Load{Ceiling: 16, Active: 1, HeadWeight: 5}), always(99.0)), int(floor))
		expectLimits(t, b.run(time.Second, always(rule.Load{Ceiling: 16, HeadWeight: 5}), always(99.0)), want)
		expectLimits(t, b.run(time.Second, always(rule.Load{Ceiling: 16, Active: 5, HeadWeight: 1}), always(99.0)), int(floor))
	}
}

func TestAFailingSignalIsUnhealthy(t *testing.T) {
	b := newBench(1)
	b.Step(b.now, full(16))
	b.Signals[0].Note(rule.Reading{At: b.now.Add(time.Second), Err: errors.New("no answer")})
	if got := b.Step(b.now.Add(time.Second), full(16)); got.Limit != 8 || !strings.Contains(got.Reason, "it failed: no answer") {
		t.Fatalf("got %+v", got)
	}
}

func TestTheConfiguredLimitBoundsTheFloorToo(t *testing.T) {
	b := newBench(4)
	expectLimits(t, b.run(5*time.Second, always(rule.Load{Ceiling: 2, Active: 2}), always(99.0)), 2)
}
