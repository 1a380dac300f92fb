package census

// Full finds the tickets whose like would be refused now for want of a waiting place, as in pgslots._take_seats(). They are the
// waiters of a full line, or its holders if it lets nobody wait.
func (c Census) Full() map[*Ticket]bool {
	full, bounded := map[*Ticket]bool{}, map[*Ticket]bool{}
	judge := func(waiters []*Ticket, seats int, leavesSome bool) {
		for _, w := range waiters {
			if len(waiters) >= seats || leavesSome && w.keyID != 0 && len(waiters) >= seats-min(seats/2, 16) {
				full[w] = true
			}
		}
	}
	for _, q := range c.Queues {
		byKey, held := map[int][]*Ticket{}, map[int]int{}
		for _, w := range q.Waiters {
			if bounded[w] = bounded[w] || q.maxWaiting >= 0; q.keyMaxWaiting >= 0 && w.keyID != 0 {
				byKey[w.keyID] = append(byKey[w.keyID], w)
			}
		}
		if q.maxWaiting >= 0 {
			judge(q.Waiters, q.maxWaiting, true)
		}
		for _, waiters := range byKey {
			judge(waiters, q.keyMaxWaiting, false)
		}
		for _, t := range q.Holders {
			held[t.keyID] += t.Weight
		}
		isTaken := q.EffectiveLimit >= 0 && q.Active >= q.EffectiveLimit
		for _, t := range q.Holders {
			mustWait := isTaken || t.keyID != 0 && q.KeyLimit >= 0 && held[t.keyID] >= q.KeyLimit
			if !q.Observe && mustWait && (q.maxWaiting == 0 || t.keyID != 0 && q.keyMaxWaiting == 0) {
				full[t] = true
			}
		}
	}
	var sharing []*Ticket
	for w, isBounded := range bounded {
		if !isBounded {
			sharing = append(sharing, w)
		}
	}
	judge(sharing, c.sharedSeats, true)
	return full
}
