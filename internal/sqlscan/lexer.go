package sqlscan

import (
	"bytes"
	"iter"
	"strings"
)

type tokenKind uint8

const (
	word tokenKind = iota + 1
	quotedName
	// literal is a string, a number or a parameter.
	literal
	symbol
	comment
	// doubtful is text whose end the server may see elsewhere, or not at all.
	doubtful
)

type token struct {
	kind tokenKind
	// text is in lower case, apart from a quoted name's, which has no quotes.
	text       string
	start, end int
}

// is never matches a quoted name, which cannot be a keyword.
func (t token) is(text string) bool { return t.kind != quotedName && t.text == text }

func (t token) isName() bool { return t.kind == word || t.kind == quotedName }

// lexer ends tokens where PostgreSQL does. General SQL lexers do not nest comments, and guess at backslashes.
type lexer struct {
	source []byte
	lower  string
	// backslashes says that they escape in every string: standard_conforming_strings is off.
	backslashes bool
	at          int
	previous    tokenKind
	// escaping says that the last token was a string in which they do, which the next may continue.
	escaping bool
}

func newLexer(source []byte, backslashes bool) lexer {
	var lower strings.Builder
	lower.Grow(len(source))
	for _, c := range source {
		if 'A' <= c && c <= 'Z' {
			c += 'a' - 'A'
		}
		lower.WriteByte(c)
	}
	return lexer{source: source, lower: lower.String(), backslashes: backslashes}
}

func (l *lexer) next() (t token, found bool) {
	for l.at < len(l.lower) && l.lower[l.at] <= ' ' {
		l.at++
	}
	if l.at == len(l.lower) {
		return t, false
	}
	kind, length := l.measure(l.lower[l.at:])
	t = token{kind: kind, text: l.lower[l.at : l.at+length], start: l.at, end: l.at + length}
	if kind == quotedName {
		t.text = string(bytes.ReplaceAll(l.source[t.start+1:t.end-1], []byte(`""`), []byte(`"`)))
	}
	if l.at = t.end; kind != comment {
		l.previous, l.escaping = kind, strings.HasPrefix(l.lower[t.start:], "e'") || l.escaping && l.lower[t.start] == '\''
	}
	return t, true
}

// Tokens gives where each token but a comment starts and ends.
func Tokens(sql string) iter.Seq2[int, int] {
	return func(yield func(start, end int) bool) {
		l := newLexer([]byte(sql), false)
		for t, found := l.next(); found; t, found = l.next() {
			if t.kind != comment && !yield(t.start, t.end) {
				return
			}
		}
	}
}

func (l *lexer) measure(rest string) (tokenKind, int) {
	switch c := rest[0]; {
	case strings.HasPrefix(rest, "--"):
		return comment, span(rest, 2, func(c byte) bool { return c != '\n' && c != '\r' })
	case strings.HasPrefix(rest, "/*"):
		return measureComment(rest)
	case c == '"':
		return measureQuoted(rest, 0, quotedName, false)
	case strings.HasPrefix(rest, "e'"):
		return measureQuoted(rest, 1, literal, true)
	case c == '\'':
		kind, length := measureQuoted(rest, 0, literal, l.backslashes || l.escaping)
		if l.previous == literal && strings.Contains(rest[:length], `\`) {
			return doubtful, length // It may continue a string in which backslashes escape.
		}
		return kind, length
	case c == '$':
		return measureDollar(l.source[l.at:], rest)
	case isDigit(c):
		return literal, measureNumber(rest)
	case isLetter(c):
		return word, span(rest, 1, func(c byte) bool { return isLetter(c) || isDigit(c) || c == '$' })
	}
	return symbol, 1
}

func isDigit(c byte) bool  { return '0' <= c && c <= '9' }
func isLetter(c byte) bool { return 'a' <= c && c <= 'z' || c == '_' || c >= 0x80 }

// span gives the end of the run of bytes that starts at from.
func span(text string, from int, belongs func(byte) bool) int {
	for from < len(text) && belongs(text[from]) {
		from++
	}
	return from
}

// measureNumber takes no other letters, since PostgreSQL 14 lets a keyword follow a number directly.
func measureNumber(text string) int {
	if len(text) > 2 && text[0] == '0' && strings.IndexByte("xob", text[1]) >= 0 && (text[1] == 'x' || isDigit(text[2])) {
		return span(text, 2, func(c byte) bool { return isDigit(c) || c == '_' || 'a' <= c && c <= 'f' })
	}
	length := span(text, 1, func(c byte) bool { return isDigit(c) || c == '.' || c == '_' })
	if exponent, found := strings.CutPrefix(text[length:], "e"); found {
		if digits := strings.TrimLeft(exponent[:min(len(exponent), 2)], "+-"); digits != "" && isDigit(digits[0]) {
			return span(text, length+2, isDigit)
		}
	}
	return length
}

func measureComment(text string) (tokenKind, int) {
	depth := 0
	for i := 0; i+1 < len(text); i++ {
		switch text[i : i+2] {
		case "/*":
			depth, i = depth+1, i+1
		case "*/":
			if depth, i = depth-1, i+1; depth == 0 {
				return comment, i + 1
			}
		}
	}
	return doubtful, len(text)
}

func measureQuoted(text string, opening int, kind tokenKind, backslashes bool) (tokenKind, int) {
	quote := text[opening]
	for i := opening + 1; i < len(text); i++ {
		switch {
		case backslashes && text[i] == '\\':
			if text[i-1] >= 0x80 {
				kind = doubtful // In Shift JIS and its kin this is the second half of a character.
			}
			i++
		case text[i] == quote && i+1 < len(text) && text[i+1] == quote:
			i++
		case text[i] == quote:
			return kind, i + 1
		}
	}
	return doubtful, len(text)
}

// measureDollar takes a parameter, or a string between dollar tags, whose letter case counts.
func measureDollar(source []byte, lower string) (tokenKind, int) {
	if length := span(lower, 1, isDigit); length > 1 {
		return literal, length
	}
	tag := span(lower, 1, func(c byte) bool { return isLetter(c) || isDigit(c) }) + 1
	if tag > len(lower) || lower[tag-1] != '$' {
		return doubtful, 1
	}
	inside := bytes.Index(source[tag:], source[:tag])
	if inside < 0 {
		return doubtful, len(lower)
	}
	return literal, inside + 2*tag
}
