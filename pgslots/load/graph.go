package load

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/pgslots"
)

// Kind is a type of entity in a graph, with the references that lead from it. Declare all of them before the first load;
// it is then safe to share.
type Kind[T any] struct {
	name     string
	newIndex func() func(row *T) (entity *T, isNew, hasID bool)
	links    []link[T]
	watchers watchers[T]
}

// link returns the query that follows one reference from newly reached entities, or nil if there is nothing to ask.
type link[T any] func(w *walk, parents []*T, found []*origin) *query

// NewKind declares a kind whose entities are told apart by id.
func NewKind[T any, K comparable](name string, id func(*T) *K) *Kind[T] {
	return &Kind[T]{name: name, newIndex: func() func(*T) (*T, bool, bool) {
		ids := newKeySet[K](0)
		var entities []*T
		return func(row *T) (*T, bool, bool) {
			switch i := ids.add(id(row)); {
			case i < 0:
				return nil, false, false
			case i < len(entities):
				return entities[i], false, true
			}
			entities = append(entities, row)
			return row, true, true
		}
	}}
}

// LinkOne declares a reference to at most one entity, with the arguments of One. The plan gives the query only.
func LinkOne[P, C any, K comparable](
	from *Kind[P], name string, to *Kind[C], plan Plan[C], parentKey func(*P) *K, key func(*C) *K, set func(*P, *C),
) {
	addLink(from, name, to, plan, parentKey, key, true, func(parent *P, matches []*C) {
		if len(matches) > 0 {
			set(parent, matches[0])
		}
	})
}

// LinkMany declares a reference to any number of entities, with the arguments of Many.
func LinkMany[P, C any, K comparable](
	from *Kind[P], name string, to *Kind[C], plan Plan[C], parentKey func(*P) *K, key func(*C) *K, set func(*P, []*C),
) {
	addLink(from, name, to, plan, parentKey, key, false, set)
}

func addLink[P, C any, K comparable](
	from *Kind[P], name string, to *Kind[C], plan Plan[C], parentKey func(*P) *K, key func(*C) *K, one bool, set func(*P, []*C),
) {
	// state is what one load knows of this link: each key is asked for once.
	type state struct {
		asked   *keySet[K]
		matches [][]*C
	}
	identity := new(int)
	start := func(w *walk, parents []*P, found []*origin) *query {
		s := stateOf(w, identity, func() *state { return &state{asked: newKeySet[K](0)} })
		known := len(s.asked.keys)
		for _, parent := range parents {
			group := s.asked.add(parentKey(parent))
			w.attach = append(w.attach, func() {
				if group < 0 || s.matches[group] == nil {
					set(parent, []*C{})
				} else {
					set(parent, slices.Clip(s.matches[group]))
				}
			})
		}
		s.matches = append(s.matches, make([][]*C, len(s.asked.keys)-known)...)
		if len(s.asked.keys) == known {
			return nil
		}
		fresh := newKeySet[K](len(s.asked.keys) - known)
		for i := known; i < len(s.asked.keys); i++ {
			fresh.add(&s.asked.keys[i])
		}
		m := &matching[reached[C], K]{tree: &w.tree, sql: plan.sql, args: plan.args, origins: found, key: func(r *reached[C]) *K { return key(r.row) }}
		m.query = func(keys []any, rows *[]reached[C]) *query {
			return to.query(w, plan, from.name+"."+name, keys, func(row *C) (err error) {
				r := reached[C]{row: row}
				// Any other row may turn out to be nobody's.
				if _, wanted := fresh.find(key(row)); wanted {
					r.entity, err = to.reach(w, row)
				}
				*rows = append(*rows, r)
				return err
			})
		}
		m.done = func() (next []*query, err error) {
			matches := s.matches[known : known+len(fresh.keys)]
			for i, r := range m.rows {
				if r.entity == nil {
					if r.entity, err = to.reach(w, r.row); err != nil {
						return nil, err
					}
				}
				owner := m.owners[i]
				if matches[owner] = append(matches[owner], r.entity); one && len(matches[owner]) > 1 {
					return nil, severalRows(fresh.keys[owner])
				}
			}
			for key := range m.twins {
				matches[key] = matches[m.ownerOf(key)]
			}
			return to.follow(w), nil
		}
		return m.ask(fresh, nil)
	}
	from.links, from.watchers = append(from.links, start), append(from.watchers, watcherOf(name, parentKey))
}

// reached is a row, and the entity that stands for it.
type reached[T any] struct{ row, entity *T }

// walk is one graph load in progress.
type walk struct {
	tree
	// states holds a value for each kind and link, of a type that only it knows.
	states      map[any]any
	entities    int
	maxEntities int
}

