//go:build unix

package tutorial_test

import (
	"regexp"
	"strings"
)

// step is a shell block of the page, with the output that the page shows for it.
type step struct {
	line   int
	script string
	// shown is empty if the page shows no output.
	shown string
	// repeat is a block fenced as "sh repeat". It looks at programs in the background, which a reader gives time to get there.
	repeat bool
}

var fence = regexp.MustCompile("(?ms)^```([^\n]*)\n(.*?)^```$")

// steps gives each block that is not shell to the shell block before it, as its output. One fenced as "sh first" is a set-up that
// the page keeps for its end.
func steps(page string) []step {
	var all []step
	for _, at := range fence.FindAllStringSubmatchIndex(page, -1) {
		kind, text := page[at[2]:at[3]], page[at[4]:at[5]]
		next := step{line: 1 + strings.Count(page[:at[0]], "\n"), script: text, repeat: kind == "sh repeat"}
		switch kind {
		case "sh", "sh repeat":
			all = append(all, next)
		case "sh first":
			all = append([]step{next}, all...)
		default:
			all[len(all)-1].shown += text
		}
	}
	return all
}

// shows compares whole outputs, apart from spacing. "..." is any text within a line, or alone on its line any lines.
func (s step) shows(output string) bool {
	if s.shown == "" {
		return true
	}
	pattern := ""
	for line := range strings.Lines(squeeze(s.shown)) {
		if line == "...\n" {
			pattern += `(.*\n)*`
		} else {
			pattern += strings.ReplaceAll(regexp.QuoteMeta(line), `\.\.\.`, ".*")
		}
	}
	return regexp.MustCompile("^" + pattern + "$").MatchString(squeeze(output))
}

func squeeze(text string) string {
	var squeezed strings.Builder
	for line := range strings.Lines(text) {
		if words := strings.Fields(line); len(words) > 0 {
			squeezed.WriteString(strings.Join(words, " ") + "\n")
		}
	}
	return squeezed.String()
}
