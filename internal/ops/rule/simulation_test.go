package rule_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/pgslots/pgslots/internal/ops/rule"
)

// server shares its cores among the web's load and the running reports. There is always a report waiting.
type server struct {
	cores float64
	// web is how many cores the work outside the queue takes.
	web    float64
	report time.Duration
	// knee keeps the latency flat until the cores are full. Otherwise it grows with every process.
	knee bool

	random *rand.Rand
	now    time.Time
	// work is the processor time that a report running since the start would have had.
	work    float64
	running []job
}

type job struct {
	started time.Time
	done    float64
}

func newServer(cores int, report time.Duration, knee bool) *server {
	return &server{cores: float64(cores), web: float64(cores) / 2, report: report, knee: knee, random: rand.New(rand.NewPCG(1, uint64(cores))), now: time.Unix(1e9, 0)}
}

// p90 is that of a probe, in seconds, beside that many reports.
func (s *server) p90(reports int) float64 {
	perCore := (float64(reports) + s.web) / s.cores
	if s.knee {
		return 0.002 * math.Pow(max(perCore, 1), 2)
	}
	return 0.001 + 0.003*perCore
}

func (s *server) speed(reports int) float64 { return min(s.cores/(float64(reports)+s.web), 1) }

func (s *server) ceiling() int { return 8 * int(s.cores) }

// bestLimit is the highest fixed limit that meets the goal.
func (s *server) bestLimit(goal float64) (limit int) {
	for limit < s.ceiling() && s.p90(limit+1) <= goal {
		limit++
	}
	return limit
}

type outcome struct {
	// p90 is the probe's, and rate the reports' processor time in a second.
	p90, rate, meanLimit float64
	lowest, highest      int
	changes              int
}

// run lets the rule govern for that long. Each step has one probe.
func (s *server) run(r *rule.Rule, length time.Duration) outcome {
	step, stepsToTick := 20*time.Millisecond, 12
	if s.report > time.Minute {
		step, stepsToTick = 50*time.Millisecond, 20
	}
	o := outcome{lowest: math.MaxInt}
	var latencies []float64
	limit, steps := r.Limit, int(length/step)
	for i := range steps {
		s.now, s.work = s.now.Add(step), s.work+step.Seconds()*s.speed(len(s.running))
		s.running = slices.DeleteFunc(s.running, func(j job) bool { return j.done <= s.work })
		for len(s.running) < limit {
			s.running = append(s.running, job{s.now, s.work + s.report.Seconds()*(0.5+s.random.Float64())})
		}
		latency := s.p90(len(s.running)) * s.random.ExpFloat64() / math.Ln10
		latencies = append(latencies, latency)
		r.Signals[0].Note(rule.Reading{At: s.now, Value: latency})
		if i%stepsToTick == 0 {
			load := rule.Load{Ceiling: s.ceiling(), Active: len(s.running), HeadWeight: 1}
			if len(s.running) > 0 {
				load.HolderAge = s.now.Sub(s.running[len(s.running)/2].started)
			}
			if next := r.Step(s.now, load).Limit; next != limit {
				limit, o.changes = next, o.changes+1
			}
		}
		o.rate += float64(len(s.running)) * s.speed(len(s.running)) / float64(steps)
		o.meanLimit, o.lowest, o.highest = o.meanLimit+float64(limit)/float64(steps), min(o.lowest, limit), max(o.highest, limit)
	}
	slices.Sort(latencies)
	o.p90 = latencies[len(latencies)*9/10]
	return o
}

func latencyRule() *rule.Rule {
	return &rule.Rule{Floor: 1, Signals: []*rule.Signal{{Name: "latency", Goal: goal, Percentile: true, Probe: true, Seconds: true}}}
}

// expectNear compares an outcome with what the best fixed limit gives. slack is how far off the mean limit may be.
func expectNear(t *testing.T, s *server, slack float64, o outcome) {
	t.Helper()
	best := s.bestLimit(goal)
	share := o.rate / (float64(best) * s.speed(best))
	report := fmt.Sprintf("best limit %d; mean %.1f, from %d to %d in %d changes; p90 %.2f of the goal; %.2f of the reports",
		best, o.meanLimit, o.lowest, o.highest, o.changes, o.p90/goal, share)
	if t.Log(report); o.p90 > 1.15*goal || share < 0.85 || math.Abs(o.meanLimit-float64(best)) > max(slack*float64(best), 1) {
		t.Error("not near the best fixed limit")
	}
}

const goal = 0.0087

func TestItSettlesNearTheBestFixedLimit(t *testing.T) {
	for report, times := range map[time.Duration][2]time.Duration{
		10 * time.Millisecond: {15 * time.Second, 2 * time.Minute},
		time.Second:           {30 * time.Second, 2 * time.Minute},
		// The reports that were let in at the start crowd each other, and a cut interrupts none.
		5 * time.Minute: {90 * time.Minute, time.Hour},
	} {
		for _, cores := range []int{2, 8, 64} {
			for _, knee := range []bool{false, true} {
				t.Run(fmt.Sprintf("reports of %v, %d cores, knee %t", report, cores, knee), func(t *testing.T) {
					s, r := newServer(cores, report, knee), latencyRule()
					s.run(r, times[0])
					expectNear(t, s, 0.25, s.run(r, times[1]))
				})
			}
		}
	}
}

func TestItFollowsTheLoadWithinFifteenSecondsAndDoesNotSwing(t *testing.T) {
	for _, cores := range []int{2, 8, 64} {
		t.Run(fmt.Sprint(cores, " cores"), func(t *testing.T) {
			s, r := newServer(cores, 100*time.Millisecond, false), latencyRule()
			s.web = 1.6 * s.cores
			s.run(r, 5*time.Minute)
			for _, factor := range []float64{0.5, 2} {
				s.web *= factor
				s.run(r, 15*time.Second)
				expectNear(t, s, 0.33, s.run(r, 10*time.Second))
				o := s.run(r, 2*time.Minute)
				if expectNear(t, s, 0.25, o); float64(o.highest-o.lowest) > max(0.5*o.meanLimit, 2) {
					t.Error("the limit swings")
				}
			}
		})
	}
}
