package upkeep_test

import (
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

// The tests' servers are copies of one, and the tests of restores depend on their being told apart.
func TestEachServerHasItsOwnIdentifierAndAsksForPasswords(t *testing.T) {
	t.Parallel()
	const identifier = "SELECT system_identifier FROM pg_control_system()"
	first, second := h.Cluster(t), h.Cluster(t)
	h.Equal(t, "same identifier", h.Value[int64](h.Connect(t, first.DSN()), identifier) == h.Value[int64](h.Connect(t, second.DSN()), identifier), false)
	h.Contains(t, h.Run(t, h.Tool(t, "psql", first.DSN()+"&password=wrong")).Stderr, "password authentication failed")
}
