package main

import (
	"time"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/ops/blocking"
)

func blockingText(sessions []blocking.Session, now time.Time) string {
	if len(sessions) == 0 {
		return ""
	}
	table := display.NewTable("PID", "BLOCKED BY", "QUEUE", "ROLE", "APPLICATION", "FOR", "QUERY")
	for _, s := range sessions {
		table.Add(s.Name(), blocking.Names(s.BlockedBy), s.Queue, s.Role, s.Application, display.Age(s.Since, now), display.Excerpt(s.Activity(), 50))
	}
	return "\nHolders that wait for a lock, and who is in their way:\n" + table.String()
}

// blockingJSON is part of the format of "status --json".
type blockingJSON struct {
	PID             *int       `json:"pid"`
	BlockedBy       []int      `json:"blocked_by"`
	Queue           *string    `json:"queue"`
	Role            *string    `json:"role"`
	ApplicationName string     `json:"application_name"`
	Since           *time.Time `json:"since"`
	Idle            bool       `json:"idle"`
	Query           *string    `json:"query"`
}

func blockingAsJSON(sessions []blocking.Session) []blockingJSON {
	out := []blockingJSON{}
	for _, s := range sessions {
		out = append(out, blockingJSON{
			PID: nullIfZero(s.PID), BlockedBy: s.BlockedBy, Queue: nullIfZero(s.Queue), Role: nullIfZero(s.Role),
			ApplicationName: s.Application, Since: nullIfZero(s.Since.UTC()), Idle: s.Idle, Query: nullIfZero(s.Query),
		})
	}
	return out
}
