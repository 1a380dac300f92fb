package slots_test

import (
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"

	h "github.com/pgslots/pgslots/internal/harness"
)

// FuzzPattern checks that in a binding's pattern * is any text, and that nothing else is special.
func FuzzPattern(f *testing.F) {
	f.Add(`a\*_%`, `a\é_%`)
	f.Add(`_%\`, `ab\`)
	conn := h.NewDB(f).Admin.Conn
	f.Fuzz(func(t *testing.T, pattern, value string) {
		if both := pattern + " " + value; !utf8.ValidString(both) || strings.Contains(both, "\x00") || len(pattern) > 200 {
			return
		}
		model := regexp.MustCompile(`(?s)^` + strings.ReplaceAll(regexp.QuoteMeta(pattern), `\*`, ".*") + `$`)
		for _, value := range []string{value, strings.ReplaceAll(pattern, "*", value)} {
			var matches bool
			h.Check(t, conn.QueryRow(t.Context(), "SELECT $1 LIKE pgslots._like_pattern($2)", value, pattern).Scan(&matches))
			h.Equal(t, "a match of "+value, matches, model.MatchString(value))
		}
	})
}
