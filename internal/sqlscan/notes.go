package sqlscan

import (
	"strconv"
	"strings"
)

// The proxy has no connection of its own. What the doctor needs to know, it leaves in comments, which pg_stat_activity shows.

// QuickNote is a line in the wait of a statement that the proxy has no reason to think slow.
const QuickNote = "-- Not known to be slow."

// ConditionNote starts the release of a slot to which a binding with that condition has led.
func ConditionNote(setting, pattern string) string {
	return "-- when " + strconv.QuoteToASCII(setting+"="+pattern) + "\n"
}

// TagPrefix makes a tag's name that of its setting.
const TagPrefix = "pgslots.tag."

// Tag gives the value of the tag that a setting stands for, if the text has it.
func (t *Text) Tag(setting string) (value string, found bool) {
	if name, isTag := strings.CutPrefix(setting, TagPrefix); isTag {
		for _, tag := range t.Tags {
			if tag.Name == name {
				return tag.Value, true
			}
		}
	}
	return "", false
}

// Matches is pgslots._matches() for a value that the server has not seen.
func Matches(pattern, value string) bool {
	start, rest, wild := strings.Cut(pattern, "*")
	if value == "" || !wild {
		return value != "" && value == pattern
	}
	value, matches := strings.CutPrefix(value, start)
	for matches {
		piece, after, more := strings.Cut(rest, "*")
		if !more {
			return strings.HasSuffix(value, piece)
		}
		_, value, matches = strings.Cut(value, piece)
		rest = after
	}
	return false
}
