package load

import (
	"context"
	"fmt"
	"slices"
	"strings"
)

// matching runs a relation's query for some keys, and finds out which key each row is for.
//
// Go's == answers that for integers and plain text. For other keys the server says which of them may be equal. Keys that
// may be equal and are spelt differently, such as 1 and 1.00, are then asked for in separate runs of the query, so that
// each gets exactly the rows that the query gives for it.
type matching[C any, K comparable] struct {
	tree *tree
	sql  string
	args []any
	// origins are where the parents' keys were read from.
	origins []*origin
	// query returns the relation's query, which appends to *rows.
	query func(keys []any, rows *[]C) *query
	key   func(*C) *K
	// done is called when the fields below are complete, and returns the queries that follow.
	done func() ([]*query, error)

	rows []C
	// owners has, for each row, the index of its key.
	owners []int
	// twins maps a key that was left out to the identical one whose rows it shares.
	twins   map[int]int
	pending int
}

// ownerOf returns the index under which a key's rows are found.
func (m *matching[C, K]) ownerOf(key int) int {
	if twin, has := m.twins[key]; has {
		return m.ownerOf(twin)
	}
	return key
}

// ask returns one run of the query. places has each key's index among all the keys, or is nil if these are all.
func (m *matching[C, K]) ask(asked *keySet[K], places []int) *query {
	var rows []C
	var verdict verdict
	columns := keyArguments(asked.keys)
	q := m.query(slices.Clip(columns), &rows)
	m.pending++
	if len(columns) > 1 || formOf(columns[0]) != plainForm {
		q.leaf = false
		q.after = func(ctx context.Context, db querier) (err error) {
			verdict, err = m.judge(ctx, db, q, columns, asked, rows)
			return err
		}
	}
	place := func(key int) int {
		if places == nil {
			return key
		}
		return places[key]
	}
	q.then = func() (next []*query, err error) {
		m.pending--
		if verdict.runs == nil {
			if err := m.keep(rows, verdict, asked, place); err != nil || m.pending > 0 {
				return nil, err
			}
			return m.done()
		}
		m.tree.meter.refund(q)
		rows = nil
		if m.twins == nil {
			m.twins = map[int]int{}
		}
		for key, twin := range verdict.twins {
			m.twins[place(key)] = place(twin)
		}
		for _, run := range verdict.runs {
			keys, places := newKeySet[K](len(run)), make([]int, len(run))
			for i, key := range run {
				keys.add(&asked.keys[key])
				places[i] = place(key)
			}
			next = append(next, m.ask(keys, places))
		}
		return next, nil
	}
	return q
}

func (m *matching[C, K]) keep(rows []C, v verdict, asked *keySet[K], place func(int) int) error {
	kept := rows[:0]
	m.owners = slices.Grow(m.owners, len(rows))
	for i := range rows {
		owner := stray
		if v.owners != nil {
			owner = v.owners[i]
		} else if found, known := asked.find(m.key(&rows[i])); known {
			owner = found
		}
		switch owner {
		case stray:
			return strayRow(m.key(&rows[i]))
		case unwanted:
		default:
			kept, m.owners = append(kept, rows[i]), append(m.owners, place(owner))
		}
	}
	clear(rows[len(kept):])
	if m.rows == nil {
		m.rows = kept
	} else {
		m.rows = append(m.rows, kept...)
	}
	return nil
}

// A row that belongs to nobody means that the key is not what the query compares, and dropping it would hide that.
func strayRow[K comparable](key *K) error {
	if key == nil {
		return fmt.Errorf("%w: NULL; compare the key column with $1", ErrStrayRow)
	}
	return fmt.Errorf("%w: %v; the key must be the column that the query compares with $1", ErrStrayRow, *key)
}

// judge returns the zero verdict where Go's == is right.
func (m *matching[C, K]) judge(ctx context.Context, db querier, q *query, columns []any, asked *keySet[K], rows []C) (v verdict, err error) {
	if err := checkFloatDigits(ctx, db, columns); err != nil {
		return verdict{}, err
	}
	widened := func(part int, array string) bool {
		if strings.HasSuffix(array, "citext[]") {
			return slices.ContainsFunc(rows, func(row C) bool { _, known := asked.find(m.key(&row)); return !known })
		}
		return array == "bpchar[]" && isPadded(columns[part])
	}
	var mismatches [][]*column
	for _, o := range m.origins {
		if err := o.checkRounding(); err != nil {
			return verdict{}, err
		}
		if mismatches, err = o.mismatches(ctx, db, m.tree, m.sql, q.resultTypes, widened, mismatches); err != nil {
			return verdict{}, err
		}
	}
	if len(rows) > 0 {
		v, err = m.assign(ctx, db, q, columns, mismatches, asked, rows)
	}
	// Only a run that is kept has no two equal keys, so that a row which it misses is missing for a key.
	if err == nil && v.runs == nil && mismatches != nil {
		err = checkJoin(ctx, db, mismatches, m.sql, slices.Concat(columns, m.args))
	}
	return v, err
}

