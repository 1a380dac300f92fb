package proxy

import (
	"slices"
)

// state is where a session stands with its slot. The exchange says where it stands in the protocol.
type state uint8

const (
	loggingIn state = iota
	// replicating is a replication connection, which only passes through.
	replicating
	// surveying is the proxy's first look at the database and the backend, before the client hears that it has logged in.
	surveying
	// unadmitted has no slot. Any work of its transaction has been quick, or has had no queue.
	unadmitted
	// waiting keeps a message back while the proxy asks for a slot.
	waiting
	// holding is a transaction that has a slot, and passing is one that may work without.
	holding
	passing
	// resting keeps its slot between the transactions of a turn. One may have begun, and done nothing else.
	resting
	// tidying is while the proxy releases a slot.
	tidying
	// refusing discards what the client has sent after a message that got no slot, up to its Sync.
	refusing
)

var states = [...]struct {
	name string
	next []state
}{
	loggingIn:   {"logging in", []state{replicating, surveying}},
	replicating: {"replicating", nil},
	surveying:   {"surveying", []state{unadmitted}},
	unadmitted:  {"unadmitted", []state{waiting}},
	waiting:     {"waiting", []state{holding, passing, unadmitted, refusing}},
	holding:     {"holding", []state{resting, tidying, passing}},
	passing:     {"passing", []state{unadmitted}},
	resting:     {"resting", []state{holding, waiting, tidying}},
	tidying:     {"tidying", []state{unadmitted}},
	refusing:    {"refusing", []state{unadmitted}},
}

func (s state) String() string { return states[s].name }

// busy says that the server connection is the proxy's own, and that of one goroutine: the one that entered the state.
func (s state) busy() bool { return s == surveying || s == waiting || s == tidying || s == refusing }

// admitted says that whatever the client sends may pass, until the server is idle.
func (s state) admitted() bool { return s == holding || s == passing }

// become is the one place that changes a session's state. The caller holds mu.
func (s *session) become(next state) {
	if !slices.Contains(states[s.state].next, next) {
		// A slip of ours must cost one client its connection, and no more.
		go s.end(refuse(internalError, "Connect again.", "a session went from %s to %s", s.state, next))
	}
	if s.state = next; next == holding {
		s.startTending()
	}
	s.wake()
}

// enter is become for a caller that does not hold mu. It ends a session that a shutdown has been waiting for.
func (s *session) enter(next state) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.become(next)
	return s.checkShutdown()
}

func (s *session) wake() {
	select {
	case s.changed <- struct{}{}:
	default:
	}
}
