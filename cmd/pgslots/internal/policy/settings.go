package policy

import (
	"context"
	"encoding/csv"
	"errors"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgslots/pgslots/cmd/pgslots/internal/quantity"
	"github.com/pgslots/pgslots/internal/sqltext"
)

// quotedLists are the settings whose elements ALTER ROLE quotes one by one. The server does not tell which they are.
var quotedLists = []string{"search_path", "temp_tablespaces", "local_preload_libraries", "session_preload_libraries"}

var (
	memoryAmount = regexp.MustCompile(`^([0-9.]+)\s*([KMGT])I?B$`)
	plainName    = regexp.MustCompile(`^[a-z_][a-z0-9_]*$`)
)

// units gives the unit of each setting that the server shows, or "" if it has none.
type units map[string]string

func readUnits(ctx context.Context, conn *pgx.Conn) (all units, err error) {
	err = conn.QueryRow(ctx, "SELECT json_object_agg(lower(name), coalesce(unit, '')) FROM pg_catalog.pg_settings").Scan(&all)
	return all, err
}

// read spells a setting's value as the server wants it: it takes 5min but not 5m, and 64MB but not 64mb.
func (u units) read(ctx context.Context, conn *pgx.Conn, name, text string) (string, error) {
	trimmed := strings.TrimSpace(text)
	_, notNumber := strconv.ParseFloat(trimmed, 64)
	amount := memoryAmount.FindStringSubmatch(strings.ToUpper(trimmed))
	switch unit := u[name]; {
	case slices.Contains(quotedLists, name):
		elements, err := splitList(text)
		return joinList(name, elements), err
	case notNumber != nil && (unit == "ms" || unit == "s" || unit == "min"):
		v, err := convert(durationValue)(quantity.Duration(ctx, conn, name, &text))
		return v.text, err
	case amount != nil && strings.HasSuffix(unit, "B"):
		return amount[1] + strings.Replace(amount[2], "K", "k", 1) + "B", nil
	}
	return text, nil
}

// explain adds the nearest name to the server's refusal of an unknown setting.
func (u units) explain(name string, err error) error {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok && pgErr.Code == "42704" {
		pgErr.Hint = "The nearest is " + nearest(name, slices.Sorted(maps.Keys(u))) + "."
	}
	return err
}

func splitList(text string) ([]string, error) {
	if strings.TrimSpace(text) == "" {
		return []string{""}, nil
	}
	reader := csv.NewReader(strings.NewReader(text))
	reader.TrimLeadingSpace = true
	records, err := reader.ReadAll()
	if err != nil || len(records) != 1 {
		return nil, errors.New(`write a list such as ["$user", public]`)
	}
	return records[0], nil
}

func joinList(name string, elements []string) string {
	elements = slices.Clone(elements)
	for i, element := range elements {
		if slices.Contains(quotedLists, name) && !plainName.MatchString(element) {
			elements[i] = pgx.Identifier{element}.Sanitize()
		}
	}
	return strings.Join(elements, ", ")
}

// settingSQL is what follows SET name TO, for a text that read has given.
func settingSQL(name, text string) string {
	elements := []string{text}
	if slices.Contains(quotedLists, name) {
		elements, _ = splitList(text)
	}
	for i, element := range elements {
		if elements[i] = "''"; element != "" {
			elements[i] = sqltext.Literal(element)
		}
	}
	return strings.Join(elements, ", ")
}
