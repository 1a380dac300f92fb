package main

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/pgslots/batch"
)

// destinationJSON is the format of "batch status --json". Fields may be added, and never renamed or removed.
type destinationJSON struct {
	Destination         string               `json:"destination"`
	Backlog             int64                `json:"backlog"`
	BacklogBytes        int64                `json:"backlog_bytes"`
	OldestAgeMs         *int64               `json:"oldest_age_ms"`
	HighestPriority     *int                 `json:"highest_priority"`
	Retrying            int64                `json:"retrying"`
	Leased              int64                `json:"leased"`
	DeadLetters         int64                `json:"dead_letters"`
	ConsumersRegistered int                  `json:"consumers_registered"`
	ConsumersAlive      int                  `json:"consumers_alive"`
	RecentBatches       int                  `json:"recent_batches"`
	RecentMeanCount     float64              `json:"recent_mean_count"`
	MaxCount            int                  `json:"max_count"`
	RecentMeanBytes     float64              `json:"recent_mean_bytes"`
	MaxBytes            int64                `json:"max_bytes"`
	RecentReasons       map[batch.Reason]int `json:"recent_reasons"`
	Delayed             int64                `json:"delayed"`
	InFlight            int                  `json:"in_flight"`
	Paused              bool                 `json:"paused"`
	NextAttemptAt       *time.Time           `json:"next_attempt_at"`
	LastError           *string              `json:"last_error"`
	LastErrorAt         *time.Time           `json:"last_error_at"`
}

func batchStatusCommand() *cli.Command {
	return &cli.Command{
		Name: "status", Usage: "show backlogs, consumers, recent batches, and the last error and next attempt",
		Description: "Example:\n  pgslots batch status",
		Flags:       []cli.Flag{&cli.BoolFlag{Name: "json", Usage: "print one JSON object"}},
		Action: connected(func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
			statuses, err := batch.ReadStatus(ctx, conn)
			if err != nil {
				return err
			}
			if !cmd.Bool("json") {
				fmt.Print(destinationsTable(statuses).String() + troubles(statuses))
				return nil
			}
			destinations := []destinationJSON{}
			for _, s := range statuses {
				age, priority := new(s.OldestAge.Milliseconds()), &s.HighestPriority
				if s.Backlog == 0 {
					age, priority = nil, nil
				}
				destinations = append(destinations, destinationJSON{
					s.Destination, s.Backlog, s.BacklogBytes, age, priority, s.Retrying, s.Leased, s.DeadLetters,
					s.ConsumersRegistered, s.ConsumersAlive, s.RecentBatches, s.RecentMeanCount, s.MaxCount, s.RecentMeanBytes, s.MaxBytes, s.RecentReasons,
					s.Delayed, s.InFlight, s.Paused, nullIfZero(s.NextAttemptAt.UTC()), nullIfZero(s.LastError), nullIfZero(s.LastErrorAt.UTC()),
				})
			}
			return printJSON(os.Stdout, map[string][]destinationJSON{"destinations": destinations})
		}),
	}
}

// troubles has a line for each destination that is paused or failing, and for one with delayed messages.
func troubles(statuses []batch.Status) string {
	var text strings.Builder
	for _, s := range statuses {
		var notes []string
		if s.Paused {
			notes = append(notes, "paused")
		}
		if s.Delayed > 0 {
			notes = append(notes, fmt.Sprintf("%d delayed", s.Delayed))
		}
		if s.Retrying > 0 {
			notes = append(notes, fmt.Sprintf("%d retrying, next attempt at %s", s.Retrying, s.NextAttemptAt.Format(time.DateTime)))
		}
		if !s.LastErrorAt.IsZero() {
			notes = append(notes, fmt.Sprintf("last error at %s: %s", s.LastErrorAt.Format(time.DateTime), display.Excerpt(cmp.Or(s.LastError, "(not shown)"), 160)))
		}
		if notes != nil {
			fmt.Fprintf(&text, "\n%s: %s", display.Text(s.Destination), strings.Join(notes, "; "))
		}
	}
	if text.Len() > 0 {
		text.WriteString("\n")
	}
	return text.String()
}

func destinationsTable(statuses []batch.Status) *display.Table {
	table := display.NewTable("DESTINATION", "BACKLOG", "BYTES", "OLDEST", "TOP PRIORITY", "LEASED", "DEAD", "CONSUMERS ALIVE", "MEAN BATCH", "REASONS")
	for _, s := range statuses {
		var reasons []string
		for _, reason := range slices.Sorted(maps.Keys(s.RecentReasons)) {
			reasons = append(reasons, fmt.Sprint(reason, " ", s.RecentReasons[reason]))
		}
		oldest, priority, mean := "", "", ""
		if s.Backlog > 0 {
			oldest, priority = s.OldestAge.Round(100*time.Millisecond).String(), fmt.Sprint(s.HighestPriority)
		}
		if s.RecentBatches > 0 {
			mean = fmt.Sprintf("%.0f of %d", s.RecentMeanCount, s.MaxCount)
		}
		table.Add(s.Destination, fmt.Sprint(s.Backlog), display.Bytes(s.BacklogBytes), oldest, priority, fmt.Sprint(s.Leased), fmt.Sprint(s.DeadLetters),
			fmt.Sprintf("%d of %d", s.ConsumersAlive, s.ConsumersRegistered), mean, strings.Join(reasons, ", "))
	}
	return table
}
