package history_test

import (
	"strings"
	"testing"
	"time"
	"unicode"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/ops/history"
)

// FuzzMoment checks that a time is in the past, and means the same in full, in capitals and with more space.
func FuzzMoment(f *testing.F) {
	for _, text := range []string{
		"03:00", "3:15 p.m.", "yesterday at noon", "23:30 today", "Wed 3am CET", "2026-10-25T02:30:15.5+02:00", "1 day 6h ago", "now",
		"2026-03-29", "03:00 America/New_York", "03:00 UTC-5",
	} {
		f.Add(text, uint16(7400))
	}
	berlin, err := time.LoadLocation("Europe/Berlin")
	h.Check(f, err)
	f.Fuzz(func(t *testing.T, text string, hours uint16) {
		now := time.Date(2026, 1, 1, int(hours), 30, 20, 0, berlin)
		period, err := history.ParseMoment(text, now)
		if err != nil {
			return
		}
		if length := period.To.Sub(period.From); period.From.After(now) || length <= 0 || length > 49*time.Hour {
			t.Fatalf("at %s it is %s", now, period)
		}
		variants := []string{" " + strings.ReplaceAll(text, " ", " \t") + "\n"}
		if period.From.Year() >= 0 {
			variants = append(variants, period.From.UTC().Format(time.RFC3339))
		}
		// The name of a zone has its own capitals.
		if zone := period.From.Location().String(); zone == "" || !strings.Contains(text, zone) {
			variants = append(variants, strings.Map(func(c rune) rune {
				if c > unicode.MaxASCII {
					return c
				}
				return unicode.ToUpper(c)
			}, text))
		}
		for _, variant := range variants {
			if again, err := history.ParseMoment(variant, now); err != nil || !again.From.Equal(period.From) {
				t.Errorf("%q gives %s and %v, want %s", variant, again, err, period)
			}
		}
	})
}
