package sqltext

import (
	"cmp"
	"regexp"
	"strconv"
	"strings"

	"github.com/pgslots/pgslots/internal/sqlscan"
)

// WithoutEnding cuts the semicolons, comments and space from the end of a statement, so that it can stand as a subquery.
func WithoutEnding(sql string) string {
	if !strings.Contains(sql, ";") {
		return sql
	}
	last := 0
	for start, end := range sqlscan.Tokens(sql) {
		if sql[start] != ';' {
			last = end
		}
	}
	return sql[:last]
}

var parameter = regexp.MustCompile(`(?i)^\$(\d+)(?:\s*::\s*(?:text|varchar)\s*\[\])?`)

// ReplaceParameters puts other SQL in place of the parameters with these numbers, and of any cast of theirs to an array of text.
func ReplaceParameters(sql string, replacements map[int]string) string {
	var replaced strings.Builder
	copied := 0
	for start := range sqlscan.Tokens(sql) {
		if use := parameter.FindStringSubmatch(sql[start:]); use != nil {
			number, _ := strconv.Atoi(use[1])
			replaced.WriteString(sql[copied:start] + cmp.Or(replacements[number], use[0]))
			copied = start + len(use[0])
		}
	}
	return replaced.String() + sql[copied:]
}
