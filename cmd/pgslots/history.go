package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/ops/census"
	"github.com/pgslots/pgslots/internal/ops/history"
)

// What a terminal gets: so many waits and holders, totals for each figure, and events of each kind.
const listedWaits, listedTotals, listedEvents = 40, 20, 15

func historyCommand() *cli.Command {
	return &cli.Command{
		Name: "history", Usage: "list who waited and behind whom, who used the slots, and what pgslots did",
		Description: "It reads what \"pgslots monitor\" has recorded, which misses most waits of under a second.\n" +
			"Times are in this machine's zone, or that of TZ, unless --at names another. Other roles' statements need pg_read_all_stats.\n\n" +
			"Example:\n  pgslots history --at 03:00\n  pgslots history --at 'yesterday 11:30pm UTC' --queue reports\n  pgslots history --since 7d --by key",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "since", Value: "24h", Usage: "cover this last `duration`"},
			&cli.StringFlag{Name: "at", Usage: "cover this `time`, or a period such as '03:00 to 04:00'"},
			&cli.StringFlag{Name: "queue", Usage: "list only this `queue` and its children"},
			&cli.StringFlag{Name: "by", Usage: "print totals for each key, query or role, as `what` says"},
			&cli.BoolFlag{Name: "events", Usage: "list every event, and no waits"},
			&cli.BoolFlag{Name: "json", Usage: "print every wait, total or event, as a line of JSON"},
		},
		Action: connected(showHistory),
	}
}

func historyPeriod(cmd *cli.Command, now time.Time) (history.Period, error) {
	since, err := positiveDuration(cmd, "since")
	if err != nil || !cmd.IsSet("at") {
		return history.Period{From: now.Add(-since), To: now}, err
	}
	period, err := history.ParseMoment(cmd.String("at"), now)
	if err != nil {
		return period, usagef(cmd, "--at: %w", err)
	}
	if cmd.IsSet("since") && period.To.Before(now.Add(-since)) {
		return period, usagef(cmd, "--at is further back than --since; leave one of them out")
	}
	return period, nil
}

func showHistory(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
	by := history.By(cmd.String("by"))
	if cmd.IsSet("by") && (!slices.Contains(history.Groupings, by) || cmd.Bool("events")) {
		return usagef(cmd, "--by takes key, query or role, and does not go with --events")
	}
	now, err := census.ReadQueues(ctx, conn)
	if err != nil {
		return err
	}
	selection := history.Selection{Queue: cmd.String("queue")}
	if selection.Period, err = historyPeriod(cmd, now.Time); err != nil {
		return err
	}
	heading := fmt.Sprintf("%s, in time zone %s", selection.Period, history.Zone(selection.From))
	var total int
	switch {
	case cmd.Bool("json"):
		if cmd.IsSet("at") {
			fmt.Fprintf(os.Stderr, "History %s\n", heading)
		}
		total, err = printHistoryJSON(ctx, conn, selection, by, cmd.Bool("events"))
	case by != "":
		total, err = listTotals(ctx, conn, selection, by, heading)
	case cmd.Bool("events"):
		if total, err = listEvents(ctx, conn, selection, "Events "+heading); err == nil && total == 0 {
			fmt.Printf("No event was recorded %s.\n", heading)
		}
	default:
		total, err = listAll(ctx, conn, selection, heading)
	}
	if err != nil || total > 0 {
		return err
	}
	// A queue that was dropped still has its history, so a name is wrong only if nothing is found under it.
	if _, err := now.Queue(selection.Queue); err != nil && cmd.IsSet("queue") {
		return err
	}
	return explainNoWaits(ctx, conn, selection.Period)
}

// explainNoWaits keeps a monitor that did not run from passing for a quiet night.
func explainNoWaits(ctx context.Context, conn *pgx.Conn, period history.Period) error {
	recorded, err := history.Coverage(ctx, conn)
	switch zone := period.From.Location(); {
	case err != nil:
	case recorded.From.IsZero():
		fmt.Fprintln(os.Stderr, `note: the history is empty. It is recorded only while "pgslots monitor" runs.`)
	case period.To.Before(recorded.From) || period.From.After(recorded.To):
		fmt.Fprintf(os.Stderr, "note: the history has samples only %s.\n", history.Period{From: recorded.From.In(zone), To: recorded.To.In(zone)})
	}
	return err
}

func printHistoryJSON(ctx context.Context, conn *pgx.Conn, selection history.Selection, by history.By, events bool) (total int, err error) {
	out := bufio.NewWriter(os.Stdout)
	encoder := json.NewEncoder(out)
	switch {
	case by != "":
		total, err = history.Totals(ctx, conn, selection, by, func(t history.Total) error {
			// The name's field is the one that was asked for, so it is joined to the rest by hand. It is null for no key, and for the others.
			rest, _ := json.Marshal(struct {
				Queue  string `json:"queue"`
				Others bool   `json:"others"`
				history.Figures
			}{t.Queue, t.Name == nil, t.Figures})
			if t.Name != nil && *t.Name == "" {
				t.Name = nil
			}
			name, _ := json.Marshal(t.Name)
			_, err := fmt.Fprintf(out, "{%q:%s,%s\n", by, name, rest[1:])
			return err
		})
	case events:
		total, err = history.Events(ctx, conn, selection, func(e history.Event) error { return encoder.Encode(e) })
	default:
		total, err = history.Waits(ctx, conn, selection, func(w history.Wait) error { return encoder.Encode(w) })
	}
	return total, errors.Join(err, out.Flush())
}

