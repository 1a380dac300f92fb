package history_test

import (
	"fmt"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/ops/history"
)

func TestTimesAreReadAsPeopleTypeThem(t *testing.T) {
	berlin, err := time.LoadLocation("Europe/Berlin")
	h.Check(t, err)
	now := time.Date(2026, 11, 4, 9, 30, 20, 0, berlin) // a Wednesday
	for want, texts := range map[string][]string{
		"2026-11-04T03:00:00+01:00 1m0s":    {"03:00", " 3:00 ", "3am", "3 AM", "3.00", "3:00 a.m.", "today 03:00", "2026-11-04 03:00", "2026-11-4t03:00", "03:00 CET", "Wed 3am", "03:00 +1", "6h30m ago", "Wed 03:00", "Wed Nov 4 03:00", "from 2026-11-04 03:00:00 to 03:00:59"},
		"2026-11-03T23:30:00+01:00 1m0s":    {"23:30", "11:30pm", "Yesterday 23:30", "yesterday at 11:30 PM", "23:30 yesterday", "tuesday 23:30"},
		"2026-11-04T03:00:15+01:00 1s":      {"03:00:15", "Nov 4 03:00:15", "Nov 04 03:00:15", "at 2026-11-04 03:00:15", "03:00:15 Europe/Berlin (UTC+01:00)", "2026-11-04T03:00:15.25+01:00", "2026-11-04 03:00:15.123456+01"},
		"2026-11-04T03:00:00Z 1m0s":         {"03:00 UTC", "from 2026-11-04 03:00:00 to 03:00:59, in time zone UTC:", "03:00z", "3am gmt"},
		"2026-11-04T03:00:00-05:00 1m0s":    {"03:00 America/New_York", "03:00 -0500", "03:00 UTC-5"},
		"2026-11-04T03:00:00+05:30 1m0s":    {"03:00+05:30"},
		"2026-11-04T00:00:00+01:00 1m0s":    {"midnight", "12am"},
		"2026-11-03T12:00:00+01:00 1m0s":    {"noon", "12pm"},
		"2026-10-28T10:00:00+01:00 1m0s":    {"wednesday 10:00"},
		"2026-11-03T00:00:00+01:00 24h0m0s": {"yesterday", "2026-11-03"},
		"2026-11-04T09:30:20+01:00 1s":      {"now"},
		"2026-11-02T09:30:00+01:00 1m0s":    {"2 days ago", "2d ago", "48 Hours ago"},
		"2026-11-03T23:00:00+01:00 2h1m0s":  {"23:00 to 01:00", "yesterday 11pm to 1am", "from 2026-11-03 23:00:00 to 2026-11-04 01:00:59"},
		"2026-11-01T03:00:00+01:00 1h1m0s":  {"Nov 1 03:00 to 04:00", "sunday 3am to 4 am"},
		"2026-11-04T07:30:00+01:00 2h0m21s": {"2h ago to now"},
		"2025-12-31T23:00:00+01:00 1m0s":    {"Dec 31 23:00"},
		"2026-10-25T02:30:00+02:00 1m0s":    {"2026-10-25 02:30 +02:00"},
	} {
		for _, text := range texts {
			period, err := history.ParseMoment(text, now)
			h.Equal(t, text, fmt.Sprint(period.From.Format(time.RFC3339), " ", period.To.Sub(period.From).Round(time.Second), " ", err), want+" <nil>")
		}
	}
	for text, says := range map[string]string{
		"": "such as", "3": "such as", "25:00": "such as", "13pm": "such as", "03/04/2026 03:00": "such as", "soon": "such as", "5 ago": "such as",
		"today 23:00": "future", "2026-02-30 03:00": "not a date", "03:00 Mars/Base": "not a time zone",
		"today 4:00 to yesterday": "ends before", "Feb 30": "not a date", "2026-03-29 02:30": "skipped", "2026-10-25 02:30": "twice",
	} {
		_, err := history.ParseMoment(text, now)
		h.Contains(t, text+": "+fmt.Sprint(err), says)
	}
	h.Equal(t, "the zone", history.Zone(now), "Europe/Berlin (UTC+01:00)")
}
