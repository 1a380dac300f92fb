package proxy

import (
	"slices"

	"github.com/pgslots/pgslots/internal/sqlscan"
)

// maxPrepared bounds the statements that a session is known to have. One beyond it counts as work.
const maxPrepared = 10_000

type prepared struct {
	text     *sqlscan.Text
	spelling spelling
}

// preparedStatements mirrors the server's. A change counts as soon as it is sent, and is taken back if it fails or is skipped.
type preparedStatements struct {
	byName      map[string]*prepared
	unconfirmed []replaced
}

type replaced struct {
	name   string
	former *prepared
}

func (p *preparedStatements) put(name string, statement *prepared) {
	if delete(p.byName, name); statement != nil && (len(p.byName) < maxPrepared || name == "") {
		p.byName[name] = statement
	}
}

// sent takes a Parse or a Close.
func (p *preparedStatements) sent(r *request) {
	var next *prepared
	former := p.byName[r.name]
	switch {
	case r.kind == parse:
		next = &prepared{r.text, r.spelling}
	case r.closesPortal:
		next = former
	}
	p.unconfirmed = append(p.unconfirmed, replaced{r.name, former})
	p.put(r.name, next)
}

func (p *preparedStatements) confirmed() {
	if len(p.unconfirmed) > 0 {
		p.unconfirmed = p.unconfirmed[1:]
	}
}

func (p *preparedStatements) failed() {
	for _, change := range slices.Backward(p.unconfirmed) {
		p.put(change.name, change.former)
	}
	p.unconfirmed = nil
}

// follow takes a text that is run. SQL cannot name the unnamed statement.
func (p *preparedStatements) follow(text *sqlscan.Text) {
	for _, name := range text.Forgets {
		if name != "" {
			delete(p.byName, clipName(name))
			continue
		}
		unnamed := p.byName[""]
		clear(p.byName)
		p.put("", unnamed)
	}
	for _, part := range text.Parts {
		if part.Verb == sqlscan.Prepares && part.Name != "" {
			p.put(clipName(part.Name), &prepared{text: sqlscan.Running(part.Shape)})
		}
	}
}
