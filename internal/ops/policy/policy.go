// Package policy makes a database match a policy file, and writes the file that matches a database.
package policy

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/agnivade/levenshtein"
	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/pgcall"
	"github.com/pgslots/pgslots/internal/quantity"
	"github.com/pgslots/pgslots/internal/yamlfile"
)

// Policy is what a file asks for, or what a database has.
type Policy struct {
	roles, queues, destinations []*item
	// serve is nil if the file has no such section.
	serve *yamlfile.Entry
}

// item is a role, a queue or a destination.
type item struct {
	name string
	line int
	// values are by key. A role has those of its own queue too.
	values map[string]value
	// grantedTo may name the queue.
	grantedTo []value
	// queue is the shared one that a role is bound to, and settings are the role's, by name in lower case.
	queue    value
	settings map[string]value
	// when has the queue of each of a role's conditional bindings.
	when map[Condition]value
}

func newItem(name string, line int) *item {
	return &item{name: name, line: line, values: map[string]value{}, settings: map[string]value{}, when: map[Condition]value{}}
}

type value struct {
	text string
	line int
	// sql is the argument that sets it, where that differs from the text.
	sql string
	// inDatabase marks a role's setting that was made for this database alone.
	inDatabase bool
	// storedAs is a setting's name as the role has it. ALTER ROLE finds a custom one only in that letter case.
	storedAs string
}

func byName(items []*item) map[string]*item {
	named := map[string]*item{}
	for _, it := range items {
		named[it.name] = it
	}
	return named
}

type kind int

const (
	count kind = iota
	size
	timeout
	duration
	boolean
	// name is a queue's, and setting a setting's.
	name
	setting
	rate
)

// field is a key of the file. Each has the name of the SQL argument that sets it.
type field struct {
	key  string
	kind kind
	// byDefault is what pruning returns it to, as an export writes it. It is empty if there is no default.
	byDefault string
}

var (
	connectionLimit = field{"connection_limit", count, none}
	roleFields      = append([]field{connectionLimit}, queueFields...)

	releaseFields = []field{
		{"max_count", count, "500"}, {"max_bytes", size, "4MiB"}, {"max_age", duration, "1s"}, {"urgent_priority", count, "1"},
		{"max_attempts", count, "5"}, {"max_backlog", count, none}, {"retry_delay", duration, "500ms"}, {"retry_for", duration, "24h"},
	}
	deliveryFields = []field{
		{"ordered", boolean, "false"}, {"max_in_flight", count, none}, {"rate", rate, none}, {"dedup_window", duration, "1h"},
	}
	destinationFields = slices.Concat(releaseFields, deliveryFields)
	allFields         = slices.Concat(roleFields, destinationFields)
)

// Equal quantities have equal text, whichever way they were typed.

func countValue(n int) value {
	if n < -1 {
		return value{text: strconv.Itoa(n)} // For the server to refuse.
	}
	return value{text: display.Count(n), sql: strconv.Itoa(n)}
}

func nameValue(text string) value {
	if text == "" || quantity.IsNone(text) {
		return value{text: none}
	}
	return value{text: text}
}

func rateValue(perSecond float64) value {
	return value{text: display.Rate(perSecond), sql: strconv.FormatFloat(perSecond, 'g', -1, 64)}
}

func sizeValue(bytes int64) value {
	v := value{text: strconv.FormatInt(bytes, 10), sql: strconv.FormatInt(bytes, 10)}
	for i, unit := range []string{"KiB", "MiB", "GiB"} {
		if scale := int64(1024) << (10 * i); bytes > 0 && bytes%scale == 0 {
			v.text = fmt.Sprint(bytes/scale, unit)
		}
	}
	return v
}

// durationValue has a text that PostgreSQL takes both as an interval and as a setting.
func durationValue(d time.Duration) value {
	v := value{text: "0", sql: *pgcall.Interval(&d)}
	scales := []time.Duration{time.Microsecond, time.Millisecond, time.Second, time.Minute, time.Hour}
	for i, unit := range []string{"us", "ms", "s", "min", "h"} {
		if d != 0 && d%scales[i] == 0 {
			v.text = fmt.Sprint(int64(d/scales[i]), unit)
		}
	}
	return v
}

func timeoutValue(d time.Duration) value {
	if d == 0 {
		return value{text: "none", sql: "0"}
	}
	if d > 0 {
		d = (d + time.Millisecond - 1).Truncate(time.Millisecond) // As the server stores it.
	}
	return durationValue(d)
}

// read calls the value what in an error.
func (f field) read(ctx context.Context, conn *pgx.Conn, what, text string) (value, error) {
	switch f.kind {
	case count:
		n, err := quantity.Count(what, text)
		return countValue(n), err
	case size:
		bytes, err := quantity.Size(what, text)
		return sizeValue(bytes), err
	case rate:
		perSecond, err := quantity.Rate(what, text)
		return rateValue(perSecond), err
	case timeout:
		d, err := quantity.Duration(ctx, conn, what, text)
		return timeoutValue(d), err
	case name:
		return nameValue(text), nil
	case setting:
		return nameValue(strings.ToLower(strings.TrimSpace(text))), nil
	case duration:
		d, err := quantity.Finite(ctx, conn, what, text)
		return durationValue(d), err
	}
	return value{text: text}, nil
}

func atLine(line int, format string, args ...any) error {
	if line == 0 {
		return fmt.Errorf(format, args...)
	}
	return fmt.Errorf("line %d: %w", line, fmt.Errorf(format, args...))
}

func nearest(word string, valid []string) string {
	word = word[:min(len(word), 64)]
	return slices.MinFunc(valid, func(a, b string) int {
		return levenshtein.ComputeDistance(word, a) - levenshtein.ComputeDistance(word, b)
	})
}
