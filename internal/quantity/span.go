package quantity

import (
	"regexp"
	"strconv"
	"strings"
	"time"
)

var (
	spelledUnit = regexp.MustCompile(`\s*(ms|[smhdw])(ec(ond)?s?|in(ute)?s?|(ou)?rs?|ays?|eeks?)?\s*`)
	longUnit    = regexp.MustCompile(`[0-9.]+[dw]`)
)

// Span reads a duration with no server to ask: 500ms, 5 min, 1h30m, 2 days, 1w. A day is 24 hours.
func Span(text string) (time.Duration, error) {
	text = spelledUnit.ReplaceAllString(strings.ToLower(strings.TrimSpace(text)), "$1")
	return time.ParseDuration(longUnit.ReplaceAllStringFunc(text, func(part string) string {
		count, err := strconv.ParseFloat(part[:len(part)-1], 64)
		if err != nil {
			return part
		}
		return strconv.FormatFloat(count*map[byte]float64{'d': 24, 'w': 7 * 24}[part[len(part)-1]], 'f', -1, 64) + "h"
	}))
}
