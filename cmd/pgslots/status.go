package main

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/ops/blocking"
	"github.com/pgslots/pgslots/internal/ops/policy"
	"github.com/pgslots/pgslots/pgslots"
)

func statusCommand() *cli.Command {
	return &cli.Command{
		Name:  "status",
		Usage: "show the queues, who holds their slots, who waits and who bypasses them",
		Description: "Times and queries of other roles' sessions need pg_read_all_stats.\n\n" +
			"Example:\n  pgslots status\n  pgslots status --json | jq '.queues[].waiting'",
		Flags: []cli.Flag{&cli.BoolFlag{Name: "json", Usage: "print one JSON object"}},
		Action: connected(func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
			status, err := pgslots.ReadStatus(ctx, conn)
			if err != nil {
				return err
			}
			blocked, err := blocking.OfHolders(ctx, conn, status.Tickets)
			if err != nil {
				return err
			}
			if cmd.Bool("json") {
				return printStatusJSON(os.Stdout, status, blocked)
			}
			_, err = fmt.Print(queuesText(status), ticketsText(status.Tickets, status.Time), bypassersText(status), blockingText(blocked, status.Time))
			return err
		}),
	}
}

func queuesText(status pgslots.Status) string {
	conditional := map[string][]string{}
	for _, b := range status.Bindings {
		if b.Setting != "" {
			conditional[b.Queue] = append(conditional[b.Queue], fmt.Sprintf("%s (when %s=%s)", b.Role, b.Setting, b.Pattern))
		}
	}
	table := display.NewTable("QUEUE", "LIMIT", "ACTIVE", "WAITING", "MAX WAITING", "QUEUE TIMEOUT", "IDLE TIMEOUT", "ROLES", "GRANTED TO", "OTHER SETTINGS")
	for _, q := range status.Queues {
		limit := display.Count(q.ActiveLimit)
		if mode := display.Mode(q); mode != "" {
			limit += " (" + mode + ")"
		} else if q.GovernorPID != 0 {
			limit = fmt.Sprintf("%d of %s (governed)", q.EffectiveLimit, limit)
		}
		active := strconv.Itoa(q.Active)
		if q.ServerWide {
			active += fmt.Sprintf(" (+%d elsewhere)", q.ActiveElsewhere)
		}
		table.Add(q.Name, limit, active, display.Waiting(q), display.Count(q.MaxWaiting),
			display.Timeout(q.QueueTimeout), display.Timeout(q.IdleTimeout), strings.Join(slices.Concat(q.Roles, conditional[q.Name]), ","),
			strings.Join(q.GrantedTo, ","), strings.Join(policy.InUse(q), ", "))
	}
	table.HideIfEmpty("OTHER SETTINGS")
	text := table.String()
	if len(status.Queues) == 0 {
		text = "No queues yet. Add one with \"pgslots limit ROLE N\".\n"
	}
	if !status.Enabled {
		text = "Queuing is off: nobody waits. \"pgslots enable\" turns it on.\n\n" + text
	}
	return text
}

func ticketsText(tickets []pgslots.Ticket, now time.Time) string {
	if len(tickets) == 0 {
		return ""
	}
	table := display.NewTable("QUEUE", "KEY", "STATE", "PID", "ROLE", "WEIGHT", "FOR", "IDLE FOR", "QUERY")
	footer := ""
	for _, t := range tickets {
		state, pid := string(t.State), strconv.Itoa(t.PID)
		if t.State == pgslots.TicketWaiting {
			state = fmt.Sprintf("waiting #%d", t.Position)
		}
		if t.WouldWait {
			state = "would wait"
		}
		if t.PID == 0 {
			state, pid = "prepared", ""
		}
		if t.Since.IsZero() {
			footer = "\nTimes and queries of other roles' sessions need pg_read_all_stats.\n"
		}
		table.Add(t.Queue, t.Key, state, pid, t.Role, strconv.Itoa(t.Weight), display.Age(t.Since, now), display.Age(t.IdleSince, now),
			display.Excerpt(t.Query, 50))
	}
	table.HideIfEmpty("KEY")
	return "\n" + table.String() + footer
}

func bypassersText(status pgslots.Status) string {
	if len(status.Bypassers) == 0 {
		return ""
	}
	table := display.NewTable("QUEUE", "PID", "ROLE", "APPLICATION", "FOR", "QUERY")
	for _, b := range status.Bypassers {
		table.Add(b.Queue, strconv.Itoa(b.PID), b.Role, b.ApplicationName, display.Age(b.Since, status.Time), display.Excerpt(b.Query, 50))
	}
	return "\nBypassers, which run with no slot:\n" + table.String()
}
