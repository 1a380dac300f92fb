package sqlscan

import (
	"math/bits"
	"slices"
	"strings"
)

// Shape stands for statements that differ only in their constants, their comments and the lengths of their lists. Zero is none.
type Shape struct {
	Hash uint64
	// Kin is the same for shapes that name the same tables and functions.
	Kin uint64
}

// Then gives the shape of a message that runs both. A statement that is repeated counts once, as in any list.
func (s Shape) Then(next Shape) Shape {
	if s.Hash == 0 || s == next {
		return next
	}
	return Shape{Mix(s.Hash, next.Hash) | 1, s.Kin | next.Kin}
}

// Verb is what a statement does with a shape.
type Verb uint8

// The verbs. All but the first are about a prepared statement or a cursor.
const (
	Runs Verb = iota
	Prepares
	Executes
	Declares
	Fetches
	Closes
)

// Part is a statement that can take time, or that names one. For Prepares and Declares, the shape is that of its query.
type Part struct {
	Verb Verb
	Name string
	Shape
	// Holds says that a cursor is WITH HOLD, so that its query runs at the commit.
	Holds bool
}

// Mix combines two hashes, in order.
func Mix(a, b uint64) uint64 {
	a = (bits.RotateLeft64(a, 5) ^ b) * 0x9e3779b97f4a7c15
	return a ^ a>>32
}

// Hash is FNV-1a, which is the quickest for words.
func Hash(text string) uint64 {
	hash := uint64(14695981039346656037)
	for i := range len(text) {
		hash = (hash ^ uint64(text[i])) * 1099511628211
	}
	return hash
}

// list is a whole statement, or what stands between two brackets. An element that is like the one before it is left out.
type list struct{ hash, element, previous uint64 }

func (l *list) endElement() {
	if l.element != 0 && l.element != l.previous {
		l.hash, l.previous = Mix(l.hash, l.element), l.element
	}
	l.element = 0
}

// shaper takes a statement's tokens one by one, so that a list of any length needs no memory.
type shaper struct {
	list
	outer []list
	// beyond counts the brackets past maxNesting.
	beyond int
	kin    uint64
	// last is the hash of the token before, if that was a name. namesTable says that the next name is a table's, and afterTable
	// that the last one was, or its schema's.
	last                   uint64
	namesTable, afterTable bool
}

func (t token) isConstant() bool {
	return t.kind == literal || t.kind == doubtful || t.kind == word && (t.text == "null" || t.text == "true" || t.text == "false")
}

func (s *shaper) take(t token) {
	last, namesTable, afterTable := s.last, s.namesTable, s.afterTable
	s.last, s.namesTable, s.afterTable = 0, false, false
	switch {
	case t.isConstant():
		s.element = Mix(s.element, '?')
	case t.kind != symbol:
		s.takeName(t, namesTable)
	case t.text == "(", t.text == "[":
		if s.noteKin(last); len(s.outer) == maxNesting {
			s.beyond++
		} else {
			s.outer, s.list = append(s.outer, s.list), list{}
		}
	case t.text == ")", t.text == "]":
		s.close()
	case t.text == ",":
		s.endElement()
	case t.text != "-": // It may be a constant's sign.
		s.element, s.namesTable = Mix(s.element, uint64(t.text[0])), afterTable && t.text == "."
	}
}

func (s *shaper) takeName(t token, namesTable bool) {
	s.last = Hash(t.text)
	s.element = Mix(s.element, s.last)
	switch {
	case t.is("values"):
		s.endElement()
	case t.is("from"), t.is("join"), t.is("into"), t.is("update"), t.is("table"):
		s.namesTable = true
	case namesTable:
		s.noteKin(s.last)
		s.afterTable = true
	}
}

// noteKin adds a name to the set, as two bits.
func (s *shaper) noteKin(name uint64) {
	if name != 0 {
		name = Mix(name, 0)
		s.kin |= 1<<(name%64) | 1<<(name>>6%64)
	}
}

func (s *shaper) close() {
	if s.beyond > 0 || len(s.outer) == 0 {
		s.beyond = max(s.beyond-1, 0)
		return
	}
	s.endElement()
	inner := s.hash
	s.list, s.outer = s.outer[len(s.outer)-1], s.outer[:len(s.outer)-1]
	// A row of VALUES is an element by itself, whatever follows the last one.
	isRow := s.element == 0
	if s.element = Mix(s.element, inner+1); isRow {
		s.endElement()
	}
}

// finish leaves out the unfinished elements of a statement that was cut, since the cut can fall anywhere.
func (s *shaper) finish(cut bool) Shape {
	if len(s.outer) > 0 {
		s.list = s.outer[0]
	}
	if cut {
		s.element = s.kin
	}
	s.endElement()
	shape := Shape{s.hash | 1, s.kin}
	*s = shaper{outer: s.outer[:0]}
	return shape
}

// takeBody takes the code of a DO block, which would otherwise be one constant.
func (s *shaper) takeBody(quoted string) {
	tag := strings.IndexByte(quoted[1:], '$') + 2
	if quoted[0] != '$' || tag < 2 {
		s.element = Mix(s.element, Hash(quoted))
		return
	}
	l := newLexer([]byte(quoted[tag:len(quoted)-tag]), false)
	for t, found := l.next(); found; t, found = l.next() {
		if t.kind != comment {
			s.take(t)
		}
	}
}

// part says what a statement with these tokens does with its shape.
func (p phrase) part(shape Shape) Part {
	switch {
	case p[0].is("prepare"):
		return Part{Verb: Prepares, Name: p.at(1).text, Shape: shape}
	case p[0].is("execute"):
		return Part{Verb: Executes, Name: p.at(1).text, Shape: shape}
	case p[0].is("declare"):
		hold := slices.IndexFunc(p, func(t token) bool { return t.is("for") }) - 1
		return Part{Verb: Declares, Name: p.at(1).text, Shape: shape, Holds: p.at(hold).is("hold") && p.at(hold-1).is("with")}
	case p[0].is("fetch"), p[0].is("move"):
		return Part{Verb: Fetches, Name: p[len(p)-1].text, Shape: Shape{Hash: Hash("fetch")}}
	case p[0].is("close"):
		return Part{Verb: Closes, Name: p.at(1).text}
	}
	return Part{Shape: shape}
}

// Identify gives a hash that is the same for texts of one shape, also for those that do no work.
func (t *Text) Identify() uint64 {
	var shape Shape
	for _, part := range t.Parts {
		shape = shape.Then(part.Shape)
	}
	if shape.Hash == 0 {
		return Hash(t.Outline())
	}
	return shape.Hash
}

// Outline is the start of what the text runs, with a question mark for each constant.
func (t *Text) Outline() string {
	var outline strings.Builder
	l, end := newLexer([]byte(t.body), t.backslashes), 0
	for next, found := l.next(); found; next, found = l.next() {
		if next.kind == doubtful || strings.Contains(next.text, `\`) || outline.Len() > maxExcerpt {
			return outline.String() + " ..."
		}
		if next.kind == comment {
			continue
		}
		if next.start > end && end > 0 {
			outline.WriteByte(' ')
		}
		if end = next.end; next.isConstant() {
			outline.WriteByte('?')
		} else {
			outline.WriteString(t.body[next.start:next.end])
		}
	}
	return outline.String()
}
