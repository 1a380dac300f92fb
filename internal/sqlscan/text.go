// Package sqlscan tells the proxy what a client's SQL does, from its tokens alone. When in doubt, it is work.
package sqlscan

import (
	"regexp"
	"strings"
	"sync"
)

// Past these bounds, a text counts as work.
const (
	maxLead   = 1000
	MaxTokens = 20_000
)

const (
	maxExcerpt = 300
	maxBody    = 1024
)

// Text is the SQL of one message.
type Text struct {
	// Lead has the statements before the first that works, and Works says that there is such a one.
	Lead  []Statement
	Works bool
	// Asks says that it takes a slot by itself, and ends with a query, after which its transaction is never repeated.
	Asks bool
	// Opens says that it leaves a transaction block open, and Closes that it ends one and opens no other.
	Opens, Closes bool
	// TakesBack says that it may undo settings, by ending a transaction or going back to a savepoint.
	TakesBack bool
	// Unsettles says that it may change the session's settings, or drop its slot.
	Unsettles bool
	// LocksFirst says that its first work is a LOCK, which takes no snapshot.
	LocksFirst bool
	// Locks says that it may leave the session an advisory lock.
	Locks bool
	// Settings are those that it is seen to make. Resets says that it may change others too.
	Settings []Setting
	Resets   bool
	// Parts are its queries and its work. Acquires says that one of them expects to find a slot, or to take one.
	Parts    []Part
	Acquires bool
	// Forgets names the prepared statements that it may remove or replace. An empty name stands for all.
	Forgets []string
	Tags    []Tag
	// start is that of the text, and body that of its first part.
	start, body string
	backslashes bool
}

// Options say how to read a text.
type Options struct {
	// Backslashes says that standard_conforming_strings is off.
	Backslashes bool
	// Unsure says that this may have changed since the server last reported it.
	Unsure bool
	// Cut says that this is only the start of it.
	Cut bool
}

// Unknown stands for SQL that could be anything.
func Unknown() *Text {
	return &Text{Works: true, Opens: true, Unsettles: true, Resets: true, Locks: true}
}

// Running stands for work of that shape, whose SQL is not known.
func Running(shape Shape) *Text { return &Text{Works: true, Parts: []Part{{Shape: shape}}} }

// scan is a text that is being read.
type scan struct {
	Text
	source []byte
	// tokens are those of the current statement.
	tokens     []token
	depth      int
	doubt      bool
	inRoutine  bool
	statements int
	shaper     shaper
	// inQuery says that a PREPARE or a DECLARE has come to its query.
	inQuery, cut bool
	// bodyAt is where the first part starts, and setConfigs counts the calls of that name that were understood.
	bodyAt, setConfigs int
	// Comments from the first working statement on count for more than those before it.
	comments, earlier comments
}

// scans keeps the slices of those that have been used, since allocating them took much of the time.
var scans = sync.Pool{New: func() any { return new(scan) }}

