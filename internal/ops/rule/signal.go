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
	// tail is the share of a percentile's readings that may be above the goal.
	tail = 0.1
)

// Signal is something that must stay below its goal.
type Signal struct {
	Name string
	Goal float64
	// Percentile judges the 90th percentile of the readings, and not the latest.
	Percentile bool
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
		v.Value, v.Health = s.judgeTail(readings)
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

// judgeTail gives a verdict only if chance could hardly have put so many readings above the goal, or so few.
func (s *Signal) judgeTail(readings []Reading) (float64, Health) {
	values, above := make([]float64, len(readings)), 0.0
	for i, r := range readings {
		if values[i] = r.Value; r.Value > s.Goal {
			above++
		}
	}
	slices.Sort(values)
	count := float64(len(values))
	percentile := values[int(math.Ceil(count*(1-tail)))-1]
	chance := 2 * math.Sqrt(count*tail*(1-tail))
	// Once waiting would bring no more readings, it errs on the side of the goal.
	isFull := len(readings) == len(s.readings) && len(readings) >= enoughReadings
	switch excess := above - count*tail; {
	case above >= 3 && (excess > chance || isFull && excess > chance/2):
		return percentile, Unhealthy
	case excess < -chance || above == 0 && len(readings) >= fewestReadings:
		return percentile, Healthy
	}
	return percentile, Unsure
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
	return fmt.Sprintf("%s is %s, against a goal of %s", v.signal.Name, v.signal.format(v.Value), v.signal.format(v.signal.Goal))
}
