// Package quantity reads counts, sizes and durations as people type them. In each function, what names the value in
// an error.
package quantity

import (
	"context"
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgslots/pgslots/pgslots"
)

// IsNone reports whether the text lifts a limit.
func IsNone(text string) bool { return strings.EqualFold(strings.TrimSpace(text), "none") }

// Count reads a whole number, or "none" for no limit.
func Count(what, text string) (int, error) {
	if IsNone(text) {
		return pgslots.Unlimited, nil
	}
	count, err := strconv.ParseInt(strings.TrimSpace(text), 10, 32)
	if err != nil {
		return 0, fmt.Errorf("%s must be a whole number", what)
	}
	return int(count), nil
}

var commaInNumber = regexp.MustCompile(`[0-9],[0-9]`)

// refuseComma keeps 1,5MB from being read as 15MB, and 1,5h as a day and five hours.
func refuseComma(what, text string) error {
	if commaInNumber.MatchString(text) {
		return fmt.Errorf("%s has a comma in its number; write a fraction as 1.5, and thousands as 1500", what)
	}
	return nil
}

// Size reads a number of bytes.
func Size(what, text string) (int64, error) {
	if err := refuseComma(what, text); err != nil {
		return 0, err
	}
	size, err := humanize.ParseBytes(strings.TrimSpace(text))
	if err != nil || size > math.MaxInt64 {
		return 0, fmt.Errorf("%s must be a size such as 32MiB or 1GB", what)
	}
	return int64(size), nil
}

// Duration leaves the reading to PostgreSQL, so that whatever SQL takes as an interval works here too.
func Duration(ctx context.Context, conn *pgx.Conn, what, text string) (time.Duration, error) {
	if err := refuseComma(what, text); err != nil {
		return 0, err
	}
	number, notNumber := strconv.ParseFloat(strings.TrimSpace(text), 64)
	switch {
	case IsNone(text) || notNumber == nil && number == 0:
		return 0, nil
	case notNumber == nil:
		return 0, fmt.Errorf("%s needs a unit: write %[2]vs, %[2]vms or %[2]vmin", what, number)
	}
	// The server wants PT5M in capitals and with no space around it, and does not know the µs that we print.
	interval := strings.ToUpper(strings.ReplaceAll(strings.TrimSpace(text), "µ", "u"))
	var nanoseconds int64
	err := conn.QueryRow(ctx, "SELECT (extract(epoch FROM $1::interval) * 1e9)::bigint", interval).Scan(&nanoseconds)
	if _, refused := errors.AsType[*pgconn.PgError](err); refused {
		return 0, fmt.Errorf("%s must be a duration such as 30s or 5min", what)
	}
	return time.Duration(nanoseconds), err
}

// Finite is Duration for a value of which none would not mean 0.
func Finite(ctx context.Context, conn *pgx.Conn, what, text string) (time.Duration, error) {
	if IsNone(text) {
		return 0, fmt.Errorf("%s cannot be none; give a duration", what)
	}
	return Duration(ctx, conn, what, text)
}

// Rate reads a number for each second, minute or hour, such as 10, 10/s or 600/min, or "none". It returns one for each second.
func Rate(what, text string) (float64, error) {
	if IsNone(text) {
		return pgslots.Unlimited, nil
	}
	if err := refuseComma(what, text); err != nil {
		return 0, err
	}
	number, unit, hasUnit := strings.Cut(strings.ToLower(text), "/")
	seconds := map[string]float64{"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}[strings.TrimSpace(unit)]
	if !hasUnit {
		seconds = 1
	}
	rate, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if err != nil || seconds == 0 || !(rate/seconds > 0) || math.IsInf(rate, 0) {
		return 0, fmt.Errorf("%s must be a number of messages above 0, such as 10/s, 600/min or 1000/h, or none", what)
	}
	return rate / seconds, nil
}
