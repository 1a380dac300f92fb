package cli_test

import (
	"os"
	"os/signal"
	"syscall"
	"testing"

	"github.com/pgslots/pgslots/internal/harness"
)

func TestMain(m *testing.M) {
	// Under nohup or in a background job these are ignored, which children inherit. A handled signal is not inherited.
	for _, s := range []os.Signal{syscall.SIGHUP, syscall.SIGINT} {
		if signal.Ignored(s) {
			signal.Notify(make(chan os.Signal, 1), s)
		}
	}
	harness.Main(m)
}
