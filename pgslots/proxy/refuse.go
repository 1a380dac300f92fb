package proxy

import (
	"github.com/jackc/pgx/v5/pgproto3"
)

// discarded sums up the messages that a refusal keeps from the server.
type discarded struct {
	// opens says that they would have left a transaction block open.
	opens bool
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

	if rest.opens && !a.tx.explicit {
		if err := a.finish(); err != nil {
			return err
		}
		a.tx, a.present = transaction{explicit: true, steps: []step{plainBegin}}, false
	}
	a.tx.failed = a.tx.explicit
	if err := a.finish(); err != nil {
		return err
	}
	if err := a.client.send(encode(&pgproto3.ReadyForQuery{TxStatus: a.serverStatus()})); err != nil {
		return err
	}
	a.mu.Lock()
	if a.keptBack, a.canceled = false, false; a.exchange.status == statusIdle {
		a.endTransaction()
	}
	a.mu.Unlock()
	return a.enter(unadmitted)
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
