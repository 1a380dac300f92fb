package history

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// KeyText is empty for none.
func (s Session) KeyText() string { return *cmp.Or(s.Key, new("")) }

// QueryText is empty where it is hidden.
func (s Session) QueryText() string { return *cmp.Or(s.Query, new("")) }

// PIDText is "prepared" for a prepared transaction.
func (s Session) PIDText() string {
	if s.PID == nil {
		return "prepared"
	}
	return strconv.Itoa(*s.PID)
}

// Behind lists the first few holders' process ids.
func (w Wait) Behind() string {
	const few = 3
	var pids []string
	for _, h := range w.Holders {
		if !slices.Contains(pids, h.PIDText()) {
			pids = append(pids, h.PIDText())
		}
	}
	if len(pids) > few {
		return fmt.Sprintf("%s +%d", strings.Join(pids[:few], ","), len(pids)-few)
	}
	return strings.Join(pids, ",")
}

// Explanations says what those of the waits' outcomes mean that do not speak for themselves.
func Explanations(waits []Wait) (sentences []string) {
	for _, outcome := range [][2]string{
		{stateEnded, "it was gone at the next sample: it gave up, timed out, or was admitted and finished in between"},
		{stateWaiting, "it still waited when it was last seen"},
		{stateObserved, "it ran at once, but would have waited at least this long if its queue's limit were enforced"},
	} {
		if slices.ContainsFunc(waits, func(w Wait) bool { return w.Outcome == outcome[0] }) {
			sentences = append(sentences, fmt.Sprintf("%q means that %s.", outcome[0], outcome[1]))
		}
	}
	return sentences
}

// HoldersOf lists each hold that the waits were behind once: first those of the period itself, and then the longest.
func HoldersOf(waits []Wait, period Period) (holders []Holder) {
	for _, w := range waits {
		holders = append(holders, w.Holders...)
	}
	slices.SortFunc(holders, func(a, b Holder) int {
		return cmp.Or(a.Since.Compare(b.Since), cmp.Compare(a.PIDText(), b.PIDText()), cmp.Compare(b.HeldMs, a.HeldMs))
	})
	holders = slices.CompactFunc(holders, func(a, b Holder) bool { return a.Since.Equal(b.Since) && a.PIDText() == b.PIDText() })
	outside := func(h Holder) int {
		if h.Since.After(period.To) || h.Since.UnixMilli()+h.HeldMs < period.From.UnixMilli() {
			return 1
		}
		return 0
	}
	slices.SortStableFunc(holders, func(a, b Holder) int { return cmp.Or(outside(a)-outside(b), cmp.Compare(b.HeldMs, a.HeldMs)) })
	return holders
}
