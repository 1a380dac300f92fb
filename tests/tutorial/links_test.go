//go:build unix

package tutorial_test

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/pgslots/pgslots/internal/harness"
)

var (
	link        = regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`)
	heading     = regexp.MustCompile(`(?m)^#+ (.*)$`)
	notInAnchor = regexp.MustCompile(`[^\w -]`)
)

func prose(t *testing.T, file string) string {
	t.Helper()
	text, err := os.ReadFile(file)
	harness.Check(t, err)
	return fence.ReplaceAllString(string(text), "")
}

func anchors(page string) (all []string) {
	for _, title := range heading.FindAllStringSubmatch(page, -1) {
		all = append(all, strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(title[1]), ""), " ", "-"))
	}
	return all
}

func TestEveryLinkLeadsSomewhere(t *testing.T) {
	pages, err := filepath.Glob("../../docs/*.md")
	harness.Check(t, err)
	for _, page := range append(pages, "../../README.md", "../../CHANGELOG.md", "../../sql/README.md") {
		for _, found := range link.FindAllStringSubmatch(prose(t, page), -1) {
			target := page
			if found[1] != "" {
				target = filepath.Join(filepath.Dir(page), found[1])
			}
			if _, err := os.Stat(target); err != nil || found[2] != "" && !slices.Contains(anchors(prose(t, target)), found[2]) {
				t.Errorf("%s: %s leads nowhere", page, found[0])
			}
		}
	}
}
