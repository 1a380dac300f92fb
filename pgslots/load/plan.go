package load

import (
	"fmt"
	"hash/maphash"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
)

// Plan is a query for rows of type T, and the relations to load beneath them. It is safe to share.
type Plan[T any] struct {
	sql       string
	args      []any
	scan      pgx.RowToFunc[T]
	relations []Relation[T]
	watchers  watchers[T]
	shape     shape
	// ownScan says that fields need not be filled by name.
	ownScan bool
}

// Query plans a query whose columns fill the fields of the struct T by name, as pgx.RowToStructByNameLax does. The query
// of a relation takes its parents' keys as an array: WHERE task_id = ANY($1).
func Query[T any](sql string, relations ...Relation[T]) Plan[T] {
	p := Plan[T]{sql: sql, scan: pgx.RowToStructByNameLax[T], relations: slices.Clone(relations), shape: shapeOf(sql)}
	for _, relation := range relations {
		p.shape.add(relation.shape)
		p.watchers = append(p.watchers, relation.watch)
	}
	return p
}

// WithArgs returns the plan with arguments for its query. In a relation they come after the keys.
func (p Plan[T]) WithArgs(args ...any) Plan[T] {
	p.args = args
	return p
}

// WithScan returns the plan with another way to read a row.
func (p Plan[T]) WithScan(scan pgx.RowToFunc[T]) Plan[T] {
	p.scan, p.ownScan = scan, true
	return p
}

// Relation loads something into parents of type P.
type Relation[P any] struct {
	shape shape
	// start returns the query for these parents, or nil if none has a key.
	start func(parentPath string, parents []P, from []*origin, t *tree) *query
	watch watcher[P]
}

// One is a relation to at most one row. The two key functions point at the values that must be equal, and return nil for
// NULL. set is called for each parent that has a match; parents with the same key share the row.
func One[P, C any, K comparable](name string, child Plan[C], parentKey func(*P) *K, key func(*C) *K, set func(*P, *C)) Relation[P] {
	return relate(name, child, parentKey, key, true, func(parent *P, matches []C) {
		if len(matches) > 0 {
			set(parent, &matches[0])
		}
	})
}

// Many is a relation to any number of rows. set is called for every parent, with its rows in the query's order and never
// with nil; parents with the same key share the slice.
func Many[P, C any, K comparable](name string, child Plan[C], parentKey func(*P) *K, key func(*C) *K, set func(*P, []C)) Relation[P] {
	return relate(name, child, parentKey, key, false, set)
}

func relate[P, C any, K comparable](
	name string, child Plan[C], parentKey func(*P) *K, key func(*C) *K, one bool, set func(*P, []C),
) Relation[P] {
	return Relation[P]{
		shape: child.shape,
		watch: watcherOf(name, parentKey),
		start: func(parentPath string, parents []P, from []*origin, t *tree) *query {
			asked := newKeySet[K](len(parents))
			groupOf := make([]int, len(parents))
			for i := range parents {
				groupOf[i] = asked.add(parentKey(&parents[i]))
			}
			path := parentPath + name
			m := &matching[C, K]{tree: t, sql: child.sql, args: child.args, origins: from, key: key}
			// The runs of a query are on different lanes, so each has origins of its own.
			var runs []origins
			m.query = func(keys []any, rows *[]C) *query {
				runs = append(runs, child.watchers.origins(child, keys))
				return child.query(path, keys, runs[len(runs)-1], rows)
			}
			var rows []C
			var bounds []int
			t.attach = append(t.attach, func() {
				for i, group := range groupOf {
					if group = m.ownerOf(group); group < 0 {
						set(&parents[i], []C{})
					} else {
						set(&parents[i], rows[bounds[group]:bounds[group+1]:bounds[group+1]])
					}
				}
			})
			if len(asked.keys) == 0 {
				return nil
			}

			m.done = func() (next []*query, err error) {
				if rows, bounds, err = groupByKey(m.rows, m.owners, asked.keys, one); err != nil {
					return nil, err
				}
				m.rows, m.owners = nil, nil
				return child.startRelations(path+".", rows, runs, t), nil
			}
			return m.ask(asked, nil)
		},
	}
}

// groupByKey sorts rows by the index of their key, keeping their order otherwise. Key i has sorted[bounds[i]:bounds[i+1]].
func groupByKey[C any, K comparable](rows []C, groupOf []int, keys []K, one bool) (sorted []C, bounds []int, err error) {
	bounds = make([]int, len(keys)+1)
	for _, group := range groupOf {
		if bounds[group+1]++; one && bounds[group+1] > 1 {
			return nil, nil, severalRows(keys[group])
		}
	}
	for i := range keys {
		bounds[i+1] += bounds[i]
	}
	sorted = make([]C, len(rows))
	next := slices.Clone(bounds)
	for i, group := range groupOf {
		sorted[next[group]] = rows[i]
		next[group]++
	}
	return sorted, bounds, nil
}

func severalRows[K comparable](key K) error {
	return fmt.Errorf("%w: %v; make the query unique by its key, or the relation a list", ErrSeveralRows, key)
}

// query appends the plan's rows to *rows.
func (p Plan[T]) query(path string, keys []any, found origins, rows *[]T) *query {
	return &query{path: path, sql: p.sql, args: append(keys, p.args...), leaf: len(p.relations) == 0, scan: func(row pgx.CollectableRow) error {
		return p.read(row, found, rows)
	}}
}

func (p Plan[T]) read(row pgx.CollectableRow, found origins, rows *[]T) error {
	value, err := p.scan(row)
	if err != nil {
		return err
	}
	*rows = append(*rows, value)
	return p.watchers.see(found, &(*rows)[len(*rows)-1], row)
}

func (p Plan[T]) startRelations(path string, rows []T, runs []origins, t *tree) (level []*query) {
	for i, relation := range p.relations {
		if q := relation.start(path, rows, originsAt(runs, i), t); q != nil {
			level = append(level, q)
		}
	}
	return level
}

// shape is what a plan's queries tell before they run.
type shape struct {
	// hash is the same for plans of the same queries.
	hash uint64
	// widths counts the queries at each level beneath the plan's own.
	widths []int
	// setsConfig says that a query may make a setting, which would reach its own lane only.
	setsConfig bool
	// settings are those that the queries read by name.
	settings []string
	// queries may call functions that make a setting.
	queries []string
}

var shapeSeed = maphash.MakeSeed()

func shapeOf(sql string) shape {
	lower := strings.ToLower(sql)
	return shape{
		hash: maphash.String(shapeSeed, sql), setsConfig: strings.Contains(lower, "set_config"), settings: settingsIn(lower), queries: []string{sql},
	}
}

func (s *shape) add(child shape) {
	s.hash, s.setsConfig = maphash.Comparable(shapeSeed, [2]uint64{s.hash, child.hash}), s.setsConfig || child.setsConfig
	s.settings, s.queries = append(s.settings, child.settings...), append(s.queries, child.queries...)
	for depth, width := range append([]int{1}, child.widths...) {
		if depth == len(s.widths) {
			s.widths = append(s.widths, 0)
		}
		s.widths[depth] += width
	}
}

// lanes is the most that the plan can use.
func (s shape) lanes() int {
	if s.setsConfig || len(s.widths) == 0 {
		return 1
	}
	return slices.Max(s.widths)
}
