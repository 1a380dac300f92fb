package proxy

import (
	"bytes"
	"encoding/binary"

	"github.com/pgslots/pgslots/internal/sqlscan"
	"github.com/pgslots/pgslots/pgslots/proxy/internal/triage"
)

// The proxy reads a statement of up to maxStatement bytes whole, for the tags at its end. All that are longer than a buffer
// share maxLongStatements bytes.
const (
	maxStatement      = 16 << 20
	maxLongStatements = 256 << 20
)

// request is a message of the client's, as far as the proxy needs to understand it.
type request struct {
	header
	// text is the SQL that the message runs, binds or prepares, or nil.
	text *sqlscan.Text
	// name is that of the statement that it prepares or closes, and portal that of the portal that it binds, runs or closes.
	name, portal string
	closesPortal bool
	// bound says that a Parse is followed by its Bind.
	bound bool
	// spelling is that under which the server reads the text, or has read it.
	spelling spelling
	// borrowed is its share of maxLongStatements.
	borrowed int64

	// shape is that of what it runs. declares and fetches name its cursor.
	shape             sqlscan.Shape
	declares, fetches string
	holds             bool
	// isWork says that it would take a slot in a queue with no slower_than, and run is set if it passes as quick or as a trial.
	isWork bool
	run    *triage.Run
	// reroutes says that it may change the session's routes, and flushesFirst that a Flush must go ahead of it.
	reroutes, flushesFirst bool
}

// runs says that the server would do more than prepare.
func (r *request) runs() bool { return r.text != nil && (r.kind != parse || r.bound) }

// first is the effect of its first statement.
func (r *request) first() sqlscan.Effect {
	switch {
	case r.text != nil && len(r.text.Lead) > 0:
		return r.text.Lead[0].Effect
	case r.text != nil && r.text.Works:
		return sqlscan.Works
	}
	return sqlscan.Nothing
}

// endsUnnamedPortal says that the client has no more use for that portal.
func (r *request) endsUnnamedPortal(p *portal) bool {
	return r.kind == query || r.kind == bind && r.portal == "" || r.kind == parse && p != nil && p.finished
}

// steps are its statements before the first that works.
func (r *request) steps() (steps []step) {
	if r.text != nil {
		for _, statement := range r.text.Lead {
			steps = append(steps, step{Statement: statement, spelling: r.spelling, isWork: r.isWork})
		}
	}
	return steps
}

// cutName splits off the name of a statement or a portal, of which the server heeds only the start.
func cutName(body []byte) (name string, rest []byte) {
	text, rest, _ := bytes.Cut(body, []byte{0})
	return clipName(string(text)), rest
}

func clipName(name string) string { return name[:min(len(name), 63)] }

// opaque is what a function call runs, or a cursor that is executed as a portal.
var opaque = sqlscan.Running(sqlscan.Shape{Hash: sqlscan.Hash("opaque")})

// read leaves the message to be forwarded or skipped. The caller gives r.borrowed back.
func (s *session) read(h header) (r request, err error) {
	r.header = h
	if h.kind == syncPoint || h.kind == describe {
		return r, nil
	}
	s.mu.Lock()
	r.spelling = s.spelling
	options, admitted := sqlscan.Options{Backslashes: r.spelling.backslashes, Unsure: r.spelling.unsure}, s.state.admitted()
	s.mu.Unlock()

	most := bufferSize
	if h.size > bufferSize && h.size <= maxStatement && (h.kind == parse || h.kind == query && !admitted) {
		if s.proxy.longStatements.TryAcquire(int64(h.size)) {
			most, r.borrowed = h.size, int64(h.size)
		} else {
			s.proxy.logOnce("too many long statements wait at once, so some count as work, and lose the tags at their end", "")
		}
	}
	body, _, err := s.client.readBody(h, most)
	if err != nil {
		return r, err
	}
	var binding []byte
	switch h.kind {
	case query, parse:
		if h.kind == parse {
			r.name, body = cutName(body)
		}
		source, _, ended := bytes.Cut(body, []byte{0})
		options.Cut = !ended
		r.text = sqlscan.Read(source, options)
		if h.kind == parse {
			r.bound = s.client.bindFollows(h, r.name)
		}
	case bind:
		binding = s.readBind(&r, body)
	case execute:
		r.portal, _ = cutName(body)
		s.mu.Lock()
		if !admitted && s.tx.portals[r.portal] == nil {
			r.text = opaque
		}
		s.mu.Unlock()
	case closeObject:
		if r.closesPortal = bytes.HasPrefix(body, []byte{'P'}); len(body) > 0 {
			r.name, _ = cutName(body[1:])
			r.portal = r.name
		}
	case functionCall:
		r.text = opaque
	}
	if r.runs() {
		s.mu.Lock()
		if s.findShape(&r); h.kind != parse {
			s.noteSettings(&r, binding)
		}
		s.mu.Unlock()
	}
	return r, nil
}

// readBind gives what follows the names.
func (s *session) readBind(r *request, body []byte) (rest []byte) {
	r.portal, rest = cutName(body)
	r.name, rest = cutName(rest)
	s.mu.Lock()
	statement := s.prepared.byName[r.name]
	s.mu.Unlock()
	if statement == nil {
		r.text = sqlscan.Unknown()
	} else {
		r.text, r.spelling = statement.text, statement.spelling
	}
	return rest
}

// bindFollows looks only at what has arrived. After a wrong "no" the Parse runs first, and the Bind waits.
func (w *wire) bindFollows(parse header, name string) bool {
	unread := w.after(parse)
	for len(unread) >= headerSize {
		size := int(binary.BigEndian.Uint32(unread[1:])) + 1
		if unread[0] == bind {
			_, rest := cutName(unread[headerSize:])
			bound, _ := cutName(rest)
			return len(rest) > 0 && bound == name
		}
		if unread[0] != describe || size < headerSize || size > len(unread) {
			break
		}
		unread = unread[size:]
	}
	return false
}
