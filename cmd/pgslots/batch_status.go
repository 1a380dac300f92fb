package main

import (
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
}

func batchStatusCommand() *cli.Command {
	return &cli.Command{
		Name: "status", Usage: "show backlogs, consumers, and recent batches against the rules",
		Description: "Example:\n  pgslots batch status",
		Flags:       []cli.Flag{&cli.BoolFlag{Name: "json", Usage: "print one JSON object"}},
		Action: connected(func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
			statuses, err := batch.ReadStatus(ctx, conn)
			if err != nil {
				return err
			}
			if !cmd.Bool("json") {
				fmt.Print(destinationsTable(statuses))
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
				})
			}
			return printJSON(os.Stdout, map[string][]destinationJSON{"destinations": destinations})
		}),
	}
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
