package proxy

import (
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/pgslots/proxy/internal/sqlscan"
)

// maxTagNames bounds the different tags of one session.
const maxTagNames = 256

func (s *session) tagSettings(tags []sqlscan.Tag) (settings rows) {
	for _, tag := range tags {
		if s.tagNames[tag.Name] || len(s.tagNames) < maxTagNames {
			s.tagNames[tag.Name] = true
			settings = append(settings, []string{admit.TagPrefix + tag.Name, s.storable(tag.Value)})
		}
	}
	return settings
}

// storable writes each byte that the server might reject as %XX. A comment must never be what fails a statement.
func (s *session) storable(text string) string {
	s.mu.Lock()
	unicode := s.dialect.clientUTF8 && s.dialect.serverUTF8
	s.mu.Unlock()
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
