package rule_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/pgslots/pgslots/internal/ops/rule"
)

// twoCores is fitted to the benchmark's shop. A point select is on time, or waits for a time slice.
type twoCores struct{ *rand.Rand }

const (
	onTime = 0.0003
	// websLuck is how much more often than the probe the web is late.
	websLuck = 1.8
)

func lateness(reports int) (chance, mean float64) {
	return 0.03 + 0.02*float64(reports), 0.0015 + 0.00025*float64(reports)
}

func (s twoCores) probe(reports int) float64 {
	if chance, mean := lateness(reports); s.Float64() < chance {
		return onTime + mean*s.ExpFloat64()
	}
	return onTime
}

func webOver(goal float64, reports int) float64 {
	chance, mean := lateness(reports)
	return websLuck * chance * math.Exp(-(goal-onTime)/mean)
}

// finished is the reports in a second.
func finished(reports int) float64 {
	return min(24*float64(reports), 40+3*float64(reports), 50+0.75*float64(reports))
}

func TestTheWebMeetsTheGoalThoughTheProbeIsLateLessOften(t *testing.T) {
	for _, goal := range []float64{0.002, 0.00265, 0.004, 0.006} {
		best := 1
		for webOver(goal, best+1) <= 0.1 {
			best++
		}
		const runs, settling, steps = 10, 15 * 50, 60 * 50
		var over, done, worst, mean float64
		for seed := range uint64(runs) {
			s, r, now := twoCores{rand.New(rand.NewPCG(seed, 0))}, latencyRule(), time.Unix(1e9, 0)
			r.Signals[0].Goal = goal
			var overInRun float64
			for i := range settling + steps {
				if now = now.Add(20 * time.Millisecond); i%12 == 0 {
					r.Step(now, rule.Load{Ceiling: 16, Active: r.Limit, HeadWeight: 1})
				}
				r.Signals[0].Note(rule.Reading{At: now, Value: s.probe(r.Limit)})
				if i >= settling {
					overInRun += webOver(goal, r.Limit) / steps
					done += finished(r.Limit) / finished(best) / steps / runs
					mean += float64(r.Limit) / steps / runs
				}
			}
			over, worst = over+overInRun/runs, max(worst, overInRun)
		}
		t.Logf("goal %v: best limit %d, mean %.1f; %.3f of the web is over the goal, %.3f in the worst run; %.2f of the reports", goal, best, mean, over, worst, done)
		if over > 0.1 || done < 0.9 {
			t.Error("not near the best fixed limit")
		}
	}
}

// One client runs one transaction after another, and while it does, a third of the web's requests are over the goal.
func TestOneClientInALoopIsPacedAndGoesOn(t *testing.T) {
	for _, length := range []time.Duration{10 * time.Millisecond, 300 * time.Millisecond, 2 * time.Second} {
		t.Run(fmt.Sprint("transactions of ", length), func(t *testing.T) {
			const step, settling, steps = 10 * time.Millisecond, 3000, 18000
			random, r, now := rand.New(rand.NewPCG(1, 2)), latencyRule(), time.Unix(1e9, 0)
			r.Floor, r.Signals[0].Probe = rule.LeastShare, false
			var pacer rule.Pacer
			var busyUntil time.Time
			var busy float64
			for i := range settling + steps {
				now = now.Add(step)
				if open, _ := pacer.Step(now, !now.Before(busyUntil)); open && !now.Before(busyUntil) {
					busyUntil = now.Add(length)
				}
				load, latency := rule.Load{Ceiling: 16, HeadWeight: 1, Cycle: pacer.Cycle()}, goal/10
				if now.Before(busyUntil) {
					if load.Active, load.HeadWeight = 1, 0; random.IntN(3) == 0 {
						latency = goal * (1 + random.ExpFloat64()/2)
					}
				}
				if i%2 == 0 {
					r.Signals[0].Note(rule.Reading{At: now, Value: latency})
				}
				if i%25 == 0 {
					pacer.Share = r.Step(now, load).Share
				}
				if i >= settling {
					busy += float64(load.Active) / steps
				}
			}
			if t.Logf("it runs for %.2f of the time, and 0.3 would just meet the goal", busy); busy > 0.3 || busy < 0.15 {
				t.Error("not near the best share")
			}
		})
	}
}

func TestARestMatchesTheWorkBeforeItButOutlastsNoCaller(t *testing.T) {
	for _, c := range []struct {
		pacer      rule.Pacer
		work, rest time.Duration
	}{
		{rule.Pacer{Share: 0.2}, time.Second, 4 * time.Second},
		{rule.Pacer{Share: 0.2}, time.Hour, 10 * time.Second},
		{rule.Pacer{Share: 0.2, Timeout: time.Second}, time.Second, time.Second / 2},
	} {
		start := time.Unix(1e9, 0)
		c.pacer.Step(start, false)
		open, rest := c.pacer.Step(start.Add(c.work), true)
		reopened, _ := c.pacer.Step(start.Add(c.work+rest), true)
		if open || rest != c.rest || !reopened {
			t.Errorf("%+v: open %t, a rest of %v, open after it %t", c, open, rest, reopened)
		}
	}
}