func stateOf[S any, Owner comparable](w *walk, owner Owner, create func() *S) *S {
	if _, known := w.states[owner]; !known {
		w.states[owner] = create()
	}
	return w.states[owner].(*S)
}

type kindState[T any] struct {
	intern func(*T) (entity *T, isNew, hasID bool)
	all    []*T
	// followed is how many of all have had their links followed.
	followed int
	// origins has an entry for each query that gives entities of the kind, by its SQL in queries.
	origins []origins
	queries []string
}

func (k *Kind[T]) state(w *walk) *kindState[T] {
	return stateOf(w, k, func() *kindState[T] { return &kindState[T]{intern: k.newIndex()} })
}

// reach returns the entity that stands for a row. A graph runs on one connection, so rows arrive in the order of their
// queries and need no lock.
func (k *Kind[T]) reach(w *walk, row *T) (*T, error) {
	s := k.state(w)
	entity, isNew, hasID := s.intern(row)
	switch {
	case !hasID:
		return nil, fmt.Errorf("a row of kind %s has a NULL id", k.name)
	case isNew:
		if s.all, w.entities = append(s.all, entity), w.entities+1; w.entities > w.maxEntities {
			return nil, fmt.Errorf("%w: the graph has more than MaxEntities, %d", ErrTooLarge, w.maxEntities)
		}
	}
	return entity, nil
}

// follow returns the queries for the links of the entities that were reached since its last call.
func (k *Kind[T]) follow(w *walk) (level []*query) {
	s := k.state(w)
	fresh := s.all[s.followed:]
	s.followed = len(s.all)
	for i, link := range k.links {
		if q := link(w, fresh, originsAt(s.origins, i)); q != nil {
			level = append(level, q)
		}
	}
	return level
}

func (k *Kind[T]) originsOf(w *walk, plan Plan[T], keys []any) origins {
	s := k.state(w)
	if known := slices.Index(s.queries, plan.sql); known >= 0 {
		return s.origins[known]
	}
	found := k.watchers.origins(plan, keys)
	s.queries, s.origins = append(s.queries, plan.sql), append(s.origins, found)
	return found
}

func (k *Kind[T]) query(w *walk, plan Plan[T], path string, keys []any, found func(row *T) error) *query {
	origins := k.originsOf(w, plan, keys)
	return &query{path: path, sql: plan.sql, args: append(keys, plan.args...), scan: func(scanned pgx.CollectableRow) error {
		row, err := plan.scan(scanned)
		switch {
		case err != nil:
			return err
		case len(plan.relations) > 0:
			return fmt.Errorf("%w: a graph's plans cannot have relations; use LinkOne and LinkMany", pgslots.ErrInvalid)
		}
		if err := k.watchers.see(origins, &row, scanned); err != nil {
			return err
		}
		return found(&row)
	}}
}

// Entities is everything that a graph load reached.
type Entities struct{ w *walk }

// In returns the kind's entities, in the order in which they were reached.
func (k *Kind[T]) In(entities Entities) []*T {
	if entities.w != nil {
		if s, reached := entities.w.states[k].(*kindState[T]); reached {
			return s.all
		}
	}
	return nil
}

// Graph loads the plan's rows as entities of the kind, and everything that their links lead to. Each entity exists once,
// with the row of the query that reached it first. The load runs on one connection, breadth first and in the order in
// which the links were declared, so that queries with an ORDER BY give the same result on every run.
func Graph[T any](ctx context.Context, source Source, kind *Kind[T], plan Plan[T], opts Options) (roots []*T, all Entities, err error) {
	if opts, err = source.check(opts); err != nil {
		return nil, Entities{}, err
	}
	err = withinBudget(ctx, source, &opts, func(c *claim) (err error) {
		roots, all, err = graph(ctx, source, kind, plan, opts, c)
		return err
	})
	return roots, all, err
}

func graph[T any](ctx context.Context, source Source, kind *Kind[T], plan Plan[T], opts Options, c *claim) (roots []*T, all Entities, err error) {
	w := &walk{states: map[any]any{}, maxEntities: opts.MaxEntities}
	isRoot := map[*T]bool{}
	root := kind.query(w, plan, RootPath, nil, func(row *T) error {
		entity, err := kind.reach(w, row)
		if err == nil && !isRoot[entity] {
			isRoot[entity], roots = true, append(roots, entity)
		}
		return err
	})
	root.then = func() ([]*query, error) { return kind.follow(w), nil }
	err = using(ctx, source, opts, demand{width: 1, held: true, shape: plan.shape}, func(r runner) error {
		return w.loadWhole(ctx, r, root, opts.MaxTotalBytes, c, false)
	})
	if err != nil {
		return nil, Entities{}, err
	}
	w.assemble()
	w.attach = nil
	return roots, Entities{w}, nil
}
