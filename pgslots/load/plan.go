package load

import (
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"
)

// Plan is a query for rows of type T, and the relations to load beneath them. It is safe to share.
type Plan[T any] struct {
	sql       string
	args      []any
	scan      pgx.RowToFunc[T]
	relations []Relation[T]
	pace      *pace
}

// Query plans a query whose columns fill the fields of the struct T by name, as pgx.RowToStructByNameLax does. The query
// of a relation takes its parents' keys as an array: WHERE task_id = ANY($1).
func Query[T any](sql string, relations ...Relation[T]) Plan[T] {
	return Plan[T]{sql: sql, scan: pgx.RowToStructByNameLax[T], relations: slices.Clone(relations), pace: new(pace)}
}

// WithArgs returns the plan with arguments for its query. In a relation they come after the keys.
func (p Plan[T]) WithArgs(args ...any) Plan[T] {
	p.args = args
	return p
}

// WithScan returns the plan with another way to read a row.
func (p Plan[T]) WithScan(scan pgx.RowToFunc[T]) Plan[T] {
	p.scan = scan
	return p
}

// Relation loads something into parents of type P.
type Relation[P any] struct {
	// widths counts the queries at the relation's own level and at each one below.
	widths []int
	// start returns the query for these parents, or nil if none has a key.
	start func(parentPath string, parents []P, t *tree) *query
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
		widths: append([]int{1}, child.widths()...),
		start: func(parentPath string, parents []P, t *tree) *query {
			asked := keySet[K]{index: make(map[K]int, len(parents))}
			groupOf := make([]int, len(parents))
			for i := range parents {
				groupOf[i] = asked.add(parentKey(&parents[i]))
			}
			var rows []C
			var bounds []int
			t.attach = append(t.attach, func() {
				for i, group := range groupOf {
					if group < 0 {
						set(&parents[i], []C{})
					} else {
						set(&parents[i], rows[bounds[group]:bounds[group+1]:bounds[group+1]])
					}
				}
			})
			if len(asked.keys) == 0 {
				return nil
			}

			q := child.query(parentPath+name, keyArguments(asked.keys), &rows)
			q.then = func() (next []*query, err error) {
				if rows, bounds, err = groupByKey(rows, key, asked, one); err != nil {
					return nil, err
				}
				return child.startRelations(q.path+".", rows, t), nil
			}
			return q
		},
	}
}

// groupByKey sorts rows by the index of their key, keeping their order otherwise. Key i has sorted[bounds[i]:bounds[i+1]].
func groupByKey[C any, K comparable](rows []C, key func(*C) *K, asked keySet[K], one bool) (sorted []C, bounds []int, err error) {
	groupOf := make([]int, len(rows))
	bounds = make([]int, len(asked.keys)+1)
	for i := range rows {
		if groupOf[i], err = asked.find(key(&rows[i])); err != nil {
			return nil, nil, err
		}
		if bounds[groupOf[i]+1]++; one && bounds[groupOf[i]+1] > 1 {
			return nil, nil, severalRows(asked.keys[groupOf[i]])
		}
	}
	for i := range asked.keys {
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
func (p Plan[T]) query(path string, keys []any, rows *[]T) *query {
	return &query{path: path, sql: p.sql, args: append(keys, p.args...), leaf: len(p.relations) == 0, scan: func(row pgx.CollectableRow) error {
		value, err := p.scan(row)
		*rows = append(*rows, value)
		return err
	}}
}

func (p Plan[T]) startRelations(path string, rows []T, t *tree) (level []*query) {
	for _, relation := range p.relations {
		if q := relation.start(path, rows, t); q != nil {
			level = append(level, q)
		}
	}
	return level
}

// widths counts the queries at each level beneath the plan's own.
func (p Plan[T]) widths() (widths []int) {
	for _, relation := range p.relations {
		for depth, width := range relation.widths {
			if depth == len(widths) {
				widths = append(widths, 0)
			}
			widths[depth] += width
		}
	}
	return widths
}

func (p Plan[T]) widestLevel() int { return slices.Max(append(p.widths(), 1)) }
