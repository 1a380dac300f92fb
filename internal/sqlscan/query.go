package sqlscan

import (
	"slices"
	"strings"
)

// Past these bounds, a query counts as work.
const (
	maxNesting = 100
	maxCTEs    = 100
)

// expectation is what the next name in a scope would be.
type expectation uint8

const (
	anExpression expectation = iota
	aRelation
	anAlias
	aCTEName
)

// scope is the whole query, or what stands between two brackets.
type scope struct {
	expects expectation
	// selects says that a FROM here starts a list of relations, unlike that of extract(). listing says that one has.
	selects, listing bool
	// defining is the CTE that a WITH here has come to, and ctes are those that hide a table of the same name.
	defining  string
	recursive bool
	ctes      []string
	// isBody says that this is the body of the CTE that the scope around it is defining.
	isBody bool
	// function is the one whose arguments these are, and bounded says that they measure an array.
	function string
	bounded  bool
}

// query follows a SELECT far enough to find every relation and every function that it names.
type query struct {
	phrase
	scopes []scope
	// calling is the function whose bracket comes next.
	calling string

	relations, recursion bool
	calls                functionKind
}

func classifyQuery(p phrase, source []byte) Statement {
	q := query{phrase: p, scopes: make([]scope, 1, 4)}
	for i := 0; i < len(p); i++ {
		harmless := false
		if p[i].isName() {
			i, harmless = q.takeName(i)
		} else {
			i, harmless = q.takeOther(i)
		}
		if !harmless {
			return Statement{}
		}
	}
	if (q.recursion || q.calls&generating != 0) && !q.relations {
		return Statement{}
	}

	statement := Statement{Effect: Pins, Query: true, LetsGo: q.calls&lettingGo != 0, asks: q.calls&asking != 0}
	statement.SQL, statement.Lasting = p.settings(source)
	statement.MayBeSlow = (q.relations || q.calls&measuring != 0) && !statement.LetsGo && !statement.asks
	return statement
}

func (q *query) current() *scope { return &q.scopes[len(q.scopes)-1] }

// takeOther and takeName give the last token that they have dealt with, and whether the query can still be harmless.
func (q *query) takeOther(i int) (last int, harmless bool) {
	switch s, t := q.current(), q.at(i); {
	case t.is("("), t.is("["):
		// After a string, a bracket calls a function with a Unicode name.
		return i, (t.is("[") || q.at(i-1).kind != literal) && q.open(i)
	case t.is(")"), t.is("]"):
		return i, q.close(i)
	case s.expects == aRelation:
		return i, false
	case t.is(",") && s.defining != "":
		s.expects = aCTEName
	case t.is(",") && s.listing:
		s.expects = aRelation
	case t.is(".") && q.at(i+1).isName():
		return i + 1, !q.at(i + 2).is("(")
	default:
		s.expects = anExpression
	}
	return i, true
}

func (q *query) open(i int) bool {
	s, inner := q.current(), scope{function: q.calling}
	q.calling = ""
	switch before := q.at(i - 1); {
	case s.expects == aRelation:
		s.expects, inner.expects, inner.listing = anAlias, aRelation, true
	case s.defining != "" && (before.is("as") || before.is("materialized")):
		if inner.isBody = true; s.recursive {
			s.ctes = append(s.ctes, s.defining)
		}
	case s.defining != "" && before.text != s.defining:
		s.defining = ""
	}
	q.scopes = append(q.scopes, inner)
	return len(q.scopes) <= maxNesting && len(s.ctes) <= maxCTEs
}

func (q *query) close(i int) bool {
	if len(q.scopes) == 1 {
		return false
	}
	inner := *q.current()
	q.scopes = q.scopes[:len(q.scopes)-1]
	s := q.current()
	if s.bounded = s.bounded || inner.bounded; inner.isBody && !s.recursive {
		s.ctes = append(s.ctes, s.defining)
	}
	// JDBC counts up to the most columns that a key can have.
	short := q.at(i-4).is("(") && q.at(i-3).is("1") && q.at(i-2).is(",") && q.at(i-1).is("32")
	return inner.function != "generate_series" || inner.bounded || short
}

