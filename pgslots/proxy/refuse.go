package proxy

import (
	"github.com/jackc/pgx/v5/pgproto3"
)

// discarded sums up the messages that a refusal keeps from the server.
type discarded struct {
	// opens says that they would have left a transaction block open.
	opens bool
	// worked says that the client has sent work into that block, and so knows that it must end it.
	worked bool
	// parsed has the latest Parse, which the session never learns of.
	parsed request
}

func (d *discarded) add(r request) {
	if r.kind == parse {
		d.parsed = r
		return
	}
	if r.kind == bind && d.parsed.text != nil && r.name == d.parsed.name {
		r.text = d.parsed.text
	}
	if r.kind == bind || r.kind == query {
		d.worked = d.opens || r.text.Works && len(r.text.Lead) > 0
		d.opens = r.text.Opens || d.opens && !r.text.Closes
	}
}

// refuse answers as if the client's statement had failed. That fails its transaction, and also one that it was about to
// begin: a client that carried on in autocommit would commit what it means to roll back.
func (a *admission) refuse() error {
	if !a.tx.explicit {
		a.empty()
	}
	if a.owes {
		if err := a.release(); err != nil {
			return err
		}
	}
	if err := a.client.send(encode(a.failure)); err != nil {
		return err
	}
	rest, err := a.discard()
	if err != nil {
		return err
	}

	next := unadmitted
	if rest.opens && !a.tx.explicit {
		if err := a.finish(); err != nil {
			return err
		}
		a.tx, a.present = transaction{explicit: true, steps: []step{plainBegin}}, false
		// JDBC sends its first statement without waiting for the answer to BEGIN.
		if !rest.worked && a.client.reader.Buffered() == 0 {
			next = refused
		}
	}
	a.tx.failed = a.tx.explicit
	if err := a.finish(); err != nil {
		return err
	}
	if err := a.client.send(encode(&pgproto3.ReadyForQuery{TxStatus: a.serverStatus()})); err != nil {
		return err
	}
	a.mu.Lock()
	a.keptBack, a.canceled = false, false
	a.mu.Unlock()
	return a.enter(next)
}

// discard skips the refused message and, like the server after an error, the rest up to their Sync.
func (a *admission) discard() (d discarded, err error) {
	r := *a.request
	for simple := r.kind == query || r.kind == functionCall; ; {
		d.add(r)
		if err := a.client.skip(r.header); err != nil || simple || r.kind == syncPoint {
			return d, err
		}
		if r.header, err = a.client.peekHeader(0); err != nil {
			return d, err
		}
		r, err = a.read(r.header)
		if a.proxy.longStatements.Release(r.borrowed); err != nil {
			return d, err
		}
	}
}

// clearRefusal runs in the state tidying. It rolls back the failed transaction, which would turn a new BEGIN down.
func (s *session) clearRefusal() error {
	d := s.newDetour()
	err := insist(func() (*pgproto3.ErrorResponse, error) {
		d.tx.steps = nil
		return d.run()
	})
	if err != nil {
		return err
	}
	s.mu.Lock()
	s.tx = transaction{}
	s.mu.Unlock()
	return s.enter(refused)
}