func listTotals(ctx context.Context, conn *pgx.Conn, selection history.Selection, by history.By, heading string) (int, error) {
	var totals []history.Total
	selection.Most = listedTotals
	if _, err := history.Totals(ctx, conn, selection, by, history.Into(&totals)); err != nil {
		return 0, err
	}
	if len(totals) == 0 {
		fmt.Printf("No use of a slot was seen %s.\n", heading)
		return 0, nil
	}
	table := display.NewTable("QUEUE", "SLOT TIME", "WAITED", "REFUSED", "TIMED OUT", "LINE FULL", strings.ToUpper(string(by)))
	for _, t := range totals {
		full := ""
		if t.FullMs > 0 {
			full = display.Milliseconds(t.FullMs)
		}
		table.Add(t.Queue, display.Milliseconds(t.HeldMs), t.WaitedText(), fmt.Sprint(t.Refused), fmt.Sprint(t.TimedOut), full, display.Excerpt(t.NameText(by), 100))
	}
	table.HideIfEmpty("LINE FULL")
	notes := strings.TrimSpace(selection.Overhang(totals) + "\n" + strings.ReplaceAll(history.HowTotalsAreMade, "sampled. ", "sampled.\n"))
	_, err := fmt.Printf("Totals by %s %s:\n\n%s\n%s\n", by, heading, table, notes)
	return len(totals), err
}

// listAll prints the waits, and then what they cannot show: who was turned away, and the events.
func listAll(ctx context.Context, conn *pgx.Conn, selection history.Selection, heading string) (int, error) {
	waits, err := listWaits(ctx, conn, selection, heading)
	if err != nil {
		return 0, err
	}
	var sum history.Figures
	if _, err := history.Totals(ctx, conn, selection, history.ByRole, func(t history.Total) error {
		sum = sum.Plus(t.Figures)
		return nil
	}); err != nil {
		return 0, err
	}
	if sum.Refused+sum.TimedOut > 0 {
		fmt.Printf("The proxy saw %d refused and %d timed out; --by key, query or role says who.\n", sum.Refused, sum.TimedOut)
	} else if sum.FullMs > 0 {
		fmt.Println("A line stood full, and refused any who came; --by key, query or role says whose.")
	}
	selection.Most = listedEvents
	events, err := listEvents(ctx, conn, selection, "\nEvents")
	return waits + events, err
}

func listEvents(ctx context.Context, conn *pgx.Conn, selection history.Selection, heading string) (int, error) {
	table, listed := display.NewTable("AT", "QUEUE", "KIND", "EVENT"), 0
	total, err := history.Events(ctx, conn, selection, func(e history.Event) error {
		listed++
		table.Add(e.At.In(selection.From.Location()).Format("Jan 02 15:04:05"), e.Queue, string(e.Kind), e.Message)
		for line := range strings.Lines(strings.TrimSpace(display.Excerpt(e.Query, 100) + "\n" + e.InTheWay)) {
			table.Add(" ", " ", " ", "  "+display.Excerpt(line, 100))
		}
		return nil
	})
	if err != nil || total == 0 {
		return 0, err
	}
	fmt.Printf("%s:\n\n%s", heading, table)
	if total > listed {
		fmt.Printf("\nThese are the latest of each kind; --events lists all %d.\n", total)
	}
	return total, nil
}

func listWaits(ctx context.Context, conn *pgx.Conn, selection history.Selection, heading string) (int, error) {
	var waits []history.Wait
	selection.Most = listedWaits
	total, err := history.Waits(ctx, conn, selection, history.Into(&waits))
	if err != nil {
		return 0, err
	}
	if total == 0 {
		fmt.Printf("No wait was seen %s.\nMost waits of under a second are missed.\n", heading)
		return 0, nil
	}
	slices.SortStableFunc(waits, func(a, b history.Wait) int { return a.Since.Compare(b.Since) })
	began := func(s history.Session) string { return s.Since.In(selection.From.Location()).Format("Jan 02 15:04:05") }
	table := display.NewTable("SINCE", "WAITED", "OUTCOME", "QUEUE", "KEY", "PID", "ROLE", "APPLICATION", "BEHIND", "QUERY")
	for _, w := range waits {
		table.Add(began(w.Session), display.Milliseconds(w.WaitedMs), w.Outcome, w.Queue, w.KeyText(), w.PIDText(), w.Role, w.Application,
			w.Behind(), display.Excerpt(census.Statement(w.QueryText()), 40))
	}
	holders := history.HoldersOf(waits, selection.Period)
	holding := display.NewTable("PID", "SINCE", "HELD", "QUEUE", "KEY", "ROLE", "APPLICATION", "QUERY")
	for _, h := range holders[:min(len(holders), listedWaits)] {
		holding.Add(h.PIDText(), began(h.Session), display.Milliseconds(h.HeldMs), h.Queue, h.KeyText(), h.Role, h.Application, display.Excerpt(h.QueryText(), 70))
	}
	for _, t := range []*display.Table{table, holding} {
		t.HideIfEmpty("KEY")
		t.HideIfEmpty("APPLICATION")
	}
	parts := []string{fmt.Sprintf("Waits %s:\n", heading), table.String()}
	if len(holders) > 0 {
		parts = append(parts, "They waited behind:\n", holding.String())
	}
	notes := strings.Join(append(history.Explanations(waits), "Most waits of under a second are missed.\n"), "\n")
	if total > len(waits) || len(holders) > listedWaits {
		notes += fmt.Sprintf("These are the %d longest of %d waits, and their main holders; --json lists all.\n", len(waits), total)
	}
	if slices.ContainsFunc(waits, func(w history.Wait) bool { return w.Query == nil }) {
		notes += "Other roles' statements need pg_read_all_stats, for the monitor and for you.\n"
	}
	_, err = fmt.Print(strings.Join(append(parts, notes), "\n"))
	return total, err
}