// Read takes time in proportion to the text, and keeps no reference to it.
func Read(source []byte, options Options) *Text {
	l := newLexer(source, options.Backslashes)
	s := scans.Get().(*scan)
	*s = scan{source: source, doubt: options.Unsure && strings.Contains(l.lower, `\`),
		tokens: s.tokens[:0], shaper: shaper{outer: s.shaper.outer[:0]}, comments: s.comments[:0]}
	if len(source) <= maxBody {
		defer scans.Put(s)
	}
	for t, found := l.next(); found; t, found = l.next() {
		s.take(t)
	}
	several := s.statements > 0
	s.doubt, s.cut = s.doubt || options.Cut, options.Cut
	s.endStatement()

	text := s.Text
	if options.Cut {
		text.Works, text.Unsettles, text.Opens, text.Closes = true, true, text.Opens || several, false
	}
	for _, statement := range text.Lead {
		text.Works = text.Works || statement.alone && s.statements > 1
		text.Asks = text.Asks || statement.asks && text.Lead[len(text.Lead)-1].Query
	}
	// These count inside strings too, where a DO block or an EXECUTE has them.
	setConfigs := strings.Count(l.lower, "set_config")
	text.Resets = text.Resets || options.Cut || setConfigs > s.setConfigs
	text.Unsettles = text.Unsettles || setConfigs > 0 || strings.Contains(l.lower, "advisory_unlock")
	text.Locks = strings.Contains(l.lower, "advisory_lock")
	if strings.Contains(l.lower, "slot_") {
		text.Unsettles = text.Unsettles || strings.Contains(l.lower, "slot_release") || strings.Contains(l.lower, "slot_unreserve")
		text.Acquires = acquiring.MatchString(l.lower)
	}
	text.Tags = s.earlier.addTags(s.comments.addTags(nil, source), source)
	text.start, text.backslashes = string(source[:min(len(source), maxExcerpt)]), options.Backslashes
	if text.body = l.lower[s.bodyAt:]; len(l.lower) > maxBody {
		text.body = strings.Clone(text.body[:min(len(text.body), maxBody)])
	}
	return &text
}

func (s *scan) take(t token) {
	switch {
	case t.kind == comment:
		s.comments.add(t)
		return
	case t.is(";") && s.depth <= 0:
		s.endStatement()
		return
	case t.is("("):
		s.depth++
	case t.is(")"):
		s.depth--
	case t.is("atomic") && len(s.tokens) > 0 && s.tokens[len(s.tokens)-1].is("begin"):
		s.inRoutine = true
	}
	s.shape(t)
	if len(s.tokens) == MaxTokens {
		s.tokens, s.doubt = s.tokens[:MaxTokens-1], true
	}
	s.tokens, s.doubt = append(s.tokens, t), s.doubt || t.kind == doubtful
}

func (s *scan) shape(t token) {
	switch first := phrase(s.tokens).at(0); {
	case first.is("do") && t.kind == literal:
		s.shaper.takeBody(t.text)
	case !s.inQuery && s.depth == 0 && (first.is("prepare") && t.is("as") || first.is("declare") && t.is("for")):
		s.shaper, s.inQuery = shaper{}, true
	default:
		s.shaper.take(t)
	}
}

func (s *scan) addPart(tokens phrase, shape Shape) {
	if len(s.Parts) == 0 {
		s.bodyAt = tokens[0].start
	}
	if part := tokens.part(shape); len(s.Parts) == 0 || len(s.Parts) < maxLead && part != s.Parts[len(s.Parts)-1] {
		part.Name = strings.Clone(part.Name)
		s.Parts = append(s.Parts, part)
	}
}

func (s *scan) endStatement() {
	tokens := phrase(s.tokens)
	if s.tokens = s.tokens[:0]; len(tokens) == 0 {
		return
	}
	shape := s.shaper.finish(s.cut)
	s.statements, s.inQuery = s.statements+1, false
	if s.inRoutine {
		// The statements of a BEGIN ATOMIC body have semicolons of their own, and its END commits nothing.
		s.inRoutine, s.Works = !tokens.startsWith("end"), true
		return
	}
	statement := Statement{Effect: Works}
	if !tokens.isQuery() {
		statement = classifyCommand(tokens)
	} else if !s.Works {
		statement = classifyQuery(tokens, s.source)
	}

	switch statement.Effect {
	case Begins, Chains:
		s.Opens, s.Closes = true, false
	case Ends:
		s.Opens, s.Closes = false, true
	default:
	}
	if statement.Effect == Works || statement.Query || s.doubt || tokens[0].is("close") || tokens[0].is("prepare") && statement.Effect == Pins {
		s.addPart(tokens, shape)
	}
	s.TakesBack = s.TakesBack || statement.Effect == Ends || statement.Effect == Chains || statement.Effect == Returns
	s.LocksFirst = s.LocksFirst || !s.Works && tokens[0].is("lock")
	s.readSettings(tokens)
	if name, forgets := tokens.forgotten(); forgets && len(s.Forgets) < maxLead {
		s.Forgets = append(s.Forgets, strings.Clone(name))
	} else if forgets {
		s.Forgets = []string{""}
	}

	if s.Works = s.Works || s.doubt || statement.Effect == Works || len(s.Lead) == maxLead; s.Works {
		return
	}
	if statement.Effect.Replayed() {
		statement.SQL = string(s.source[tokens[0].start:tokens[len(tokens)-1].end])
	}
	s.Lead = append(s.Lead, statement)
	for _, c := range s.comments {
		s.earlier.add(c)
	}
	s.comments = s.comments[:0]
}

var (
	acquiring = regexp.MustCompile(`\bslot_(acquire|try_acquire|wait|hold|reserve|adopt|widen|share)"?\s*[(]`)
	secretive = regexp.MustCompile(`(?i)passw|secret|crypt|dblink|://`)
)

// Excerpt is the start of the text on one line. Where it speaks of a secret, it shows no string.
func (t *Text) Excerpt() string {
	excerpt := t.start
	if secretive.MatchString(excerpt) {
		if quote := strings.IndexAny(excerpt, "'$"); quote >= 0 {
			excerpt = excerpt[:quote] + "..."
		}
	}
	return strings.Join(strings.FieldsFunc(excerpt, func(r rune) bool { return r <= ' ' }), " ")
}

func set(words string) map[string]bool {
	members := map[string]bool{}
	for member := range strings.FieldsSeq(words) {
		members[member] = true
	}
	return members
}
