package load

import (
	"database/sql/driver"
	"reflect"
)

// Composite is a key of several columns. Arrays turns keys into one array for each column, which a query takes as $1,
// $2 and so on:
//
//	WHERE (region, code) IN (SELECT * FROM unnest($1::text[], $2::bigint[]))
//
// WHERE region = ANY($1) AND code = ANY($2) works too. It reads every combination of the values, and the load drops those
// that are no parent's key.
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
	// byText takes the place of index for a type such as pgtype.Numeric, whose == compares pointers.
	byText map[string]int
}

func newKeySet[K comparable](size int) *keySet[K] {
	s := &keySet[K]{keys: make([]K, 0, size), index: make(map[K]int, size)}
	if t := reflect.TypeFor[K](); t.Kind() == reflect.Struct && formOfType(t) == otherForm {
		s.byText = map[string]int{}
	}
	return s
}

func (s *keySet[K]) text(key *K) (text string, has bool) {
	if s.byText == nil {
		return "", false
	}
	if valuer, ok := any(key).(driver.Valuer); ok {
		value, err := valuer.Value()
		text, has = value.(string)
		return text, has && err == nil
	}
	return "", false
}

// add returns the key's index, or -1 for NULL.
func (s *keySet[K]) add(key *K) int {
	if key == nil {
		return -1
	}
	i, known := s.find(key)
	if known {
		return i
	}
	i, s.keys = len(s.keys), append(s.keys, *key)
	if text, has := s.text(key); has {
		s.byText[text] = i
	} else {
		s.index[*key] = i
	}
	return i
}

func (s *keySet[K]) find(key *K) (i int, known bool) {
	if key == nil {
		return 0, false
	}
	if text, has := s.text(key); has {
		i, known = s.byText[text]
	} else {
		i, known = s.index[*key]
	}
	return i, known
}
