package proxy

import (
	"bytes"
	"slices"

	"github.com/pgslots/pgslots/internal/sqlscan"
)

// spelling is what the server has reported about how it reads the session's text.
type spelling struct {
	backslashes                    bool
	clientEncoding, serverEncoding string
	// unsure says that a statement may have changed that. The server reports only when it is next ready.
	unsure bool
}

func (s spelling) isUnicode() bool { return s.serverEncoding == "UTF8" }

func (s *session) currentSpelling() spelling {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.spelling
}

// mayRespell looks no further than the first work, after which the transaction is not repeated anyway.
func (r *request) mayRespell() bool {
	return slices.ContainsFunc(r.text.Lead, func(statement sqlscan.Statement) bool {
		takesBack := statement.Effect == sqlscan.Ends || statement.Effect == sqlscan.Chains || statement.Effect == sqlscan.Returns
		return statement.Respells || takesBack || statement.Query && r.text.Unsettles
	})
}

func (s *session) noteParameter(h header) error {
	body, _, err := s.server.peekBody(h)
	if err != nil {
		return err
	}
	name, value, _ := bytes.Cut(bytes.TrimSuffix(body, []byte{0}), []byte{0})
	s.mu.Lock()
	switch string(name) {
	case "standard_conforming_strings":
		s.spelling.backslashes = string(value) == "off"
	case "client_encoding":
		s.spelling.clientEncoding = string(value)
	case "server_encoding":
		s.spelling.serverEncoding = string(value)
	}
	if reported[string(name)] && s.routes.dependOn(string(name)) {
		s.routes.stale, s.turn = true, turn{}
	}
	s.mu.Unlock()
	return s.server.forward(h, s.client)
}
