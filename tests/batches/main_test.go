package batches_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestMain(m *testing.M) { h.Main(m) }

// queue is a database with the destination "d", which nothing releases until a test sets a rule.
func queue(t h.T, rules string) (*h.DB, *h.Session) {
	db := h.NewDB(t)
	setRules(db.Admin, "d", "max_count => 1000, max_age => '1 h', urgent_priority => 100, retry_delay => '1 ms'")
	return db, setRules(db.Admin, "d", rules)
}

func setRules(s *h.Session, destination, rules string) *h.Session {
	return s.Exec(strings.TrimSuffix("SELECT pgslots.batch_set_destination($1, "+rules, ", ")+")", destination)
}

// put enqueues the words of text.
func put(s *h.Session, destination string, priority int, text string) *h.Session {
	return s.Exec("SELECT pgslots.batch_enqueue_many($1, $2, $3)", destination, strings.Fields(text), priority)
}

type claimed struct {
	ID                  int64
	Destination, Reason string
	Payloads            []string
	Attempts            []int
	MessageIDs          []int64
}

// String is "" for no batch.
func (c claimed) String() string {
	if c.ID == 0 {
		return ""
	}
	return fmt.Sprintf("%s %s: %s", c.Destination, c.Reason, strings.Join(c.Payloads, " "))
}

// claim takes batch_claim's arguments as SQL.
func claim(s *h.Session, arguments string) claimed {
	return h.Value[claimed](s, `SELECT coalesce(min(batch)::json, '{}') FROM (
		SELECT json_build_object('ID', batch_id, 'Destination', destination, 'Reason', reason, 'Payloads', json_agg(payload ORDER BY ordinality),
			'Attempts', json_agg(attempt ORDER BY ordinality), 'MessageIDs', json_agg(message_id ORDER BY ordinality))::text AS batch
		FROM pgslots.batch_claim(`+arguments+`) WITH ORDINALITY GROUP BY batch_id, destination, reason) c`, pgx.QueryExecModeExec)
}

// take claims and acknowledges.
func take(s *h.Session) string {
	c := claim(s, "'taker'")
	if c.ID != 0 {
		s.Exec("SELECT pgslots.batch_ack($1)", c.ID)
	}
	return c.String()
}

func expectTakes(t h.T, s *h.Session, batches ...string) {
	t.Helper()
	for _, want := range append(batches, "") {
		h.Equal(t, "batch", take(s), want)
	}
}

func awaitClaim(t h.T, s *h.Session, arguments string) (c claimed) {
	t.Helper()
	h.Await(t, "a batch", true, func() bool { c = claim(s, arguments); return c.ID != 0 })
	return c
}

const counts = "SELECT concat_ws(' ', sum(backlog), sum(leased), sum(dead_letters)) FROM pgslots.batch_status"
