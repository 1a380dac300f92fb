package history

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
	_ "time/tzdata" // The container image has no zones of its own.

	"github.com/pgslots/pgslots/internal/quantity"
)

const monthDay = `(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec) \d\d?`

var (
	moment = regexp.MustCompile(`(?i)^(?:(?P<day>\d{4}-\d\d?-\d\d?|today|yesterday|` + monthDay + `|(?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)(?:day)?)(?:T|,? (?:at )?|$))?` +
		`(?:(?P<hour>\d\d?)(?:[:.](?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)?)? ?(?P<half>[ap]\.?m\b\.?)?)?` +
		` ?(?P<zone>(?:utc|gmt)?[+-]\d\d?(?::?\d\d)?|[a-z][a-z0-9_/+-]*)?$`)
	dayLast = regexp.MustCompile(`(?i)^(.+) (today|yesterday|\d{4}-\d\d-\d\d)$`)
	offset  = regexp.MustCompile(`([+-])(\d\d?):?(\d\d)?$`)
	// needless is what the page and the command print around a time.
	needless   = regexp.MustCompile(`(?i)^(?:from|at) |^[a-z]{3} (` + monthDay + `)|,? in time zone|:$`)
	zoneNamed  = regexp.MustCompile(`(?i)\S+ \((utc[+-]\d\d:\d\d)\)$`)
	endsInZone = regexp.MustCompile(`(?i):\d\d ?(?:[ap]m )?((?:utc|gmt)?[+-][\d:]+|utc|gmt|z|[a-z]{3,4}|[a-z]+/\S+)$`)
	namedHour  = regexp.MustCompile(`(?i)noon|midnight`)

	errMoment = errors.New(`write a time such as 03:00, 3:15pm, "yesterday 23:30", "2026-01-05 03:00:15 UTC", "20min ago" or "03:00 to 04:00"`)
)

// ParseMoment reads a time as people type it, and gives the second, minute or day that it names, in the zone that it used.
// That is now's, unless the text has one. A time with no day is the last such time before now. Two times with "to"
// between them give the period from the start of one to the end of the other.
func ParseMoment(text string, now time.Time) (Period, error) {
	text = zoneNamed.ReplaceAllString(needless.ReplaceAllString(strings.Join(strings.Fields(text), " "), "$1"), "$1")
	first, last, isRange := strings.Cut(text, " to ")
	if !isRange {
		return parseOne(text, now, now)
	}
	if zone := endsInZone.FindStringSubmatch(last); zone != nil {
		if location, err := readZone(zone[1], now); err == nil {
			now = now.In(location)
		}
	}
	start, err := parseOne(first, now, now)
	if err != nil {
		return Period{}, err
	}
	// An end with no day is the first such time from the start on.
	end, err := parseOne(last, now.In(start.From.Location()), start.From.AddDate(0, 0, 1).Add(-time.Second))
	if err == nil && end.To.Before(start.From) {
		err = errors.New("the period ends before it starts")
	}
	return Period{start.From, end.To}, err
}

// parseOne takes a time with no day for the last such one up to latest.
func parseOne(text string, now, latest time.Time) (Period, error) {
	if ago, isRelative := strings.CutSuffix(strings.ToLower(text), " ago"); isRelative || ago == "now" {
		if !isRelative {
			ago = "0"
		}
		span, err := quantity.Span(ago)
		if err != nil || span < 0 {
			return Period{}, errMoment
		}
		if span < time.Minute || span%time.Minute != 0 {
			return periodOf(now.Add(-span).Truncate(time.Second), time.Second), nil
		}
		return periodOf(now.Add(-span).Truncate(time.Minute), time.Minute), nil
	}
	text = namedHour.ReplaceAllStringFunc(text, func(name string) string {
		return map[bool]string{true: "12:00", false: "00:00"}[strings.EqualFold(name, "noon")]
	})
	match := moment.FindStringSubmatch(dayLast.ReplaceAllString(text, "$2 $1"))
	if match == nil {
		return Period{}, errMoment
	}
	part := func(name string) string { return match[moment.SubexpIndex(name)] }
	day, half := strings.ToLower(part("day")), strings.ToLower(part("half"))
	// A bare number could be an hour, a day or a count of minutes.
	if part("minute") == "" && half == "" && (part("hour") != "" || day == "") {
		return Period{}, errMoment
	}
	zone, err := readZone(part("zone"), now)
	if err != nil {
		return Period{}, err
	}
	if day == "" {
		now = latest
	}
	now = now.In(zone)
	hour, minute, second := number(part("hour")), number(part("minute")), number(part("second"))
	if hour > 23 || minute > 59 || second > 59 || half != "" && (hour < 1 || hour > 12) {
		return Period{}, errMoment
	}
	if half != "" {
		hour = hour%12 + map[byte]int{'p': 12}[half[0]]
	}

	date, daysBack, err := readDay(day, now)
	if err != nil {
		return Period{}, err
	}
	start := time.Date(date.Year(), date.Month(), date.Day(), hour, minute, second, 0, zone)
	if start.After(now) {
		start = time.Date(date.Year(), date.Month(), date.Day()-daysBack, hour, minute, second, 0, zone)
	}
	switch {
	case start.After(now):
		return Period{}, fmt.Errorf("%s is in the future; it is now %s", start.Format(time.DateTime), now.Format("2006-01-02 15:04:05 MST"))
	case part("hour") == "":
		return Period{start, start.AddDate(0, 0, 1).Add(-time.Millisecond)}, nil
	case start.Hour() != hour:
		return Period{}, fmt.Errorf("the clocks skipped %02d:%02d on %s; give the time in UTC", hour, minute, start.Format(time.DateOnly))
	case isRepeated(start):
		return Period{}, fmt.Errorf("the clocks showed %s twice; add its offset, such as %s", start.Format("2006-01-02 15:04"), start.Format("-07:00"))
	case part("second") == "":
		return periodOf(start, time.Minute), nil
	}
	return periodOf(start, time.Second), nil
}

