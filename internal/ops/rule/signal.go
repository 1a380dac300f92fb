package rule

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"time"
)

const (
	// memory is how far back a signal is judged, unless that leaves fewer than enoughReadings.
	memory         = 5 * time.Second
	enoughReadings = 30
	fewestReadings = 10
)

// tail is the share of a percentile's readings that may be above the goal.
type tail float64

const (
	goalTail tail = 0.1
	// Where processors are short, a quick statement is either on time or a whole time slice late. A probe, which mostly sleeps,
	// is then late about half as often as real work.
	probeTail = goalTail / 2
)

// Signal is something that must stay below its goal.
type Signal struct {
	Name string
	Goal float64
	// Percentile judges the 90th percentile of the readings, and not the latest.
	Percentile bool
	// Probe says that the readings only stand for the work whose percentile matters.
	Probe bool
	// Seconds says that the values are durations.
	Seconds bool

	readings []Reading
}

// Reading is a signal's value, or why it has none.
type Reading struct {
	At    time.Time
	Value float64
	Err   error
}

// Note adds a reading. They must come in order.
func (s *Signal) Note(reading Reading) {
	if reading.Err != nil {
		reading.Value = math.Inf(1)
	}
	s.readings = append(s.readings, reading)
	for len(s.readings) > enoughReadings && reading.At.Sub(s.readings[0].At) > memory {
		s.readings = s.readings[1:]
	}
}

// Health is ordered from best to worst.
type Health int

// A signal is Unsure while its readings are too few, or too close to the goal, to tell.
const (
	Healthy Health = iota
	Unsure
	Unhealthy
)

// Verdict is what a signal's readings say.
type Verdict struct {
	Health Health
	// Value is NaN with no reading, and infinite if the signal fails.
	Value float64
	// pressure is the value as a share of the goal.
	pressure float64
	// turning says that the value is on its way to the goal, from either side, so that the last change is still at work.
	turning bool
	signal  *Signal
	err     error
	// stricter is the 95th percentile, if the probe is held to that.
	stricter float64
}

// Judge weighs the readings from that time on.
func (s *Signal) Judge(since time.Time) Verdict {
	first, _ := slices.BinarySearchFunc(s.readings, since, func(r Reading, t time.Time) int { return r.At.Compare(t) })
	readings := s.readings[first:]
	if len(readings) == 0 {
		return Verdict{Health: Unsure, Value: math.NaN(), signal: s}
	}
	earliest, latest := readings[0], readings[len(readings)-1]
	v := Verdict{Value: latest.Value, signal: s, err: latest.Err}
	switch {
	case s.Percentile && latest.Err == nil:
		return s.judgePercentile(readings)
	case latest.Value >= s.Goal:
		v.Health, v.turning = Unhealthy, earliest.Err == nil && s.Goal > 0 && latest.Value < 0.9*earliest.Value
	default:
		v.turning = s.Goal > 0 && latest.Value > s.Goal/2 && latest.Value > 1.1*earliest.Value
	}
	switch {
	case s.Goal > 0:
		v.pressure = v.Value / s.Goal
	case v.Health == Unhealthy:
		v.pressure = math.Inf(1)
	}
	return v
}

func (s *Signal) judgePercentile(readings []Reading) Verdict {
	values := make([]float64, len(readings))
	for i, r := range readings {
		values[i] = r.Value
	}
	slices.Sort(values)
	isFull := len(readings) == len(s.readings) && len(readings) >= enoughReadings
	v, allowed := Verdict{Value: goalTail.start(values), signal: s}, goalTail
	// Three in four are hardly slower than the quickest, so the rest are late.
	if quickest := values[0]; s.Probe && tail(0.25).start(values)-quickest < (s.Goal-quickest)/4 {
		allowed, v.stricter = probeTail, probeTail.start(values)
	}
	v.Health, v.pressure = allowed.judge(values, s.Goal, isFull), allowed.start(values)/s.Goal
	return v
}

func (t tail) start(sorted []float64) float64 {
	return sorted[int(math.Ceil(float64(len(sorted))*float64(1-t)))-1]
}

// judge gives a verdict only if chance could hardly have put so many values in the tail, or so few. Once they are full, so that
// waiting would bring no more, it errs on the side of the goal.
func (t tail) judge(sorted []float64, goal float64, isFull bool) Health {
	within, _ := slices.BinarySearch(sorted, goal)
	count, over := float64(len(sorted)), float64(len(sorted)-within)
	chance := 2 * math.Sqrt(count*float64(t*(1-t)))
	switch excess := over - count*float64(t); {
	case over >= 3 && (excess > chance || isFull && excess > chance/2):
		return Unhealthy
	case excess < -chance || over == 0 && len(sorted) >= fewestReadings:
		return Healthy
	}
	return Unsure
}

func (s *Signal) format(value float64) string {
	if !s.Seconds || math.IsInf(value, 0) {
		return strconv.FormatFloat(value, 'g', 6, 64)
	}
	d := time.Duration(value * float64(time.Second))
	if d > time.Second {
		return d.Round(100 * time.Millisecond).String()
	}
	return d.Round(10 * time.Microsecond).String()
}

func (v Verdict) String() string {
	if v.err != nil {
		return fmt.Sprintf("%s failed: %v", v.signal.Name, v.err)
	}
	value := v.signal.format(v.Value)
	if v.stricter > 0 {
		value += ", and " + v.signal.format(v.stricter) + " at the 95th percentile"
	}
	return fmt.Sprintf("%s is %s, against a goal of %s", v.signal.Name, value, v.signal.format(v.signal.Goal))
}
