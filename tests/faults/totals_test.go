package faults_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// totals count what has been checked, under a heading and by kind.
type totals map[string]map[string]int

func (s totals) add(heading, kind string, count int) {
	if s[heading] == nil {
		s[heading] = map[string]int{}
	}
	s[heading][kind] += count
}

func (s totals) sum(heading string) (sum int) {
	for _, count := range s[heading] {
		sum += count
	}
	return sum
}

func (s totals) String() string {
	var lines []string
	for _, heading := range slices.Sorted(maps.Keys(s)) {
		var parts []string
		for _, kind := range slices.Sorted(maps.Keys(s[heading])) {
			parts = append(parts, fmt.Sprint(kind, " ", s[heading][kind]))
		}
		lines = append(lines, fmt.Sprintf("%s: %d (%s)", heading, s.sum(heading), strings.Join(parts, ", ")))
	}
	return strings.Join(lines, "\n")
}

func (y *history) addTo(s totals) {
	y.mu.Lock()
	defer y.mu.Unlock()
	for _, v := range y.visits {
		if strings.HasSuffix(v.kind, "turns") { // Several of these can share one admission.
			s.add("transactions in turns", v.kind, 1)
		} else {
			s.add("admissions", v.kind, 1)
		}
	}
	for kind, sent := range y.sent {
		s.add("messages", kind, len(sent))
	}
	for name, times := range y.faults {
		s.add("faults", name, times)
	}
	for waiter := range y.waits {
		line, _, _ := strings.Cut(waiter.Line, " ")
		s.add("waiters seen in line", line, 1)
	}
	for _, f := range y.failures {
		s.add("errors at clients", f.Kind, 1)
	}
}