// path reads a name with any qualifiers.
func (q *query) path(i int) (schema, name string, last int) {
	name = q.at(i).text
	for ; q.at(i+1).is(".") && q.at(i+2).isName(); i += 2 {
		schema, name = name, q.at(i+2).text
	}
	return schema, name, i
}

func (q *query) takeName(i int) (last int, harmless bool) {
	s := q.current()
	schema, name, last := q.path(i)
	if s.expects == aCTEName {
		s.defining, s.expects = name, anExpression
		return last, true
	}
	bare := last == i && q.at(i).kind == word
	if bare {
		if last, harmless, known := q.takeKeyword(i); known {
			return last, harmless
		}
	}
	expected, called := s.expects, q.at(last+1).is("(")
	if s.expects = anExpression; expected == aRelation {
		s.expects = anAlias
	}
	s.bounded = s.bounded || arrayBounds[name]
	switch {
	case expected == aRelation && !called:
		return last, q.isHarmlessRelation(schema, name)
	case !called, expected == anAlias, bare && syntax[name], q.at(i-1).is(":") && q.at(i-2).is(":"):
	case name == "slot_acquire" && q.at(last+2).is(")"):
		return last, false // It asks for what the proxy would, and the proxy has the better way to wait.
	default:
		kind := kindOfFunction(schema, name)
		q.calls, q.calling = q.calls|kind, name
		return last, kind != 0
	}
	return last, true
}

// takeKeyword deals with the words that change what follows them.
func (q *query) takeKeyword(i int) (last int, harmless, known bool) {
	s, before, after := q.current(), q.at(i-1), q.at(i+1)
	switch name := q.at(i).text; {
	case name == "with" && (i == 0 || before.is("(")):
		if s.expects, s.listing, s.recursive = aCTEName, false, after.is("recursive"); s.recursive {
			q.recursion, i = true, i+1
		}
	case name == "select", name == "values" && after.is("(") && (s.expects != anAlias && !s.listing || before.is("(")):
		s.expects, s.selects, s.listing, s.defining = anExpression, true, false, ""
	case name == "table":
		s.expects, s.listing, s.defining = aRelation, false, ""
	case s.expects == aRelation:
		return i, true, name == "lateral" || name == "only"
	case name == "as" && s.defining == "" && after.isName():
		// A label or a type, which may be any word.
		_, _, i = q.path(i + 1)
		s.expects = anExpression
	case name == "from" && s.selects && (!before.is("distinct") || !q.followsIs(i-1)), name == "join":
		s.expects, s.listing = aRelation, true
	case name == "with" && after.is("ordinality"):
		i++
	case afterRelations[name]:
		s.expects, s.listing = anExpression, false
	case writing[name], name == "for" && (after.is("share") || after.is("key")):
		return i, false, true
	default:
		return i, true, false
	}
	return i, true, true
}

// followsIs says that the token comes after the operator IS or IS NOT.
func (q *query) followsIs(i int) bool {
	if q.at(i - 1).is("not") {
		i--
	}
	return q.at(i-1).is("is") && !q.at(i-2).is(".")
}

func (q *query) isHarmlessRelation(schema, name string) bool {
	if schema == "" && slices.ContainsFunc(q.scopes, func(s scope) bool { return slices.Contains(s.ctes, name) }) {
		return true
	}
	q.relations = true
	return isCatalog(schema, name)
}

// settings gives a query that makes only this one's calls of set_config() with constants, and calls nothing of the user's.
func (p phrase) settings(source []byte) (sql string, lasting bool) {
	var calls []string
	for i, t := range p {
		if call := p[i:]; t.is("set_config") && call.at(2).kind == literal && call.at(3).is(",") && call.at(4).kind == literal && call.at(5).is(",") {
			calls = append(calls, "pg_catalog.set_config("+string(source[call[2].start:call[4].end])+", true)")
			lasting = lasting || !call[6:].startsWith("true", ")")
		}
	}
	if calls == nil {
		return "", false
	}
	return "SELECT " + strings.Join(calls, ", "), lasting
}
