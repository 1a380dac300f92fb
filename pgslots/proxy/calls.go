package proxy

import (
	"github.com/jackc/pgx/v5/pgproto3"
)

const (
	// ownName is that of the proxy's statement and portal. A simple query or an unnamed one would destroy the client's.
	ownName = "pgslots proxy"
	// maxReply bounds a row or an error in answer to the proxy.
	maxReply = 1 << 20
)

// rows are a result, with an empty string for NULL.
type rows [][]string

// at is empty if there is no such column in the first row.
func (r rows) at(column int) string {
	if len(r) == 0 || column >= len(r[0]) {
		return ""
	}
	return r[0][column]
}

// statement is one that the proxy runs. The client sees nothing of it, unless it speaks: then its notices are passed on.
type statement struct {
	sql       string
	arguments []string
	into      *rows
	speaks    bool
	// unnamed runs it in the unnamed portal, which ends the client's.
	unnamed bool
}

func commands(sqls ...string) []statement {
	statements := make([]statement, len(sqls))
	for i, sql := range sqls {
		statements[i].sql = sql
	}
	return statements
}

// call is statements that have been sent. The server's goroutine fills it in, and then closes done.
type call struct {
	statements []statement
	// synced is false for a call that leaves the client's implicit transaction open. One that fails gets a Sync even so.
	synced bool
	// escorts says that the client's messages follow at once. If it succeeds, then is called with mu held.
	escorts bool
	then    func()
	// closes counts the answers to Close. Two mark where the replies begin, and two end each statement.
	closes  int
	failure *pgproto3.ErrorResponse
	done    chan struct{}
}

func (c *call) completed() int { return max(c.closes/2-1, 0) }

var (
	closeOwn    = encode(&pgproto3.Close{ObjectType: 'P', Name: ownName}, &pgproto3.Close{ObjectType: 'S', Name: ownName})
	syncMessage = encode(&pgproto3.Sync{})
)

// start needs a busy state, and a server that owes the client nothing.
func (s *session) start(statements []statement, synced bool) (*call, error) {
	c := &call{statements: statements, synced: synced}
	return c, s.server.send(s.script(c))
}

// script makes c the current call, and gives its messages. They first close what a failed call has left.
func (s *session) script(c *call) []byte {
	script := append(make([]byte, 0, 1024), closeOwn...)
	for _, next := range c.statements {
		if next.into != nil {
			*next.into = nil
		}
		script, _ = (&pgproto3.Parse{Name: ownName, Query: next.sql}).Encode(script)
		bind := pgproto3.Bind{DestinationPortal: ownName, PreparedStatement: ownName}
		if next.unnamed {
			bind.DestinationPortal = ""
		}
		for _, argument := range next.arguments {
			bind.Parameters = append(bind.Parameters, []byte(argument))
		}
		script, _ = bind.Encode(script)
		script, _ = (&pgproto3.Execute{Portal: bind.DestinationPortal}).Encode(script)
		script = append(script, closeOwn...)
	}
	ending := flushMessage
	if c.synced {
		ending = syncMessage
	}
	c.done = make(chan struct{})
	s.mu.Lock()
	s.call = c
	s.mu.Unlock()
	return append(script, ending...)
}

func (s *session) await(c *call) error {
	select {
	case <-c.done:
		return nil
	case <-s.ended:
		return errEnded
	}
}

// maxAttempts allows for cancel requests that were meant for the client's last statement, and hit one of the proxy's.
const maxAttempts = 10

// insist repeats what a cancel request has hit. Any other failure leaves the session in a state that nobody knows.
func insist(attempt func() (*pgproto3.ErrorResponse, error)) error {
	for attempts := 1; ; attempts++ {
		failure, err := attempt()
		if err != nil || failure == nil {
			return err
		}
		if failure.Code != queryCanceled || attempts == maxAttempts {
			return refuse(connectionFailure, "Connect again.", "cannot release the slot, or put the session back: %s", failure.Message)
		}
	}
}

// runSynced runs statements wherever the server stands.
func (s *session) runSynced(statements ...statement) (*pgproto3.ErrorResponse, error) {
	c, err := s.start(statements, true)
	if err == nil {
		err = s.await(c)
	}
	if err != nil {
		return nil, err
	}
	return c.failure, nil
}

func (s *session) serverStatus() byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.exchange.status
}

// takeReply consumes the server's next message if it answers the call. Others are the client's.
func (s *session) takeReply(c *call, h header) (taken bool, err error) {
	if h.kind == notification || c.closes == 0 && c.failure == nil && h.kind != closeComplete && h.kind != errorResponse {
		return false, nil
	}
	body, whole, err := s.server.readBody(h, maxReply)
	if err != nil {
		return false, err
	}
	var current statement
	if c.completed() < len(c.statements) {
		current = c.statements[c.completed()]
	}
	switch h.kind {
	case closeComplete:
		if c.closes++; !c.synced && c.completed() == len(c.statements) {
			err = s.finish(c, nil)
		}
	case dataRow:
		var row pgproto3.DataRow
		if current.into != nil && row.Decode(body) == nil {
			values := make([]string, len(row.Values))
			for i, value := range row.Values {
				values[i] = string(value)
			}
			*current.into = append(*current.into, values)
		}
	case notice:
		if current.speaks {
			err = s.client.send(encode((*pgproto3.NoticeResponse)(decodeReport(body, whole))))
		}
	case errorResponse:
		if c.failure = decodeReport(body, whole); c.failure.SeverityUnlocalized != "ERROR" {
			err = s.client.send(encode(c.failure))
		} else if c.escorts {
			err = s.endEscort(c, c.failure)
		} else if !c.synced {
			c.synced, err = true, s.server.send(syncMessage)
		}
	case readyForQuery:
		err = s.finish(c, body)
	}
	if err != nil {
		return false, err
	}
	return true, s.server.skip(h)
}

func decodeReport(body []byte, whole bool) *pgproto3.ErrorResponse {
	report := new(pgproto3.ErrorResponse)
	if !whole || report.Decode(body) != nil {
		return refuse(connectionFailure, "", "the server's answer is too long to read; its log has it").report("ERROR")
	}
	// These would point into statements that the client never sent.
	report.Where, report.Position = "", 0
	return report
}

// finish takes the body of the ReadyForQuery, if the call has one.
func (s *session) finish(c *call, status []byte) error {
	if c.escorts {
		return s.endEscort(c, nil)
	}
	if err := s.client.send(nil); err != nil {
		return err
	}
	s.mu.Lock()
	if s.call, s.exchange.open = nil, len(status) == 0; len(status) > 0 {
		s.exchange.status = status[0]
	}
	s.mu.Unlock()
	close(c.done)
	return nil
}