func (m *matching[C, K]) assign(
	ctx context.Context, db querier, q *query, columns []any, mismatches [][]*column, asked *keySet[K], rows []C,
) (verdict, error) {
	// The keys that were asked for are followed by the others that came back.
	others, placeOfRow := newKeySet[K](0), make([]int, len(rows))
	for i := range rows {
		key := m.key(&rows[i])
		if key == nil {
			return verdict{}, strayRow(key)
		}
		var known bool
		if placeOfRow[i], known = asked.find(key); !known {
			placeOfRow[i] = len(asked.keys) + others.add(key)
		}
	}
	allKnown := len(others.keys) == 0
	if allKnown && !slices.ContainsFunc(columns, func(column any) bool { return formOf(column) != plainForm }) {
		return verdict{}, nil
	}
	comparisons, err := m.tree.comparisons(ctx, db, m.sql, q.resultTypes, columns)
	for i, parents := range mismatches[:min(len(mismatches), len(comparisons))] {
		for _, parent := range parents {
			// Keys that the parent's type holds equal need runs of their own too.
			if comparisons[i].array == "text[]" {
				comparisons[i].array = parent.array
			}
		}
	}
	if err != nil || comparisons == nil || allKnown && !slices.ContainsFunc(comparisons, comparison.isLoose) {
		return verdict{}, err
	}
	all := slices.Concat(asked.keys, others.keys)
	classes, err := classify(ctx, db, comparisons, keyArguments(all), len(all))
	if err != nil {
		return verdict{}, fmt.Errorf("cannot compare the keys: %w", err)
	}
	return decide(classes, len(asked.keys), placeOfRow), nil
}

// What a verdict has in place of an owner.
const (
	stray = -1
	// unwanted is a row that a = ANY($1) AND b = ANY($2) lets through: its columns were asked for, but not together.
	unwanted = -2
)

// verdict is what to do with the rows of one run: give each to its owner, or drop them and ask again.
type verdict struct {
	owners []int
	// runs are the keys to ask for instead. They leave out those that have a twin.
	runs  [][]int
	twins map[int]int
}

// decide takes the classes of each column for the keys that were asked for, and then for the others.
func decide(columns []classes, asked int, placeOfRow []int) verdict {
	// spellings numbers, for each column and class, the spellings that were asked for.
	spellings := make([]map[int]map[string]int, len(columns))
	for c := range spellings {
		spellings[c] = map[int]map[string]int{}
	}
	classesOf := func(key int) (id string) {
		for _, column := range columns {
			id += fmt.Sprint(column.of(key), ",")
		}
		return id
	}
	v := verdict{twins: map[int]int{}}
	runOf, first := map[string]int{}, map[[2]string]int{}
	var run string
	for key := range asked {
		run = ""
		for c, column := range columns {
			class, spelling := column.of(key), column.spellings[key]
			if spellings[c][class] == nil {
				spellings[c][class] = map[string]int{}
			}
			number, seen := spellings[c][class][spelling]
			if !seen {
				number = len(spellings[c][class])
				spellings[c][class][spelling] = number
			}
			run += fmt.Sprint(number, ",")
		}
		id := [2]string{run, classesOf(key)}
		if twin, has := first[id]; has {
			v.twins[key] = twin
			continue
		}
		if _, has := runOf[run]; !has {
			runOf[run], v.runs = len(v.runs), append(v.runs, nil)
		}
		first[id], v.runs[runOf[run]] = key, append(v.runs[runOf[run]], key)
	}
	if len(v.runs) > 1 || len(v.twins) > 0 {
		return v
	}

	for row, place := range placeOfRow {
		if place < asked {
			continue
		}
		owner, has := first[[2]string{run, classesOf(place)}]
		if !has {
			owner = unwanted
			for c, column := range columns {
				if spellings[c][column.of(place)] == nil {
					owner = stray
				}
			}
		}
		placeOfRow[row] = owner
	}
	return verdict{owners: placeOfRow}
}
