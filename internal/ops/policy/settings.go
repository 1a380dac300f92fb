package policy

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgslots/pgslots/internal/quantity"
	"github.com/pgslots/pgslots/internal/sqltext"
)

// quotedLists are the settings whose elements ALTER ROLE quotes one by one. The server does not tell which they are.
var quotedLists = []string{"search_path", "temp_tablespaces", "local_preload_libraries", "session_preload_libraries"}

var (
	memoryAmount = regexp.MustCompile(`^([0-9.]+)\s*([KMGT])I?B$`)
	plainName    = regexp.MustCompile(`^[a-z_][a-z0-9_]*$`)
	listElement  = regexp.MustCompile(`^\s*(?:"((?:[^"]|"")*)"|([^\s,"']+))\s*,`)
	capitals     = regexp.MustCompile(`[A-Z]+`)
)

// units describes each setting that the server shows.
type units map[string]struct {
	// Unit is "" if it has none.
	Unit string `json:"unit"`
	// Min is -1 where that turns the setting off, and 0 means something else.
	Min string `json:"min"`
}

func readUnits(ctx context.Context, conn *pgx.Conn) (all units, err error) {
	err = conn.QueryRow(ctx, `SELECT json_object_agg(lower(name), json_build_object('unit', unit, 'min', min_val))
		FROM pg_catalog.pg_settings`).Scan(&all)
	return all, err
}

// read spells a setting's value as the server wants it: it takes 5min but not 5m, and 64MB but not 64mb.
func (u units) read(ctx context.Context, conn *pgx.Conn, name, text string) (string, error) {
	trimmed := strings.TrimSpace(text)
	number, notNumber := strconv.ParseFloat(trimmed, 64)
	amount := memoryAmount.FindStringSubmatch(strings.ToUpper(trimmed))
	switch unit := u[name].Unit; {
	case slices.Contains(quotedLists, name):
		elements, err := splitList(name, text)
		return joinList(name, elements), err
	case unit != "" && u[name].Min == "-1" && quantity.IsNone(text):
		return "-1", nil
	case (notNumber != nil || number > 0) && (unit == "ms" || unit == "s" || unit == "min"):
		if notNumber == nil {
			trimmed += unit // The difference then shows that 30 is 30ms.
		}
		d, err := quantity.Duration(ctx, conn, name, trimmed)
		if err != nil {
			return "", err
		}
		return durationValue(d).text, nil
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

// splitList reads a list as the server does, which folds the names of schemas and tablespaces unless they are quoted.
func splitList(name, text string) (elements []string, err error) {
	if strings.TrimSpace(text) == "" {
		return []string{""}, nil
	}
	for rest := text + ","; rest != ""; {
		match := listElement.FindStringSubmatch(rest)
		if match == nil {
			return nil, fmt.Errorf(`%s is not a list of names; write one such as [$user, public]`, name)
		}
		bare := match[2]
		if !strings.HasSuffix(name, "_libraries") {
			bare = capitals.ReplaceAllStringFunc(bare, strings.ToLower)
		}
		elements, rest = append(elements, strings.ReplaceAll(match[1], `""`, `"`)+bare), rest[len(match[0]):]
	}
	return elements, nil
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
		elements, _ = splitList(name, text)
	}
	for i, element := range elements {
		if elements[i] = "''"; element != "" {
			elements[i] = sqltext.Literal(element)
		}
	}
	return strings.Join(elements, ", ")
}
