package sqlscan

import (
	"regexp"
	"strings"
	"unicode"
)

// Effect is what a statement does to its transaction.
type Effect uint8

// The effects. Only the first needs a slot.
const (
	Works Effect = iota
	// Nothing is for a statement whose outcome does not depend on whether its transaction goes on.
	Nothing
	// Pins is for every query, since its names can stand for anything, and for whatever else takes a snapshot. Nobody knows
	// how to bring a new transaction to the same state.
	Pins
	Ends
	// Chains ends a transaction, and begins another like it.
	Chains
	Begins
	// Characterizes is SET TRANSACTION.
	Characterizes
	Sets
	// Marks is for savepoints, LISTEN and whatever else a transaction remembers apart from settings.
	Marks
	// Returns is ROLLBACK TO.
	Returns
)

// Replayed says that running such a statement again brings a new transaction to the same state.
func (e Effect) Replayed() bool { return e >= Begins }

// Statement is one that does no work.
type Statement struct {
	Effect Effect
	// SQL is set if the effect is replayed. For a query it has the calls of set_config() with constants, if there are any.
	SQL string
	// Lasting says that a commit would make it outlast the transaction.
	Lasting bool
	// Respells says that it may change how the server reads later text.
	Respells bool
	// Query says that it is a SELECT or the like, and LetsGo that it frees a lock or stops a query.
	Query, LetsGo bool
	// MayBeSlow says that it reads the catalogs or measures files.
	MayBeSlow bool
	// alone says that it is no work only as the whole of its message.
	alone bool
	asks  bool
}

// IsPlain says that its SQL reads the same under all settings.
func (s Statement) IsPlain() bool {
	return !strings.ContainsFunc(s.SQL, func(r rune) bool { return r == '\\' || r > unicode.MaxASCII })
}

// phrase is the tokens of a statement, with no comments.
type phrase []token

func (p phrase) at(i int) token {
	if i < 0 || i >= len(p) {
		return token{}
	}
	return p[i]
}

func (p phrase) startsWith(words ...string) bool {
	for i, word := range words {
		if !p.at(i).is(word) {
			return false
		}
	}
	return true
}

// skip drops the first token if it is one of the words.
func (p phrase) skip(words ...string) phrase {
	for _, word := range words {
		if p.startsWith(word) {
			return p[1:]
		}
	}
	return p
}

func (p phrase) isQuery() bool {
	return p[0].is("select") || p[0].is("with") || p[0].is("values") || p[0].is("table") || p[0].is("(")
}

func (p phrase) preparesTransaction() bool {
	return p.startsWith("prepare", "transaction") && !p.at(2).is("as") && !p.at(2).is("(")
}

// forgotten gives the prepared statement that this one removes or defines. An empty name stands for all.
func (p phrase) forgotten() (name string, found bool) {
	switch last := p[len(p)-1]; {
	case p.startsWith("discard", "all"), p.startsWith("deallocate") && last.is("all"):
		return "", true
	case p.startsWith("deallocate"):
		return last.text, true
	case p.startsWith("prepare") && !p.preparesTransaction():
		return p.at(1).text, true
	}
	return "", false
}

func classifyCommand(p phrase) Statement {
	if p[0].kind != word {
		return Statement{}
	}
	switch p[0].text {
	case "begin", "start":
		return Statement{Effect: Begins}
	case "commit", "end", "rollback", "abort":
		return Statement{Effect: effectOfEnding(p[1:].skip("work", "transaction"))}
	case "prepare":
		if p.preparesTransaction() {
			return Statement{Effect: Ends}
		}
		return Statement{Effect: Pins}
	case "set", "reset":
		return classifySet(p[1:])
	case "savepoint", "release":
		return Statement{Effect: Marks}
	case "listen", "unlisten":
		return Statement{Effect: Marks, Lasting: true}
	case "discard":
		if p.at(1).is("temp") || p.at(1).is("temporary") {
			return Statement{Effect: Marks, Lasting: true}
		}
		return Statement{Effect: Nothing}
	case "show", "close", "deallocate":
		return Statement{Effect: Nothing}
	case "create", "drop", "reindex", "alter":
		if concurrent.MatchString(p.outline()) {
			return Statement{Effect: Nothing, alone: true}
		}
	}
	return Statement{}
}

func effectOfEnding(rest phrase) Effect {
	switch {
	case rest.startsWith("prepared"):
		return Nothing
	case rest.startsWith("to"):
		return Returns
	case rest.startsWith("and", "chain"):
		return Chains
	}
	return Ends
}

func classifySet(rest phrase) Statement {
	local := rest.startsWith("local") && !rest.at(1).is(".")
	switch rest = rest.skip("local", "session"); {
	case rest.startsWith("transaction", "snapshot"):
		return Statement{Effect: Pins}
	case characteristics[strings.ToLower(rest.at(0).text)] && !rest.at(1).is("."):
		return Statement{Effect: Characterizes}
	}
	return Statement{Effect: Sets, Lasting: !local, Respells: respelling[strings.ToLower(rest.at(0).text)]}
}

var (
	characteristics = set("transaction transaction_isolation transaction_read_only transaction_deferrable")
	respelling      = set("all names client_encoding standard_conforming_strings backslash_quote")
)

// concurrent statements wait for the snapshots of waiters, and so would deadlock if they held the slot that those want.
var concurrent = regexp.MustCompile(`^((create (unique )?|drop )index concurrently |reindex (\( [^)]*\) )?\w+ concurrently |` +
	`reindex \( ([^)]*, )?concurrently ((true|on|1) )?[,)]|alter table .* detach partition .* (concurrently|finalize) $)`)

// outline gives the tokens, each followed by a space, with ? for a quoted name or a string.
func (p phrase) outline() string {
	var words strings.Builder
	for _, t := range p {
		if t.kind == quotedName || t.kind == literal && !isDigit(t.text[0]) {
			t.text = "?"
		}
		words.WriteString(t.text)
		words.WriteByte(' ')
	}
	return words.String()
}
