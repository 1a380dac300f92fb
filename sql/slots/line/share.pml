/*
 * The rule of share.sql, for spin. model.pml has the order within a line, so here a key is only its first waiter, and the
 * queue's line is only its gate.
 *
 * Three keys each ask once, as a newcomer and then as a waiter, while they hold HELD0, HELD1 and HELD2 slots. Those may
 * end at any time, but key number KEEPER keeps two until the others are done. Key number HEAVY asks for 3. Number SLEEPER may stay away
 * between spells, until the others are done.
 *
 * It checks that the limit holds, that only a key that holds nothing takes the last slot, that nobody passes a waiter
 * whose key held less, and that nobody is stuck. Each value of BROKEN takes one rule out, and must fail.
 */

#define the_spare_is_seen_only_before 1
#define the_claim_goes_between_spells 2
#define absent_claims_count           3

#ifndef HEAVY
#define HEAVY NOBODY
#endif
#ifndef SLEEPER
#define SLEEPER NOBODY
#endif
#ifndef KEEPER
#define KEEPER NOBODY
#endif
#ifndef BROKEN
#define BROKEN 0
#endif

#define KEYS   3
#define LIMIT  5
#define NOBODY 255
#define BIT    (1 << me)

byte held[KEYS] = { HELD0, HELD1, HELD2 };
/* The slots that are locked, which include those of attempts that may yet be undone. */
byte taken = HELD0 + HELD1 + HELD2;
byte claim[KEYS] = NOBODY;
byte gate = NOBODY, absent, finished;
/* For the checks alone: what each waiter's key held at its last look, and whom each taker must not pass. */
byte standing[KEYS] = NOBODY, ahead[KEYS];
/* The takers that have seen a key that held nothing take a slot after theirs. */
byte overtaken;

#define ADMITTED      (held[0] + held[1] + held[2])
#define AWAY(k)       (absent >> k & 1)
#define OUTRANKS(k)   (k != me && claim[k] < seen && (!AWAY(k) || BROKEN == absent_claims_count))
#define OUTRANKED     (OUTRANKS(0) || OUTRANKS(1) || OUTRANKS(2))
#define IS_AHEAD(k)   ((k != me && standing[k] < seen && !AWAY(k)) << k)
#define HAS_HOPE      (seen == 0 || seen + weight < LIMIT)
#define MAY_TAKE      (seen == 0 || gate == NOBODY && taken + weight < LIMIT && !OUTRANKED)

inline waive() { ahead[0] = ahead[0] & ~BIT; ahead[1] = ahead[1] & ~BIT; ahead[2] = ahead[2] & ~BIT }

/* _gather_all(): it takes, counts its key's slots, looks for the spare, and then for claims. It sets ok. */
inline gather() {
    atomic {
        ok = taken + weight <= LIMIT;
        if :: ok -> taken = taken + weight; overtaken = overtaken & ~BIT :: else -> goto gathered fi
    };
    d_step {
        seen = held[me];
        ahead[me] = IS_AHEAD(0) | IS_AHEAD(1) | IS_AHEAD(2);
        overtaken = (seen == 0 -> 7 : overtaken)
    };
    ok = seen == 0 || taken < LIMIT || BROKEN == the_spare_is_seen_only_before;
    d_step {
        ok = ok && !OUTRANKED;
        if
        :: ok ->
            held[me] = held[me] + weight;
            assert(ADMITTED <= LIMIT);
            assert(ADMITTED < LIMIT || overtaken & BIT);
            assert(ahead[me] == 0)
        :: else -> taken = taken - weight
        fi;
        ahead[me] = 0
    };
gathered:
    skip
}

active [KEYS] proctype first_of_key() {
    byte me = _pid, weight = (_pid == HEAVY -> 3 : 1), seen;
    bool ok;

    if :: gate == NOBODY && taken + weight < LIMIT + (held[me] == 0) -> goto take :: true fi;

    /* _look_for_share(). A waiter goes on only when that may help, so that one who is stuck shows as a deadlock. */
look:
    seen = held[me];
    atomic { claim[me] = (HAS_HOPE -> seen : NOBODY); standing[me] = claim[me] };
    if
    :: MAY_TAKE
    :: seen != held[me] -> goto look
    :: atomic { !MAY_TAKE && BROKEN == the_claim_goes_between_spells -> claim[me] = NOBODY }; goto look
    :: atomic { !MAY_TAKE && me == SLEEPER -> absent = absent | BIT; waive() };
       atomic { finished == KEYS - 1 -> absent = absent & ~BIT };
       if :: goto leave :: goto look fi
    fi;

    /* The queue's line, where only a key that holds nothing waits for room. */
    atomic { gate == NOBODY -> gate = me };
    if :: taken + weight <= LIMIT :: taken + weight > LIMIT && held[me] > 0 -> gate = NOBODY; goto look fi;
take:
    gather();
    atomic { gate = (gate == me -> NOBODY : gate); if :: !ok -> goto look :: else fi };
leave:
    skip;
    d_step { claim[me] = NOBODY; standing[me] = NOBODY; waive(); finished++; seen = 0 }
}

#define END(k) d_step { held[k] > (k == KEEPER && finished < KEYS - 1 -> 2 : 0) -> held[k]--; taken-- }

active proctype holders() {
end:
    do :: END(0) :: END(1) :: END(2) od
}
