package quantity_test

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/pgslots/pgslots/internal/display"
	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/quantity"
	"github.com/pgslots/pgslots/pgslots"
)

func TestMain(m *testing.M) { h.Main(m) }

// fuzz checks that a text which is accepted gives the same value in capitals, with space around it, and as check writes it.
func fuzz[V comparable](f *testing.F, read func(what, text string) (V, error), check func(*testing.T, string, V) string, seeds ...string) {
	for _, text := range seeds {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		value, err := read("it", text)
		if err != nil {
			return
		}
		capitals := strings.Map(func(c rune) rune {
			if c > unicode.MaxASCII {
				return c
			}
			return unicode.ToUpper(c)
		}, text)
		for _, variant := range []string{capitals, " " + text + "\r\n", check(t, text, value)} {
			again, err := read("it", variant)
			if err != nil {
				t.Fatalf("%q is %v, but %q is refused: %v", text, value, variant, err)
			}
			h.Equal(t, strconv.Quote(variant), again, value)
		}
	})
}

func FuzzCount(f *testing.F) {
	fuzz(f, quantity.Count, func(_ *testing.T, _ string, count int) string { return strconv.Itoa(count) }, "5", "none", "+007", "2147483648")
}

func FuzzSize(f *testing.F) {
	fuzz(f, quantity.Size, func(t *testing.T, _ string, size int64) string {
		h.Equal(t, "negative", size < 0, false)
		return fmt.Sprint(size)
	}, "32MiB", "1.5 gb", "1,5MB", "9007199254740993", "8EiB")
}

func FuzzRate(f *testing.F) {
	fuzz(f, quantity.Rate, func(t *testing.T, _ string, rate float64) string {
		h.Equal(t, "above 0, or none", rate > 0 || rate == pgslots.Unlimited, true)
		return display.Rate(rate)
	}, "10", "600 / min", "0.1/h", "none", "1e308", "5e-324/h")
}

func FuzzSpan(f *testing.F) {
	read := func(_, text string) (time.Duration, error) { return quantity.Span(text) }
	fuzz(f, read, func(t *testing.T, text string, span time.Duration) string {
		if want, err := time.ParseDuration(text); err == nil {
			h.Equal(t, "as Go reads it", span, want)
		}
		return span.String()
	}, "500ms", "5 min", "1h30m", "2 days", "1.5w", "1 hour 3 seconds", "-1us")
}

func FuzzDuration(f *testing.F) {
	conn := h.Connect(f, h.Server.DSN).Conn
	read := func(what, text string) (time.Duration, error) {
		return quantity.Duration(context.Background(), conn, what, text)
	}
	fuzz(f, read, func(_ *testing.T, _ string, d time.Duration) string {
		if d < 0 { // No setting is negative, so none is shown.
			return fmt.Sprint(d.Microseconds(), "us")
		}
		return display.Timeout(d)
	}, "30s", "5min", "1h30m", "1.5 days", "none", "0", "30", "1,5h", "00:01:30", "250us", "1h 0.5s", "PT5M")
}
