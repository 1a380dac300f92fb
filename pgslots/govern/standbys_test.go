package govern

import (
	"log/slog"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
)

// These histories take an hour, or a cut in the network.
func TestWhoIsMissed(t *testing.T) {
	t.Parallel()
	type look struct {
		minute int
		pids   []int
		missed bool
	}
	for name, looks := range map[string][]look{
		"one that stays away is given up":       {{0, []int{1, 2}, false}, {59, []int{1}, true}, {61, []int{1}, false}},
		"the last one is never given up":        {{0, []int{1}, false}, {61, nil, true}, {62, nil, true}},
		"back before its old connection is cut": {{0, []int{1}, false}, {1, []int{1, 2}, false}, {2, []int{2}, false}},
		"one of two is back":                    {{0, []int{1, 2}, false}, {1, []int{3}, true}, {2, []int{3}, true}, {3, []int{3, 4}, false}},
	} {
		r := roll{log: slog.New(slog.DiscardHandler)}
		for _, l := range looks {
			var present []standby
			for _, pid := range l.pids {
				present = append(present, standby{pid: pid, name: "walreceiver"})
			}
			h.Equal(t, name, r.call(present, time.Unix(60*int64(l.minute), 0)) != nil, l.missed)
		}
	}
}
