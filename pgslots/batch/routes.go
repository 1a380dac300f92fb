package batch

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// routes finds a destination's handler, among names and patterns.
type routes struct {
	handlers map[string]Handler
	// patterns has the longest first.
	patterns []pattern
}

type pattern struct {
	key string
	*regexp.Regexp
}

func isPattern(key string) bool { return strings.Contains(key, "*") }

func newRoutes(handlers map[string]Handler) routes {
	r := routes{handlers: maps.Clone(handlers)}
	for key := range handlers {
		// A key that is no valid text matches no name, and the server says so.
		if matcher, err := regexp.Compile("(?s)^" + strings.ReplaceAll(regexp.QuoteMeta(key), `\*`, ".*") + "$"); err == nil && isPattern(key) {
			r.patterns = append(r.patterns, pattern{key, matcher})
		}
	}
	slices.SortFunc(r.patterns, func(a, b pattern) int { return cmp.Or(len(b.key)-len(a.key), cmp.Compare(a.key, b.key)) })
	return r
}

func (r routes) handler(destination string) Handler {
	if handler, ok := r.handlers[destination]; ok {
		return handler
	}
	return r.handlers[r.patterns[slices.IndexFunc(r.patterns, func(p pattern) bool { return p.MatchString(destination) })].key]
}

// without is what to claim from while some destinations are left alone. A claim from nothing still shows its worker to be alive.
func without(keys, resting []string) []string {
	if len(resting) == 0 {
		return keys
	}
	left := slices.DeleteFunc(slices.Clone(keys), func(key string) bool { return slices.Contains(resting, key) })
	if len(left) == 0 || slices.ContainsFunc(left, isPattern) {
		for _, destination := range resting {
			left = append(left, "!"+destination)
		}
	}
	return left
}
