package census

import "slices"

// sparingLimit is the limit from which a queue with keys keeps its last slot for those that hold nothing, as in pgslots._spare().
const sparingLimit = 4

// Line is one limit that waiters must pass: a key's, a queue's or a parent's.
type Line struct {
	// Queue is nil for a key's line.
	Queue *Queue
	// Holders have its slots, and come oldest first.
	Holders []*Ticket
	// Head is the first waiter for whom it has no room. It is nil if there is none.
	Head *Ticket
	// limit is what a governor allows of the configured limit. taken includes the waiters who are about to be admitted.
	limit, configured, taken int
	// spare is the slot that the Head must leave to keys that hold nothing.
	spare int
}

// Prospect says what keeps a waiter waiting. It is zero for one who is about to be admitted.
type Prospect struct {
	// Stopped says that it could not run even if every holder left, because of a pause, a limit that is too low, or its absence.
	Stopped bool
	// Line is the first that has no room for it. Only that line's holders are in its way.
	Line *Line
}

// Prospects plays the waiters' turns through, as if no holder left.
func (c Census) Prospects() map[*Ticket]Prospect {
	type lineID struct{ queue, key int }
	lines, queues, prospects := map[lineID]*Line{}, map[string]*Queue{}, map[*Ticket]Prospect{}
	for _, q := range c.Queues {
		queues[q.Name] = q
	}
	lineOf := func(q *Queue, keyID int) *Line {
		id := lineID{q.ID, keyID}
		if lines[id] == nil {
			lines[id] = newLine(q, keyID)
		}
		return lines[id]
	}
	for _, root := range c.Queues {
		if root.Parent != "" {
			continue // A parent lists its children's waiters, in turns.
		}
		for _, w := range root.Waiters {
			var route []*Line
			own := queues[w.Queue]
			var sparing *Line
			if w.keyID != 0 {
				if route = append(route, lineOf(own, w.keyID)); route[0].taken > 0 && lineOf(own, 0).limit >= sparingLimit {
					sparing = lineOf(own, 0)
				}
			}
			if own != root {
				route = append(route, lineOf(own, 0))
			}
			prospects[w] = walk(w, append(route, lineOf(root, 0)), sparing)
		}
	}
	return prospects
}

// newLine gives the queue's own line for the key 0.
func newLine(q *Queue, keyID int) *Line {
	l := &Line{Queue: q, limit: q.EffectiveLimit, configured: q.Limit}
	switch {
	case q.Paused:
		l.limit = 0
	case q.Observe:
		l.limit, l.configured = -1, -1
	case keyID != 0:
		l.Queue, l.limit, l.configured = nil, q.KeyLimit, q.KeyLimit
	}
	for _, t := range q.Holders {
		if (keyID == 0 || t.keyID == keyID) && !slices.Contains(t.observedIn, q.ID) {
			l.Holders, l.taken = append(l.Holders, t), l.taken+t.Weight
		}
	}
	return l
}

// walk takes the waiter through its lines. sparing is the one, if any, in which it must leave a slot free.
func walk(w *Ticket, route []*Line, sparing *Line) Prospect {
	if w.Absent || slices.ContainsFunc(route, func(l *Line) bool { return l.limit == 0 || l.limit > 0 && w.Weight > l.configured }) {
		return Prospect{Stopped: true}
	}
	for _, l := range route {
		spare := 0
		if l == sparing {
			spare = 1
		}
		if l.Head == nil && l.limit > 0 && l.taken+w.Weight+spare > l.limit {
			l.Head, l.spare = w, spare
		}
		if l.Head != nil {
			return Prospect{Line: l}
		}
	}
	for _, l := range route {
		l.taken += w.Weight
	}
	return Prospect{}
}

// InTheWay picks the oldest holders whose slots the head needs, among those that may go. It picks none unless they are enough.
// The line admits nobody else meanwhile, so they will be enough once the other holders have ended.
func (l *Line) InTheWay(mayGo func(*Ticket) bool) (picked []*Ticket) {
	// A governor lets a waiter that is heavier than its limit run alone.
	missing := l.taken + l.Head.Weight - max(l.limit-l.spare, l.Head.Weight)
	for _, t := range l.Holders {
		if missing > 0 && mayGo(t) {
			picked, missing = append(picked, t), missing-t.Weight
		}
	}
	if missing > 0 {
		return nil
	}
	// A heavy holder can make an older, lighter one needless.
	return slices.DeleteFunc(picked, func(t *Ticket) bool {
		needless := missing+t.Weight <= 0
		if needless {
			missing += t.Weight
		}
		return needless
	})
}
