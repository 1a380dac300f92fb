package proxy

import (
	"bytes"
	"encoding/binary"
	"slices"
	"strings"

	"github.com/pgslots/pgslots/internal/sqlscan"
)

// The bounds on the settings that a session is seen to have.
const (
	maxSeen      = 64
	maxSeenValue = 200
)

type seenSetting struct {
	name, value string
	local       bool
	// changed says that this transaction has set it.
	changed bool
}

// seenSettings are what a client's statements have been seen to set. Their values only tell one tenant's times from another's,
// so a rollback need not take them back.
type seenSettings struct {
	all []seenSetting
	// unknown says that this transaction may have changed others.
	unknown bool
}

func (s *seenSettings) put(next seenSetting) {
	s.all = slices.DeleteFunc(s.all, func(former seenSetting) bool { return former.name == next.name && (former.local || !next.local) })
	if len(s.all) == maxSeen {
		s.all, s.unknown = slices.Delete(s.all, 0, 1), true
	}
	s.all = append(s.all, next)
}

func (s *seenSettings) value(name string) (string, bool) {
	for _, next := range slices.Backward(s.all) {
		if next.name == name {
			return next.value, next.value != ""
		}
	}
	return "", false
}

func (s *seenSettings) changedAny(matters func(name string) bool) bool {
	return s.unknown || slices.ContainsFunc(s.all, func(next seenSetting) bool { return next.changed && matters(next.name) })
}

func (s *seenSettings) endTransaction() {
	s.all, s.unknown = slices.DeleteFunc(s.all, func(next seenSetting) bool { return next.local }), false
	for i := range s.all {
		s.all[i].changed = false
	}
}

// noteSettings takes a query or a Bind before it is judged, and the rest of a Bind after its names. The caller holds mu.
func (s *session) noteSettings(r *request, binding []byte) {
	if r.reroutes = r.text.Resets; r.text.Resets {
		s.seen = seenSettings{unknown: true}
	}
	for _, setting := range r.text.Settings {
		name := strings.ToLower(resolve(setting.Name, binding))
		s.seen.put(seenSetting{name: name, value: resolve(setting.Value, binding), local: setting.Local, changed: true})
		s.seen.unknown = s.seen.unknown || name == ""
		r.reroutes = r.reroutes || name == "" || s.routes.dependOn(name)
	}
	s.doubtRoutes(r)
}

// doubtRoutes is called before a message is judged and again as it is sent, since either may come before the change.
func (s *session) doubtRoutes(r *request) {
	s.routes.stale = s.routes.stale || r.reroutes || s.routes.local && r.text.TakesBack
}

// resolve is empty for a parameter that is NULL, or beyond what has been read of the Bind.
func resolve(operand sqlscan.Operand, binding []byte) string {
	if operand.Parameter == 0 || len(binding) < 2 {
		return operand.Text
	}
	formats := int(binary.BigEndian.Uint16(binding))
	rest := bytes.NewBuffer(binding)
	rest.Next(2 + 2*formats + 2)
	for number := 1; rest.Len() >= 4; number++ {
		value := rest.Next(max(int(int32(binary.BigEndian.Uint32(rest.Next(4)))), 0)) //nolint:gosec // -1 is NULL
		if number == operand.Parameter {
			return string(value[:min(len(value), maxSeenValue)])
		}
	}
	return ""
}

// keyOf is a hash of whose work a statement is. In a queue with no keys, all settings and tags count. The caller holds mu.
func (s *session) keyOf(text *sqlscan.Text, in *route) (hash uint64) {
	if in.keyFrom == "" {
		for _, next := range s.seen.all {
			hash += sqlscan.Mix(sqlscan.Hash(next.name), sqlscan.Hash(next.value))
		}
		for _, tag := range text.Tags {
			// These differ for each request.
			if tag.Name != "traceparent" && tag.Name != "tracestate" && tag.Name != "request_id" {
				hash += sqlscan.Mix(sqlscan.Hash(tag.Name), sqlscan.Hash(tag.Value))
			}
		}
		return hash + sqlscan.Hash(s.hello.options)
	}
	return sqlscan.Hash(s.tenantOf(text, in))
}

// tenantOf is empty in a queue with no keys. The caller holds mu.
func (s *session) tenantOf(text *sqlscan.Text, in *route) string {
	if in.keyFrom == "" {
		return ""
	}
	key, found := text.Tag(in.keyFrom)
	for _, name := range []string{in.keyFrom, "pgslots.key"} {
		if !found {
			key, found = s.seen.value(name)
		}
	}
	if !found {
		return in.key
	}
	return key
}
