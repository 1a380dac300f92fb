package advice

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

const (
	// busyShare is how much of the processors the slow statements may keep. Quick ones then find one free.
	busyShare = 0.75
	// A limit that is not meant to bind has room for twice the peak, and for at least calmLimit.
	calmLimit = 4
	// largestLimit is the most that a governor takes.
	largestLimit = 1000
	// leastGoal is above the noise of a network.
	leastGoal = 5 * time.Millisecond
	// enoughProbes give a median.
	enoughProbes = 10
)

func percentile[T any](values []T, percent int, compare func(a, b T) int) T {
	return slices.SortedFunc(slices.Values(values), compare)[(len(values)-1)*percent/100]
}

// slowShapes has the costliest first.
func (r *role) slowShapes() []*shape {
	slow := slices.DeleteFunc(slices.Collect(maps.Values(r.shapes)), func(s *shape) bool { return !s.isSlow() })
	slices.SortFunc(slow, func(a, b *shape) int { return cmp.Or(cmp.Compare(b.took, a.took), cmp.Compare(a.outline, b.outline)) })
	return slow
}

// slowerThan stays below the time of the costliest shape once the limit has sped that up, or it would pass as quick again.
func slowerThan(costliest *shape) time.Duration {
	return min(slowTime, (costliest.alone / time.Duration(2*costliest.slow)).Truncate(5*time.Millisecond))
}

// typicalCrowd is there if the role crowded the server for a tenth of the time.
func (w *watch) typicalCrowd(r *role) (typical crowd, found bool) {
	if len(r.crowds) <= w.speeds/10 {
		return crowd{}, false
	}
	return percentile(r.crowds, 50, func(a, b crowd) int { return cmp.Compare(a.worth(), b.worth()) }), true
}

func (w *watch) limit(r *role) int {
	limit := max(2*r.peak, calmLimit)
	if c, crowded := w.typicalCrowd(r); crowded {
		limit = max(int(busyShare*c.worth()), 1)
	}
	return min(limit, largestLimit)
}

// goal gives the probe's usual time while little runs, or else its best, and a goal well above it. A healthy server meets that as it is.
func (w *watch) goal() (calm, goal time.Duration) {
	byTime := func(a, b probe) int { return cmp.Compare(a.took, b.took) }
	quiet := slices.DeleteFunc(slices.Clone(w.probes), func(p probe) bool { return p.running > 1 })
	if calm = percentile(w.probes, 0, byTime).took; len(quiet) >= enoughProbes {
		calm = percentile(quiet, 50, byTime).took
	}
	goal = max(4*calm, leastGoal)
	if !slices.ContainsFunc(slices.Collect(maps.Values(w.roles)), func(r *role) bool { _, crowded := w.typicalCrowd(r); return crowded }) {
		goal = max(goal, 2*percentile(w.probes, 90, byTime).took)
	}
	return calm, goal.Round(time.Millisecond)
}

// keySetting is the one most likely to name tenants or users, or empty.
func (r *role) keySetting() (setting string) {
	for _, name := range slices.Sorted(maps.Keys(r.keys)) {
		if name != "application_name" && len(r.keys[name]) > max(len(r.keys[setting]), 1) {
			setting = name
		}
	}
	// Two programs, such as a site and its workers, are no tenants.
	if names := slices.Collect(maps.Keys(r.keys["application_name"])); setting == "" &&
		(len(names) > 2 || len(names) == 2 && namesWho.MatchString(names[0]) && namesWho.MatchString(names[1])) {
		return "application_name"
	}
	return setting
}