func periodOf(start time.Time, length time.Duration) Period {
	return Period{start, start.Add(length - time.Millisecond)}
}

func number(digits string) int {
	n, _ := strconv.Atoi(digits)
	return n
}

func isRepeated(t time.Time) bool {
	return t.Add(-time.Hour).Hour() == t.Hour() || t.Add(time.Hour).Hour() == t.Hour()
}

// readDay also says how many days to go back if the time has not yet come on that date.
func readDay(day string, now time.Time) (date time.Time, daysBack int, err error) {
	switch {
	case day == "":
		return now, 1, nil
	case day == "today":
		return now, 0, nil
	case day == "yesterday":
		return now.AddDate(0, 0, -1), 0, nil
	case day[0] <= '9':
		if date, err = time.Parse("2006-1-2", day); err != nil {
			err = fmt.Errorf("%s is not a date; write the year, the month and the day", day)
		}
		return date, 0, err
	case strings.Contains(day, " "):
		for year := now.Year(); year >= now.Year()-1; year-- {
			if date, err = time.ParseInLocation("Jan 2 2006", fmt.Sprint(day, " ", year), now.Location()); err == nil && !date.After(now) {
				return date, 0, nil
			}
		}
		return date, 0, fmt.Errorf("%s is not a date of the last year", day)
	}
	for date = now; !strings.EqualFold(date.Weekday().String()[:3], day[:3]); {
		date = date.AddDate(0, 0, -1)
	}
	return date, 7, nil
}

func readZone(name string, now time.Time) (*time.Location, error) {
	if abbreviation, seconds := now.Zone(); name == "" {
		return now.Location(), nil
	} else if strings.EqualFold(name, abbreviation) {
		return time.FixedZone(abbreviation, seconds), nil
	}
	if m := offset.FindStringSubmatch(name); m != nil && !strings.Contains(name, "/") {
		return time.FixedZone("", number(m[1]+"1")*(number(m[2])*3600+number(m[3])*60)), nil
	}
	zone, err := time.LoadLocation(cmp.Or(map[string]string{"z": "UTC", "utc": "UTC", "gmt": "UTC"}[strings.ToLower(name)], name))
	if err != nil {
		return nil, fmt.Errorf("%q is not a time zone; write UTC, an offset such as +02:00, or a name such as Europe/Berlin", name)
	}
	return zone, nil
}

// Zone names the zone of a time, with its offset.
func Zone(t time.Time) string {
	name := t.Location().String()
	if name == "Local" || strings.HasPrefix(name, "/") {
		name, _ = t.Zone()
	}
	switch shift := t.Format("UTC-07:00"); name {
	case "UTC":
		return name
	case "":
		return shift
	default:
		return name + " (" + shift + ")"
	}
}

func (p Period) String() string {
	to := p.To.Format(time.DateTime)
	if p.From.Format(time.DateOnly) == p.To.Format(time.DateOnly) {
		to = p.To.Format(time.TimeOnly)
	}
	if p.To.Sub(p.From) < time.Second {
		return "at " + p.From.Format(time.DateTime)
	}
	return "from " + p.From.Format(time.DateTime) + " to " + to
}
