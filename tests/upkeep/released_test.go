package upkeep_test

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/schema"
)

var migrationStep = regexp.MustCompile(`(?s)IF \(SELECT version FROM pgslots\.schema_version\) < \d+ THEN\nEXECUTE \$step\$(.*?)\$step\$`)

// checkAgainstRelease compares two scripts of "migrate --print".
func checkAgainstRelease(current, released string) error {
	now, then := migrationStep.FindAllStringSubmatch(current, -1), migrationStep.FindAllStringSubmatch(released, -1)
	for i := range then {
		if i >= len(now) || now[i][1] != then[i][1] {
			return fmt.Errorf("migration %d is released and has changed: put it back, and add a new one", i+1)
		}
	}
	if len(now) == len(then) && current != released {
		return errors.New("sql/ has changed under a released schema version: add a migration, even an empty one, and raise schema.Latest")
	}
	return nil
}

func TestWhatIsReleasedHasNotChanged(t *testing.T) {
	t.Parallel()
	current := script(t)
	h.Equal(t, "migrations, against schema.Latest", len(migrationStep.FindAllString(current, -1)), schema.Latest)
	for version, released := range h.ReleasedScripts(t) {
		h.Equal(t, "migrations in the release", len(migrationStep.FindAllString(released, -1)), version)
		h.Check(t, checkAgainstRelease(current, released))
	}
}

func TestAChangeToWhatIsReleasedIsCaught(t *testing.T) {
	t.Parallel()
	released := h.ReleasedScripts(t)[2]
	h.Check(t, checkAgainstRelease(released, released))
	h.Contains(t, fmt.Sprint(checkAgainstRelease(strings.Replace(script(t), "DEFAULT 500", "DEFAULT 501", 1), released)), "migration 2")
	h.Contains(t, fmt.Sprint(checkAgainstRelease(strings.Replace(released, "SET jit = off", "", 1), released)), "raise schema.Latest")
}
