package sqltext

import (
	"cmp"
	"regexp"
	"strconv"
	"strings"
)

// token matches a quoted text or name, the start of a dollar quote, or a word. A text with escapes can go on in the next line.
var token = regexp.MustCompile(`^(?s:[eE]'(?:[^'\\]|\\.|''|'[ \t\f\v]*(?:--[^\r\n]*)?[\r\n](?:[\s\v]|--[^\r\n]*[\r\n])*')*'|` +
	`'[^']*'|"[^"]*"|\$(?:[A-Za-z_[:^ascii:]][\w[:^ascii:]]*)?\$|[\w[:^ascii:]][\w$[:^ascii:]]*)`)

// WithoutEnding cuts the semicolons, comments and space from the end of a statement, so that it can stand as a subquery.
func WithoutEnding(sql string) string {
	if !strings.Contains(sql, ";") {
		return sql
	}
	end := 0
	for at := 0; at < len(sql); {
		length, counts := next(sql[at:])
		if at += length; counts {
			end = at
		}
	}
	return sql[:end]
}

var parameter = regexp.MustCompile(`(?i)^\$(\d+)(?:\s*::\s*(?:text|varchar)\s*\[\])?`)

// ReplaceParameters puts other SQL in place of the parameters with these numbers, and of any cast of theirs to an array of text.
func ReplaceParameters(sql string, replacements map[int]string) string {
	var replaced strings.Builder
	for sql != "" {
		length, _ := next(sql)
		part := sql[:length]
		if use := parameter.FindStringSubmatch(sql); use != nil {
			number, _ := strconv.Atoi(use[1])
			part, length = cmp.Or(replacements[number], use[0]), len(use[0])
		}
		replaced.WriteString(part)
		sql = sql[length:]
	}
	return replaced.String()
}

// next measures what starts the text, and says whether it is part of a statement.
func next(text string) (length int, counts bool) {
	switch {
	case strings.ContainsRune("; \t\r\n\f\v", rune(text[0])):
		return 1, false
	case strings.HasPrefix(text, "--"):
		if end := strings.IndexAny(text, "\r\n"); end >= 0 {
			return end, false
		}
		return len(text), false
	case strings.HasPrefix(text, "/*"):
		return blockComment(text)
	}
	word := token.FindString(text)
	if !strings.HasPrefix(word, "$") {
		return max(len(word), 1), true
	}
	_, rest, _ := strings.Cut(text[len(word):], word)
	return len(text) - len(rest), true
}

// blockComment leaves one that is never closed for the server to refuse.
func blockComment(text string) (length int, counts bool) {
	for at, depth := 0, 0; at+1 < len(text); at++ {
		switch text[at : at+2] {
		case "/*":
			at, depth = at+1, depth+1
		case "*/":
			if at, depth = at+1, depth-1; depth == 0 {
				return at + 1, false
			}
		}
	}
	return len(text), true
}
