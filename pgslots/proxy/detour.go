package proxy

import (
	"slices"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/internal/sqlscan"
)

const (
	savepointSQL = `SAVEPOINT "pgslots proxy"`
	backSQL      = `ROLLBACK TO "pgslots proxy"`
	onwardSQL    = `RELEASE "pgslots proxy"`
	// failSQL is no SQL, so it fails its transaction without taking a snapshot. It shows in the server's log.
	failSQL = "pgslots refused this transaction a slot"
)

// detour runs the proxy's statements in the middle of a client's transaction, which has no slot.
//
// If that transaction can be repeated exactly, it ends it, runs them in one of its own, and begins the client's anew, all in one
// round trip. So a wait is outside the client's snapshot and timeouts, and holds none of the locks that its Parse has taken.
// Any other transaction gets them in place, behind a savepoint.
type detour struct {
	*session
	// tx is the client's transaction, until finish puts it back in the session.
	tx transaction
	// present says that the server has it open.
	present          bool
	inPlace, guarded bool
	// undo says that it must not be committed. lost says that an error has ended one that had to stay in place.
	undo, lost bool
	// comment goes before the COMMIT of its own transaction.
	comment string
}

// newDetour needs a busy state.
func (s *session) newDetour() *detour {
	s.mu.Lock()
	defer s.mu.Unlock()
	return &detour{session: s, tx: s.tx, present: s.tx.explicit || s.exchange.open}
}

// start sends statements, and settle must follow once they have run.
func (d *detour) start(body ...statement) (*call, error) {
	if d.inPlace {
		if d.tx.explicit && !d.guarded {
			body = append(commands(savepointSQL), body...)
		}
		return d.session.start(body, d.tx.explicit)
	}
	all := make([]statement, 0, len(body)+len(d.tx.steps)+4)
	if d.present {
		all = append(all, d.leaving()...)
	}
	if len(body) > 0 {
		all = append(append(append(all, statement{sql: admit.BeginPlain}), body...), statement{sql: d.comment + "COMMIT"})
	}
	steps := d.tx.steps
	if len(body) > 0 && !d.tx.explicit {
		steps = nil // An implicit transaction would leave the server with no Sync, so it is begun anew last of all.
	}
	d.present, d.undo, d.tx.portals = len(steps) > 0, false, nil
	return d.session.start(append(all, replay(steps)...), d.tx.explicit || !d.present)
}

// leaving commits where there is nothing to commit, since people watch their servers' share of rollbacks.
func (d *detour) leaving() []statement {
	ending := "COMMIT"
	if d.undo || slices.ContainsFunc(d.tx.steps, func(s step) bool { return s.Lasting }) {
		ending = "ROLLBACK"
	}
	if d.tx.explicit {
		return commands(ending)
	}
	return commands("BEGIN", ending) // On its own it would draw a warning.
}

func replay(steps []step) (statements []statement) {
	for _, s := range steps {
		statements = append(statements, statement{sql: s.SQL})
	}
	return statements
}

// settle leaves the server ready for more of the detour, whether or not the call has failed.
func (d *detour) settle(c *call) (*pgproto3.ErrorResponse, error) {
	d.guarded = d.inPlace && d.tx.explicit && (d.guarded || c.completed() > 0)
	if c.failure == nil {
		return nil, nil
	}
	if d.inPlace && !d.guarded {
		d.lost = true
		d.empty()
	}
	return c.failure, insist(func() (*pgproto3.ErrorResponse, error) {
		if d.guarded {
			return d.runSynced(commands(backSQL)...)
		}
		if d.present = false; d.serverStatus() == statusIdle {
			return d.runSynced()
		}
		return d.runSynced(commands("ROLLBACK")...)
	})
}

func (d *detour) run(body ...statement) (*pgproto3.ErrorResponse, error) {
	c, err := d.start(body...)
	if err == nil {
		err = d.await(c)
	}
	if err != nil {
		return nil, err
	}
	return d.settle(c)
}

// empty gives up all that the client's transaction has done. The next statements roll it back.
func (d *detour) empty() {
	var steps []step
	if d.tx.explicit {
		steps = []step{plainBegin}
	}
	d.tx, d.inPlace, d.guarded, d.undo = transaction{explicit: d.tx.explicit, failed: d.tx.failed, steps: steps}, false, false, true
}

// learnModes completes the steps of a chained transaction. They chain too, since a failure takes back only the modes of a BEGIN.
func (d *detour) learnModes() (*pgproto3.ErrorResponse, error) {
	var isolation, readOnly, deferrable rows
	failure, err := d.runSynced(statement{sql: "SHOW transaction_isolation", into: &isolation},
		statement{sql: "SHOW transaction_read_only", into: &readOnly}, statement{sql: "SHOW transaction_deferrable", into: &deferrable})
	if err != nil || failure != nil {
		return failure, err
	}
	begin := plainBegin
	begin.SQL += " ISOLATION LEVEL " + isolation.at(0) + map[string]string{"on": ", READ ONLY", "off": ", READ WRITE"}[readOnly.at(0)] +
		map[string]string{"on": ", DEFERRABLE", "off": ", NOT DEFERRABLE"}[deferrable.at(0)]
	d.tx.steps, d.tx.chained = slices.Concat([]step{begin, chain}, d.tx.steps), false
	return nil, nil
}

func (d *detour) release() error {
	d.mu.Lock()
	if d.condition != nil && d.condition.setting != "" {
		d.comment = sqlscan.ConditionNote(d.condition.setting, d.condition.pattern)
	}
	// With no note, the release would have to read the lock table.
	statements := append(set(d.slotNote, false), statement{sql: admit.ReleaseSQL})
	d.slotNote = nil
	d.mu.Unlock()
	return insist(func() (*pgproto3.ErrorResponse, error) {
		defer func() { statements = commands(noTimeoutSQL, admit.ReleaseSQL) }()
		return d.run(statements...)
	})
}

// finish hands the server back to the client, in the transaction that it had. Any more statements run in that one.
func (d *detour) finish(more ...statement) error {
	err := insist(func() (*pgproto3.ErrorResponse, error) {
		switch {
		case d.guarded:
			return d.runSynced(slices.Concat(commands(backSQL), more, commands(onwardSQL))...)
		case !d.inPlace && (d.present && d.undo || !d.present && len(d.tx.steps) > 0):
			return d.run()
		}
		return nil, nil
	})
	if d.guarded = false; err == nil && d.tx.failed && d.serverStatus() != statusFailed {
		_, err = d.runSynced(commands(failSQL)...)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.session.tx = d.tx
	return err
}
