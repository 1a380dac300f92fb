package proxy

import (
	"encoding/hex"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/pgslots/pgslots/internal/sqlscan"
)

// maxTagNames bounds the different tags of one session.
const maxTagNames = 256

func (s *session) tagSettings(tags []sqlscan.Tag) (settings rows) {
	unicode := s.currentSpelling().isUnicode()
	for _, tag := range tags {
		if s.tagNames[tag.Name] || len(s.tagNames) < maxTagNames {
			s.tagNames[tag.Name] = true
			settings = append(settings, []string{sqlscan.TagPrefix + tag.Name, hex.EncodeToString([]byte(storable(tag.Value, unicode)))})
		}
	}
	return settings
}

// storable writes each byte that the server might reject as %XX. A comment must never be what fails a statement.
func storable(text string, unicode bool) string {
	if !strings.ContainsFunc(text, func(r rune) bool { return r == 0 || r >= utf8.RuneSelf }) {
		return text
	}
	var safe strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		if r != 0 && r < utf8.RuneSelf || unicode && size > 1 {
			safe.WriteString(text[:size])
		} else {
			size = 1
			fmt.Fprintf(&safe, "%%%02X", text[0])
		}
		text = text[size:]
	}
	return safe.String()
}
