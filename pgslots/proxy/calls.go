package proxy

import (
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgslots/pgslots/internal/admit"
)

// ownStatement is named, because a simple query or an unnamed statement would destroy the client's unnamed one.
const ownStatement = "pgslots proxy"

// script runs statements in one implicit transaction. Its first Close removes what a failed script has left, and the
// answer to it marks where the proxy's replies begin.
func script(statements ...string) []byte {
	closing := &pgproto3.Close{ObjectType: 'S', Name: ownStatement}
	messages := []pgproto3.Message{closing}
	for _, statement := range statements {
		messages = append(messages, &pgproto3.Parse{Name: ownStatement, Query: statement},
			&pgproto3.Bind{PreparedStatement: ownStatement}, &pgproto3.Execute{}, closing)
	}
	return encode(append(messages, &pgproto3.Sync{})...)
}

var (
	probeScript        = script(admit.PlainSQL, admit.SchemaSQL)
	decidingScript     = script(admit.PlainSQL, admit.DecidingSQL)
	releaseScript      = script(admit.PlainSQL, admit.ReleaseSQL)
	releaseAgainScript = script(admit.PlainSQL, admit.NoTimeoutSQL, admit.ReleaseSQL)
	tidyScript         = script()
	failedBeginScript  = script("BEGIN NOT DEFERRABLE", "SELECT 'this transaction was refused a slot'::pg_catalog.int4")
	rollbackScript     = script("ROLLBACK")
)

// call is a script that has been sent. The server's goroutine fills it in, and then closes done.
type call struct {
	// releases counts the attempts so far, if this is a release. Nobody waits for its result.
	releases int
	// begun says that the server has answered all that the client sent before it.
	begun bool
	// value is the first column of the last row.
	value   string
	failure *pgproto3.ErrorResponse
	done    chan struct{}
}

func (c *call) failed() *pgproto3.ErrorResponse {
	if c == nil {
		return nil
	}
	return c.failure
}

// maxAttempts allows for cancel requests that hit a script instead of the client's statement.
const maxAttempts = 10

// start sends a script while the client's goroutine has the turn.
func (s *session) start(script []byte) (*call, error) {
	c := &call{done: make(chan struct{})}
	s.mu.Lock()
	s.call = c
	s.mu.Unlock()
	return c, s.server.send(script)
}

func (s *session) runScript(script []byte) (*call, error) {
	c, err := s.start(script)
	if err != nil {
		return nil, err
	}
	select {
	case <-c.done:
		return c, nil
	case <-s.ended:
		return nil, errEnded
	}
}

// runDespiteCancels repeats a script that was hit by a cancel request meant for an earlier statement.
func (s *session) runDespiteCancels(script []byte) (*call, error) {
	for attempt := 1; ; attempt++ {
		c, err := s.runScript(script)
		if err != nil || c.failure == nil || c.failure.Code != queryCanceled || attempt == maxAttempts {
			return c, err
		}
	}
}

// takeReply consumes the server's next message if it answers the call. Others are the client's.
func (s *session) takeReply(c *call, h header) (taken bool, err error) {
	if h.kind == notification || h.kind == parameterStatus || !c.begun && h.kind != closeComplete && h.kind != errorResponse {
		return false, nil
	}
	c.begun = true
	body, whole, err := s.server.peekBody(0, h)
	if err != nil {
		return false, err
	}
	switch h.kind {
	case dataRow:
		var row pgproto3.DataRow
		if row.Decode(body) == nil && len(row.Values) > 0 {
			c.value = string(row.Values[0])
		}
	case notice, errorResponse:
		report := new(pgproto3.ErrorResponse)
		if !whole || report.Decode(body) != nil {
			report = &pgproto3.ErrorResponse{Severity: "ERROR", SeverityUnlocalized: "ERROR", Code: connectionFailure,
				Message: "pgslots proxy: the server's answer is too long to read; its log has it"}
		}
		report.Where = "" // It would name statements that the client never sent.
		switch {
		case h.kind == errorResponse && report.SeverityUnlocalized == "ERROR":
			c.failure = report
		case h.kind == errorResponse:
			err = s.client.send(encode(report))
		case !whole:
			return false, nil
		default:
			err = s.client.send(encode((*pgproto3.NoticeResponse)(report)))
		}
	case readyForQuery:
		if err = s.client.send(nil); err == nil {
			err = s.finish(c, body)
		}
	}
	if err != nil {
		return false, err
	}
	return true, s.server.skip(h)
}

func (s *session) finish(c *call, status []byte) error {
	if len(status) != 1 {
		return errEnded
	}
	if c.releases > 0 && c.failure != nil {
		if c.releases == maxAttempts {
			return refuse(connectionFailure, "Connect again.", "cannot release the slot: %s", c.failure.Message)
		}
		c.releases, c.begun, c.failure = c.releases+1, false, nil
		return s.server.send(releaseAgainScript)
	}
	s.mu.Lock()
	s.call, s.exchange.status, s.exchange.owed = nil, status[0], 0
	s.mu.Unlock()
	close(c.done)
	return s.settle()
}
