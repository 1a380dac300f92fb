package slots_test

import (
	"testing"

	"github.com/pgslots/pgslots/internal/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }
