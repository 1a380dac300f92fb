package main

import (
	"encoding/json"
	"io"
	"time"

	"github.com/pgslots/pgslots/internal/ops/blocking"
	"github.com/pgslots/pgslots/pgslots"
)

// These types are the format of "status --json". Fields may be added, and never renamed or removed.

type statusJSON struct {
	Enabled   bool           `json:"enabled"`
	Queues    []queueJSON    `json:"queues"`
	Tickets   []ticketJSON   `json:"tickets"`
	Bypassers []bypasserJSON `json:"bypassers"`
	Bindings  []bindingJSON  `json:"bindings"`
	Blocking  []blockingJSON `json:"blocking"`
}

type queueJSON struct {
	Queue           string   `json:"queue"`
	ActiveLimit     int      `json:"active_limit"`
	Active          int      `json:"active"`
	Waiting         int      `json:"waiting"`
	QueueTimeoutMs  int64    `json:"queue_timeout_ms"`
	MaxWaiting      int      `json:"max_waiting"`
	IdleTimeoutMs   int64    `json:"idle_timeout_ms"`
	Roles           []string `json:"roles"`
	GrantedTo       []string `json:"granted_to"`
	OwnRole         *string  `json:"own_role"`
	Observe         bool     `json:"observe"`
	WouldWait       int      `json:"would_wait"`
	Paused          bool     `json:"paused"`
	Rejecting       bool     `json:"rejecting"`
	KeyFrom         *string  `json:"key_from"`
	KeyLimit        int      `json:"key_limit"`
	KeyMaxWaiting   int      `json:"key_max_waiting"`
	Parent          *string  `json:"parent"`
	EffectiveLimit  int      `json:"effective_limit"`
	GovernorPID     *int     `json:"governor_pid"`
	SlowerThanMs    int64    `json:"slower_than_ms"`
	ServerWide      bool     `json:"server_wide"`
	ActiveElsewhere int      `json:"active_elsewhere"`
}

type bindingJSON struct {
	Role    string  `json:"role"`
	Queue   string  `json:"queue"`
	Setting *string `json:"setting"`
	Pattern *string `json:"pattern"`
}

type ticketJSON struct {
	Queue           string              `json:"queue"`
	PID             *int                `json:"pid"`
	Role            string              `json:"role"`
	State           pgslots.TicketState `json:"state"`
	Position        *int                `json:"position"`
	Weight          int                 `json:"weight"`
	Since           *time.Time          `json:"since"`
	IdleSince       *time.Time          `json:"idle_since"`
	ApplicationName string              `json:"application_name"`
	Query           *string             `json:"query"`
	Lanes           []int               `json:"lanes"`
	WouldWait       bool                `json:"would_wait"`
	Key             *string             `json:"key"`
}

type bypasserJSON struct {
	Queue           string    `json:"queue"`
	PID             int       `json:"pid"`
	Role            string    `json:"role"`
	Since           time.Time `json:"since"`
	Idle            bool      `json:"idle"`
	ApplicationName string    `json:"application_name"`
	Query           string    `json:"query"`
}

func printStatusJSON(w io.Writer, status pgslots.Status, blocked []blocking.Session) error {
	out := statusJSON{Enabled: status.Enabled, Queues: []queueJSON{}, Tickets: []ticketJSON{}, Bypassers: []bypasserJSON{}, Bindings: []bindingJSON{}}
	for _, q := range status.Queues {
		out.Queues = append(out.Queues, queueJSON{
			Queue: q.Name, ActiveLimit: q.ActiveLimit, Active: q.Active, Waiting: q.Waiting,
			QueueTimeoutMs: q.QueueTimeout.Milliseconds(), MaxWaiting: q.MaxWaiting, IdleTimeoutMs: q.IdleTimeout.Milliseconds(),
			Roles: q.Roles, GrantedTo: q.GrantedTo, OwnRole: nullIfZero(q.OwnRole),
			Observe: q.Observe, WouldWait: q.WouldWait, Paused: q.Paused, Rejecting: q.Rejecting,
			KeyFrom: nullIfZero(q.KeyFrom), KeyLimit: q.KeyLimit, KeyMaxWaiting: q.KeyMaxWaiting, Parent: nullIfZero(q.Parent),
			EffectiveLimit: q.EffectiveLimit, GovernorPID: nullIfZero(q.GovernorPID), SlowerThanMs: q.SlowerThan.Milliseconds(),
			ServerWide: q.ServerWide, ActiveElsewhere: q.ActiveElsewhere,
		})
	}
	for _, t := range status.Tickets {
		out.Tickets = append(out.Tickets, ticketJSON{
			Queue: t.Queue, PID: nullIfZero(t.PID), Role: t.Role, State: t.State, Position: nullIfZero(t.Position), Weight: t.Weight,
			Since: nullIfZero(t.Since.UTC()), IdleSince: nullIfZero(t.IdleSince.UTC()),
			ApplicationName: t.ApplicationName, Query: nullIfZero(t.Query), Lanes: t.Lanes, WouldWait: t.WouldWait, Key: nullIfZero(t.Key),
		})
	}
	for _, b := range status.Bypassers {
		b.Since = b.Since.UTC()
		out.Bypassers = append(out.Bypassers, bypasserJSON(b))
	}
	for _, b := range status.Bindings {
		out.Bindings = append(out.Bindings, bindingJSON{b.Role, b.Queue, nullIfZero(b.Setting), nullIfZero(b.Pattern)})
	}
	out.Blocking = blockingAsJSON(blocked)
	return printJSON(w, out)
}

func printJSON[T any](w io.Writer, value T) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

func nullIfZero[T comparable](value T) *T {
	var zero T
	if value == zero {
		return nil
	}
	return &value
}
