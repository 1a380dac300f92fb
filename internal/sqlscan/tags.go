package sqlscan

import (
	"encoding/json"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"
)

// The bounds on tags. A longer value is cut, and the rest are left out.
const (
	MaxTags     = 32
	maxTagName  = 63
	MaxTagValue = 1024
	maxComment  = 16 << 10
	// endComments is how many comments are read at each end of a statement, where tools put theirs.
	endComments = 4
)

// Tag is what a tool says in a comment about who is asking. Its name can be part of a setting's.
type Tag struct{ Name, Value string }

// comments keeps the first few and the last few.
type comments []token

func (c *comments) add(t token) {
	if len(*c) == 2*endComments {
		*c = slices.Delete(*c, endComments, endComments+1)
	}
	*c = append(*c, t)
}

var metabasePair = regexp.MustCompile(`(\w+): (\S+)`)

// addTags keeps the first value of each name.
func (c comments) addTags(tags []Tag, source []byte) []Tag {
	for _, t := range c {
		if tags = slices.Grow(tags, 4); t.end-t.start > maxComment {
			continue
		}
		body, isBlock := string(source[t.start+2:t.end]), t.text[0] == '/'
		if isBlock {
			body = body[:len(body)-2]
		}
		readComment(strings.TrimSpace(body), isBlock, func(name, value string) {
			if name = settingName(name); name == "" || len(tags) == MaxTags || slices.ContainsFunc(tags, func(other Tag) bool { return other.Name == name }) {
				return
			}
			if len(body) > MaxTagValue {
				name, value = strings.Clone(name), strings.Clone(value[:min(len(value), MaxTagValue)])
			}
			tags = append(tags, Tag{name, value})
		})
	}
	return tags
}

func readComment(body string, isBlock bool, add func(name, value string)) {
	// Whichever sign comes first tells the last two forms apart.
	switch sign := strings.IndexAny(body, "=:"); {
	case strings.HasPrefix(body, "Metabase::"):
		for _, match := range metabasePair.FindAllStringSubmatch(body, MaxTags) {
			add(match[1], match[2])
		}
	case strings.HasPrefix(body, "Looker Query Context"):
		readJSON(strings.Trim(strings.TrimPrefix(body, "Looker Query Context"), " '"), add)
	case strings.HasPrefix(body, "{"):
		readJSON(body, add)
	case !isBlock || sign < 0:
	case body[sign] == '=':
		readCommenter(body, add)
	default:
		for pair := range strings.SplitSeq(body, ",") {
			if name, value, found := strings.Cut(strings.TrimSpace(pair), ":"); found && isTagName(name) {
				add(name, strings.TrimSpace(value))
			}
		}
	}
}

// readCommenter takes name='value' pairs. Some applications tag every statement, and a regular expression took a tenth of
// the proxy's time.
func readCommenter(body string, add func(name, value string)) {
	for more := true; more; _, body, more = strings.Cut(body, ",") {
		body = strings.TrimSpace(body)
		name := body[:span(body, 0, isTagByte)]
		value, quoted := strings.CutPrefix(body[len(name):], "='")
		end := 0
		for ; quoted && end < len(value) && value[end] != '\''; end++ {
			if value[end] == '\\' {
				end++
			}
		}
		if quoted && end < len(value) {
			add(unescape(name), unescape(value[:end]))
			body = value[end:]
		}
	}
}

func isTagByte(c byte) bool {
	return c < utf8.RuneSelf && isLetter(c|' ') || isDigit(c) || c == '_' || c == '.' || c == '-' || c == '%'
}

func isTagName(name string) bool { return span(name, 0, isTagByte) == len(name) }

func unescape(text string) string {
	if !strings.ContainsAny(text, `\%`) {
		return text
	}
	text = strings.ReplaceAll(text, `\'`, `'`)
	if decoded, err := url.PathUnescape(text); err == nil {
		return decoded
	}
	return text
}

// readJSON takes an object's strings, numbers and booleans.
func readJSON(body string, add func(name, value string)) {
	var object map[string]json.RawMessage
	if json.Unmarshal([]byte(body), &object) != nil {
		return
	}
	for _, name := range slices.Sorted(maps.Keys(object)) {
		value := string(object[name])
		if !strings.ContainsAny(value[:1], "{[n") && (value[0] != '"' || json.Unmarshal(object[name], &value) == nil) {
			add(name, value)
		}
	}
}

// settingName is empty for a name that the server would not take.
func settingName(name string) string {
	if name == "" || len(name) > maxTagName || isDigit(name[0]) {
		return ""
	}
	return strings.Map(func(r rune) rune {
		if 'a' <= r && r <= 'z' || '0' <= r && r <= '9' {
			return r
		}
		return '_'
	}, strings.ToLower(name))
}
