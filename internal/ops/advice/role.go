package advice

import (
	"encoding/hex"
	"regexp"
	"time"

	"github.com/pgslots/pgslots/internal/sqlscan"
)

const (
	// slowTime is where a statement begins to be slow.
	slowTime = 50 * time.Millisecond
	// crowdedSpeed is the speed below which statements are in each other's way.
	crowdedSpeed = 0.6

	// These bound what is kept of one role.
	maxShapes, maxKeySettings, maxKeys = 10_000, 20, 100
)

// role is what was seen of one.
type role struct {
	shapes map[uint64]*shape
	// quick counts its statements that were, and the transactions that ended too soon for any to be seen.
	quick int
	// connections and peak, which counts open transactions, are the most in any sample.
	connections, peak int
	crowds            []crowd
	// keys has the values of each setting that may tell who is asking.
	keys map[string]map[string]bool
}

func newRole() *role { return &role{shapes: map[uint64]*shape{}, keys: map[string]map[string]bool{}} }

// shape is the statements that differ only in their constants.
type shape struct {
	outline     string
	quick, slow int
	// took is the total time of the slow ones, and alone what that would have been on a server that is not crowded.
	took, alone time.Duration
}

// isSlow forgives an outlier.
func (s *shape) isSlow() bool { return s.slow > s.quick/10 }

// load is a role's connections in one sample.
type load struct{ connections, open, computing int }

func (l load) with(s *statement) load {
	l.connections++
	if s.IsOpen {
		l.open++
	}
	if s.isComputing() {
		l.computing++
	}
	return l
}

// crowd is a load on a server whose processors were all taken.
type crowd struct {
	load
	speed float64
}

// worth is how many transactions at full speed would get as much done.
func (c crowd) worth() float64 { return float64(c.computing)*c.speed + float64(c.open-c.computing) }

// statement is one run, as it was last seen.
type statement struct {
	backend
	role *role
	// shape is nil if it does no work.
	shape *shape
	// wasBlocked says that its time is somebody else's fault.
	wasComputing, wasBlocked bool
}

// begin takes a statement that is seen for the first time, and the one before it on its connection, if any.
func (r *role) begin(b backend, before *statement) *statement {
	query, _ := hex.DecodeString(b.Query)
	s, text := &statement{role: r}, sqlscan.Read(query, sqlscan.Options{Cut: b.IsCut})
	r.noteKeys(b.Application, text)
	// A busy connection is seldom seen idle, but its next statement shows that the last one has ended.
	if before != nil && before.IsActive && b.Started-before.Started <= slowTime {
		before.IsActive, before.Until = false, b.Started
	}
	if !text.Works || text.Acquires || len(text.Parts) == 0 {
		// Of a quick transaction, a sample mostly shows only the COMMIT. On a crowded server the samples are far apart, but to
		// take a transaction between two for quick does no harm, and to miss the quick ones does.
		if text.Closes && before != nil && !before.IsOpen {
			r.quick++
		}
		return s
	}
	var whole sqlscan.Shape
	for _, part := range text.Parts {
		whole = whole.Then(part.Shape)
	}
	if s.shape = r.shapes[whole.Hash]; s.shape == nil {
		s.shape = &shape{outline: text.Outline()}
		// A flood of quick shapes leaves room for the slow ones.
		if len(r.shapes) < maxShapes/2 || len(r.shapes) < maxShapes && b.IsActive {
			r.shapes[whole.Hash] = s.shape
		}
	}
	return s
}

func (s *statement) follow(b backend) {
	s.backend = b
	s.wasComputing = s.wasComputing || s.isComputing()
	s.wasBlocked = s.wasBlocked || b.IsActive && b.WaitsFor == "Lock"
}

// isComputing includes a wait for parallel workers, or for another process that needs a processor.
func (s *statement) isComputing() bool {
	return s.IsActive && (s.WaitsFor == "" || s.WaitsFor == "IPC" || s.WaitsFor == "LWLock")
}

// count takes a statement that will not be seen again.
func (s *statement) count(speed float64) {
	took := s.Until - s.Started
	alone := took
	if s.wasComputing {
		alone = time.Duration(float64(took) * speed)
	}
	switch {
	case s.shape == nil || s.wasBlocked:
	// On a crowded server, quick statements take long too.
	case took > slowTime && alone > slowTime/2:
		s.shape.slow, s.shape.took, s.shape.alone = s.shape.slow+1, s.shape.took+took, s.shape.alone+alone
	case !s.IsActive:
		s.shape.quick++
		s.role.quick++
	}
}

var namesWho = regexp.MustCompile(`(?i)tenant|user|customer|account|client|team|workspace|company|shop|\borg|_org`)

func (r *role) noteKeys(application string, text *sqlscan.Text) {
	r.noteKey("application_name", application)
	for _, tag := range text.Tags {
		if namesWho.MatchString(tag.Name) {
			r.noteKey(sqlscan.TagPrefix+tag.Name, tag.Value)
		}
	}
	for _, setting := range text.Settings {
		// Only a custom setting's name has a dot.
		if name := setting.Name.Text; customSetting.MatchString(name) && namesWho.MatchString(name) {
			r.noteKey(name, setting.Value.Text)
		}
	}
}

var customSetting = regexp.MustCompile(`^\w+(\.\w+)+$`)

func (r *role) noteKey(setting, value string) {
	if r.keys[setting] == nil && len(r.keys) < maxKeySettings {
		r.keys[setting] = map[string]bool{}
	}
	if values := r.keys[setting]; values != nil && value != "" && len(values) < maxKeys {
		values[value] = true
	}
}
