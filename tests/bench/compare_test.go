// Package bench_test measures pgslots against its peers. Run it with "make bench", on a quiet machine.
package bench_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestMain(m *testing.M) {
	h.AsInProduction = true
	h.Main(m)
}

// sample is one figure, from several rounds.
type sample []float64

func (s sample) median() float64 { return slices.Sorted(slices.Values(s))[len(s)/2] }

func (s sample) String() string {
	return fmt.Sprintf("%s (%s to %s)", figure(s.median()), figure(slices.Min(s)), figure(slices.Max(s)))
}

func figure(value float64) string {
	if value >= 100 {
		return fmt.Sprintf("%.0f", value)
	}
	return fmt.Sprintf("%.3g", value)
}

// compare measures two things in alternating rounds, and prints the medians of both and of their ratio, with the spread.
func compare(work, unit string, rounds int, ours, peer func() float64) {
	var a, b, ratios sample
	for round := range rounds {
		if round%2 == 0 {
			a = append(a, ours())
			b = append(b, peer())
		} else {
			b = append(b, peer())
			a = append(a, ours())
		}
		ratios = append(ratios, a[round]/b[round])
	}
	fmt.Printf("| %s | %v against %v %s | %v |\n", work, a, b, unit, ratios)
}

// peakResident is a running process's peak RSS in MB. The figure that wait() gives would include its parent's.
func peakResident(b *testing.B, pid int) (megabytes float64) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	h.Check(b, err)
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	_, err = fmt.Sscan(rest, &megabytes)
	h.Check(b, err)
	return megabytes * 1024 / 1e6
}

// milliseconds gives the mean time of a step, after one run to warm up.
func milliseconds(repeats int, step func()) func() float64 {
	step()
	return func() float64 {
		started := time.Now()
		for range repeats {
			step()
		}
		return time.Since(started).Seconds() * 1000 / float64(repeats)
	}
}
