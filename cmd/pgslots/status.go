package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/cmd/pgslots/internal/display"
	"github.com/pgslots/pgslots/pgslots"
)

func statusCommand() *cli.Command {
	return &cli.Command{
		Name:  "status",
		Usage: "show the queues, who holds their slots and who waits",
		Description: "Times and queries of other roles' sessions need pg_read_all_stats.\n\n" +
			"Example:\n  pgslots status\n  pgslots status --json | jq '.queues[].waiting'",
		Flags: []cli.Flag{&cli.BoolFlag{Name: "json", Usage: "print one JSON object"}},
		Action: connected(func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
			status, err := pgslots.ReadStatus(ctx, conn)
			if err != nil {
				return err
			}
			if cmd.Bool("json") {
				return printStatusJSON(os.Stdout, status)
			}
			// Ages go by the server's clock, which may not be ours.
			var now float64
			if err := conn.QueryRow(ctx, "SELECT date_part('epoch', clock_timestamp())").Scan(&now); err != nil {
				return err
			}
			if err := printQueues(os.Stdout, status); err != nil {
				return err
			}
			return printTickets(os.Stdout, status.Tickets, time.UnixMilli(int64(now*1000)))
		}),
	}
}

func printQueues(w io.Writer, status pgslots.Status) error {
	table := display.NewTable("QUEUE", "LIMIT", "ACTIVE", "WAITING", "MAX WAITING", "QUEUE TIMEOUT", "IDLE TIMEOUT", "ROLES", "GRANTED TO")
	for _, q := range status.Queues {
		table.Add(q.Name, display.Count(q.ActiveLimit), strconv.Itoa(q.Active), strconv.Itoa(q.Waiting), display.Count(q.MaxWaiting),
			display.Timeout(q.QueueTimeout), display.Timeout(q.IdleTimeout), strings.Join(q.Roles, ","), strings.Join(q.GrantedTo, ","))
	}
	text := table.String()
	if len(status.Queues) == 0 {
		text = "No queues yet. Add one with \"pgslots limit ROLE N\".\n"
	}
	if !status.Enabled {
		text = "Queuing is off: nobody waits. \"pgslots enable\" turns it on.\n\n" + text
	}
	_, err := io.WriteString(w, text)
	return err
}

func printTickets(w io.Writer, tickets []pgslots.Ticket, now time.Time) error {
	if len(tickets) == 0 {
		return nil
	}
	table := display.NewTable("QUEUE", "STATE", "PID", "ROLE", "WEIGHT", "FOR", "IDLE FOR", "QUERY")
	footer := ""
	for _, t := range tickets {
		state, pid := string(t.State), strconv.Itoa(t.PID)
		if t.State == pgslots.TicketWaiting {
			state = fmt.Sprintf("waiting #%d", t.Position)
		}
		if t.PID == 0 {
			state, pid = "prepared", ""
		}
		if t.Since.IsZero() {
			footer = "\nTimes and queries of other roles' sessions need pg_read_all_stats.\n"
		}
		table.Add(t.Queue, state, pid, t.Role, strconv.Itoa(t.Weight), display.Age(t.Since, now), display.Age(t.IdleSince, now),
			display.Excerpt(t.Query, 50))
	}
	_, err := io.WriteString(w, "\n"+table.String()+footer)
	return err
}
