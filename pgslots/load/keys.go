package load

import "fmt"

// Composite is a key of several columns. Arrays turns keys into one array for each column, which a query takes as $1,
// $2 and so on:
//
//	WHERE (region, code) IN (SELECT * FROM unnest($1::text[], $2::bigint[]))
type Composite[K comparable] interface {
	Arrays(keys []K) []any
}

// Key2 is a Composite of two columns.
type Key2[A, B comparable] struct {
	A A
	B B
}

// NewKey2 returns the key, or nil if a part is nil.
func NewKey2[A, B comparable](a *A, b *B) *Key2[A, B] {
	if a == nil || b == nil {
		return nil
	}
	return &Key2[A, B]{*a, *b}
}

// Arrays implements Composite. A part that is itself a Key2 gives its own columns, which makes wider keys.
func (Key2[A, B]) Arrays(keys []Key2[A, B]) []any {
	as, bs := make([]A, len(keys)), make([]B, len(keys))
	for i, key := range keys {
		as[i], bs[i] = key.A, key.B
	}
	return append(keyArguments(as), keyArguments(bs)...)
}

// keyArguments passes keys as arrays, because a statement has at most 65,535 parameters.
func keyArguments[K comparable](keys []K) []any {
	var zero K
	if composite, ok := any(zero).(Composite[K]); ok {
		return composite.Arrays(keys)
	}
	return []any{keys}
}

// keySet is the distinct keys of some rows, in the order of their first appearance.
type keySet[K comparable] struct {
	keys  []K
	index map[K]int
}

// add returns the key's index, or -1 for NULL.
func (s *keySet[K]) add(key *K) int {
	if key == nil {
		return -1
	}
	i, known := s.index[*key]
	if !known {
		i = len(s.keys)
		s.index[*key] = i
		s.keys = append(s.keys, *key)
	}
	return i
}

// find returns the index of a returned row's key. A row that belongs to nobody means that Go and the server disagree
// about equality, and dropping it would hide that.
func (s *keySet[K]) find(key *K) (int, error) {
	if key == nil {
		return 0, fmt.Errorf("%w: NULL; compare the key column with $1", ErrStrayRow)
	}
	i, known := s.index[*key]
	if !known {
		return 0, fmt.Errorf("%w: %v; the key must be the column that the query compares with $1", ErrStrayRow, *key)
	}
	return i, nil
}
