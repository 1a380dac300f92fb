// Package sqltext puts text into messages of several statements, which cannot have parameters.
package sqltext

import (
	"fmt"
	"strings"
	"unicode"
)

// Literal escapes all ASCII punctuation, so that no encoding or string setting can turn text into SQL. Empty text is NULL.
func Literal(text string) string {
	if text == "" {
		return "NULL"
	}
	var literal strings.Builder
	literal.WriteString("E'")
	for _, c := range text {
		if c == '_' || c > unicode.MaxASCII || unicode.IsLetter(c) || unicode.IsDigit(c) {
			literal.WriteRune(c)
		} else {
			fmt.Fprintf(&literal, `\x%02X`, c)
		}
	}
	return literal.String() + "'"
}
