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

// listedWaits is how many waits, and how many holders, a terminal gets.
const listedWaits = 40

func historyCommand() *cli.Command {
	return &cli.Command{
		Name: "history", Usage: "list who waited, for how long, and behind whom",
		Description: "It reads what \"pgslots monitor\" has recorded, which misses most waits of under a second.\n" +
			"Times are in this machine's zone, or that of TZ, unless --at names another. Other roles' statements need pg_read_all_stats.\n\n" +
			"Example:\n  pgslots history --at 03:00\n  pgslots history --at 'yesterday 11:30pm UTC' --queue reports\n  pgslots history --since 7d --json",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "since", Value: "24h", Usage: "list the waits of this last `duration`"},
			&cli.StringFlag{Name: "at", Usage: "list the waits that were under way at this `time`"},
			&cli.StringFlag{Name: "queue", Usage: "list only this `queue` and its children"},
			&cli.BoolFlag{Name: "json", Usage: "print every wait, as a line of JSON"},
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
	if cmd.Bool("json") {
		if cmd.IsSet("at") {
			fmt.Fprintf(os.Stderr, "Waits %s\n", heading)
		}
		out := bufio.NewWriter(os.Stdout)
		encoder := json.NewEncoder(out)
		total, err = history.Waits(ctx, conn, selection, func(w history.Wait) error { return encoder.Encode(w) })
		err = errors.Join(err, out.Flush())
	} else {
		total, err = listWaits(ctx, conn, selection, heading)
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

func listWaits(ctx context.Context, conn *pgx.Conn, selection history.Selection, heading string) (int, error) {
	var waits []history.Wait
	selection.Longest = listedWaits
	total, err := history.Waits(ctx, conn, selection, func(w history.Wait) error {
		waits = append(waits, w)
		return nil
	})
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
			w.Behind(), display.Excerpt(w.QueryText(), 40))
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
	notes := "Most waits of under a second are missed.\n"
	if total > len(waits) || len(holders) > listedWaits {
		notes += fmt.Sprintf("These are the %d longest of %d waits, and their main holders; --json lists all.\n", len(waits), total)
	}
	if slices.ContainsFunc(waits, func(w history.Wait) bool { return w.Query == nil }) {
		notes += "Other roles' statements need pg_read_all_stats, for the monitor and for you.\n"
	}
	_, err = fmt.Print(strings.Join(append(parts, notes), "\n"))
	return total, err
}
