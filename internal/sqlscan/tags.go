package sqlscan

import (
	"encoding/json"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strings"
)

// The bounds on tags. A longer value is cut, and the rest are left out.
const (
	maxTags     = 32
	maxTagName  = 63
	maxTagValue = 1024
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

var (
	commenterPair = regexp.MustCompile(`(?s)(?:^|,)\s*([\w.%-]+)='((?:[^'\\]|\\.)*)'`)
	colonPair     = regexp.MustCompile(`(?:^|,)\s*([\w.-]+): ?([^,]*)`)
	metabasePair  = regexp.MustCompile(`(\w+): (\S+)`)
)

// addTags keeps the first value of each name.
func (c comments) addTags(tags []Tag, source []byte) []Tag {
	for _, t := range c {
		if t.end-t.start > maxComment {
			continue
		}
		body, isBlock := string(source[t.start+2:t.end]), t.text[0] == '/'
		if isBlock {
			body = body[:len(body)-2]
		}
		for _, tag := range readComment(strings.TrimSpace(body), isBlock) {
			tag.Name = settingName(tag.Name)
			if tag.Name != "" && len(tags) < maxTags && !slices.ContainsFunc(tags, func(other Tag) bool { return other.Name == tag.Name }) {
				tags = append(tags, Tag{tag.Name, strings.Clone(tag.Value[:min(len(tag.Value), maxTagValue)])})
			}
		}
	}
	return tags
}

func readComment(body string, isBlock bool) []Tag {
	if rest, found := strings.CutPrefix(body, "Metabase::"); found {
		return pairs(metabasePair, rest, strings.TrimSpace)
	}
	if rest, found := strings.CutPrefix(body, "Looker Query Context"); found {
		return jsonTags(strings.Trim(rest, " '"))
	}
	if strings.HasPrefix(body, "{") {
		return jsonTags(body)
	}
	// Whichever sign comes first tells the two forms apart.
	switch sign := strings.IndexAny(body, "=:"); {
	case !isBlock || sign < 0:
		return nil
	case body[sign] == '=':
		return pairs(commenterPair, body, unescape)
	}
	return pairs(colonPair, body, strings.TrimSpace)
}

func pairs(pattern *regexp.Regexp, body string, decode func(string) string) (tags []Tag) {
	for _, match := range pattern.FindAllStringSubmatch(body, maxTags) {
		tags = append(tags, Tag{decode(match[1]), decode(match[2])})
	}
	return tags
}

func unescape(text string) string {
	text = strings.ReplaceAll(text, `\'`, `'`)
	if decoded, err := url.PathUnescape(text); err == nil {
		return decoded
	}
	return text
}

// jsonTags takes an object's strings, numbers and booleans.
func jsonTags(body string) (tags []Tag) {
	var object map[string]json.RawMessage
	if json.Unmarshal([]byte(body), &object) != nil {
		return nil
	}
	for _, name := range slices.Sorted(maps.Keys(object)) {
		value := string(object[name])
		if !strings.ContainsAny(value[:1], "{[n") && (value[0] != '"' || json.Unmarshal(object[name], &value) == nil) {
			tags = append(tags, Tag{name, value})
		}
	}
	return tags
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
