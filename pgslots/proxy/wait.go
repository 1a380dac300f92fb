package proxy

import (
	"bufio"
	"errors"
	"os"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgslots/pgslots/internal/admit"
)

const (
	// watchDelay spares a short wait the cost of watching the client.
	watchDelay = 50 * time.Millisecond
	// cancelInterval spaces repeated cancel requests. One that lands between two statements is lost.
	cancelInterval = 50 * time.Millisecond
	pokeInterval   = 500 * time.Millisecond
)

// poke repeats what every server has told its client already. Writing it fails once the client has gone.
var poke = encode(&pgproto3.ParameterStatus{Name: "integer_datetimes", Value: "on"})

// hold waits for a slot, and leaves the line if the client cancels or hangs up. No cancel request is still on its way
// when it returns.
// seated says that a slice ended with a place in line, which only a release gives up.
func (s *session) hold() (c *call, seated bool, err error) {
	statements := []string{admit.PlainSQL, admit.PrepareWaitSQL}
	if s.proxy.NotifyPosition {
		statements = append(statements, admit.NotifySQL)
	}
	slice := script(append(statements, admit.HoldSliceSQL)...)
	if s.schema == admit.SchemaReleased {
		slice = script(append(statements, admit.HoldWholeSQL)...)
	}
	if c, err = s.start(slice); err != nil {
		return nil, false, err
	}
	s.mu.Lock()
	canceled, key := s.canceled, s.login.cancelKey
	s.mu.Unlock()

	watchAfter := time.NewTimer(watchDelay)
	defer watchAfter.Stop()
	var gone <-chan struct{}
	var cancelAgain <-chan time.Time
	for {
		select {
		case <-c.done:
			if c.failure != nil || c.value != admit.SliceWaiting || err != nil {
				return c, seated, err
			}
			if seated = true; cancelAgain != nil {
				return &call{failure: canceledByClient}, seated, nil
			}
			if c, err = s.start(slice); err != nil {
				return nil, seated, err
			}
			continue
		case <-s.ended:
			s.proxy.upstream.cancel(key)
			return nil, seated, errEnded
		case <-watchAfter.C:
			var stop func()
			gone, stop = s.watchClient()
			defer stop() // The timer fires once.
			continue
		case <-gone:
			gone, err = nil, errEnded
		case <-canceled:
			canceled = nil
		case <-cancelAgain:
		}
		s.proxy.upstream.cancel(key)
		cancelAgain = time.After(cancelInterval)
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

// cancelWait takes a cancel request if the client's statement has not reached the server, or is over and the request
// could only hit the release.
func (s *session) cancelWait() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.canceled == nil {
		return s.call != nil
	}
	select {
	case <-s.canceled:
	default:
		close(s.canceled)
	}
	return true
}
