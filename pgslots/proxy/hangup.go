package proxy

import (
	"bufio"
	"bytes"
	"errors"
	"os"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"
)

const (
	// watchDelay spares a short wait the cost of watching the client.
	watchDelay   = 50 * time.Millisecond
	pokeInterval = 500 * time.Millisecond
)

var (
	// poke repeats what every server has told its client already. Writing it fails once the client has gone.
	poke             = encode(&pgproto3.ParameterStatus{Name: "integer_datetimes", Value: "on"})
	terminateMessage = encode(&pgproto3.Terminate{})
)

// pause sends the server what has been forwarded, and any more messages, and waits for something to change. It fails if the
// client vanishes meanwhile.
func (s *session) pause(messages []byte) error {
	if err := s.server.send(messages); err != nil {
		return err
	}
	var gone <-chan struct{}
	for watch := time.After(watchDelay); ; {
		select {
		case <-s.changed:
			return nil
		case <-s.ended:
			return errEnded
		case <-watch:
			var stop func()
			gone, stop = s.watchClient()
			defer stop()
		case <-gone:
			if unread, _ := s.client.reader.Peek(s.client.reader.Buffered()); !bytes.HasSuffix(unread, terminateMessage) {
				return errEnded
			}
			gone = nil
		}
	}
}

// terminate lets what the client has sent before run to its end, as a direct connection would. The server then hangs up.
func (s *session) terminate(h header) error {
	// A backend whose client leaves in the middle of a release logs that as a lost connection.
	for s.isTidying() {
		if err := s.pause(nil); err != nil {
			return err
		}
	}
	s.mu.Lock()
	s.terminated = true
	s.mu.Unlock()
	if err := errors.Join(s.client.forward(h, s.server), s.server.send(nil)); err != nil {
		return err
	}
	<-s.ended
	return errEnded
}

func (s *session) isTidying() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.state == tidying
}

// cancelAbandoned is for a session that has ended. A backend at work does not notice that its socket has closed, and would
// keep its slot while the client's retries wait.
func (s *session) cancelAbandoned() {
	s.mu.Lock()
	atWork := !s.exchange.answeredAll() && s.login.cancelKey != "" && s.state != loggingIn && s.state != replicating
	abandoned := atWork && (!s.terminated || s.proxy.living.Err() != nil)
	s.mu.Unlock()
	if abandoned {
		s.proxy.cancelUpstream(s.login.cancelKey)
	}
}

// watchClient reads ahead until stopped, which is the only way to see the client hang up.
func (s *session) watchClient() (gone <-chan struct{}, stop func()) {
	hungUp, stopping, stopped := make(chan struct{}), make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		var err error
		for err == nil {
			_, err = s.client.reader.Peek(s.client.reader.Buffered() + 1)
		}
		// Behind more than a buffer of input the end cannot be seen.
		for full := errors.Is(err, bufio.ErrBufferFull); full; full = err == nil {
			select {
			case <-stopping:
				return
			case <-time.After(pokeInterval):
				err = s.client.send(poke)
			}
		}
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			close(hungUp)
		}
	}()
	return hungUp, func() {
		close(stopping)
		_ = s.client.conn.SetReadDeadline(time.Unix(1, 0))
		<-stopped
		_ = s.client.conn.SetReadDeadline(time.Time{})
	}
}
