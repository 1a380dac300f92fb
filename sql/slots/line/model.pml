/*
 * The algorithm of this folder, for the model checker spin. scripts/check-model runs it.
 *
 * Three callers each ask once, and the time of each may run out once, which ends its spell. With DEPTH=1 they share one line,
 * and may try the express path. With DEPTH=2, two of them share a first line and the third has another, as keys do in a queue
 * and queues in a parent. Caller number HEAVY has a weight of 2, and number LEAVER may give up wherever it waits. Number SLEEPER
 * may stay away between spells until its lease has run out, and then comes back at any time, or never. An administrator makes
 * CHANGES to the limit of line number CHANGED: the first lowers it, and the second raises it again.
 * A change ends spells too, so it takes the place of time, or there would be too many states.
 *
 * It checks that no limit is exceeded, that nobody passes someone who was in a line first and has not been absent since, that
 * nobody is stuck, and that nothing is left behind. Each value of BROKEN takes one rule out, and must fail.
 *
 * A step is one lock operation, but for the bench: it is a list, in place of numbered places that are probed and blocked on.
 * The watch and the seats are left out, since all that they do to a line is to make a waiter leave.
 */

#define earlier_holders_are_not_counted  1
#define rules_are_read_once              2
#define a_newcomer_ignores_the_bench     3
#define a_head_ignores_the_bench         4
#define the_gate_goes_before_the_place   5
#define there_is_no_lease                6
#define the_mark_goes_between_spells     7
#define the_absent_are_not_passed        8
#define a_leaver_keeps_its_mark          9

#ifndef HEAVY
#define HEAVY NOBODY
#endif
#ifndef LEAVER
#define LEAVER NOBODY
#endif
#ifndef SLEEPER
#define SLEEPER NOBODY
#endif
#ifndef CHANGES
#define CHANGES 0
#endif
#ifndef CHANGED
#define CHANGED LAST
#endif
#ifndef BROKEN
#define BROKEN 0
#endif

#define CALLERS 3
#define SLOTS   2
#define LAST    2
#define NOBODY  255
#define LINE(d) ((d) == DEPTH - 1 -> LAST : me / 2)
#define HERE    line[LINE(depth)]
#define BIT     (1 << me)

typedef List { byte who[CALLERS] = NOBODY };
typedef Line {
    List gate;
    List bench;
    byte slot[SLOTS] = NOBODY;
    /* For the checks alone: the weight admitted, who stands in the line, and who did when each caller came. */
    byte admitted;
    byte standing;
    byte ahead[CALLERS]
};
Line line[3];
byte changed_limit = SLOTS, revision;
/* The limit key that each caller holds in the changed line, or 0. */
byte limit_key[CALLERS];
/* Sets of callers: those with a waiter's mark, and those who hold their places with neither presence nor a lease. */
byte marked, absent;
byte finished;
bool first_has_come;
/* Only for use inside a d_step, which no jump may land on: hence the skips. */
hidden byte nth, lvl;

inline append(list) {
    nth = 0;
    do :: list.who[nth] != NOBODY -> nth++ :: else -> break od;
    list.who[nth] = me
}

inline remove(list) {
    for (nth : 0 .. CALLERS - 1) {
        if
        :: list.who[nth] == me && nth < CALLERS - 1 -> list.who[nth] = list.who[nth + 1]; list.who[nth + 1] = me
        :: list.who[nth] == me && nth == CALLERS - 1 -> list.who[nth] = NOBODY
        :: else
        fi
    }
}

inline drop_slots() {
    for (lvl : 0 .. 2) { for (nth : 0 .. SLOTS - 1) { if :: line[lvl].slot[nth] == me -> line[lvl].slot[nth] = NOBODY :: else fi } };
    limit_key[me] = 0
}

inline drop_gates() { for (lvl : 0 .. DEPTH - 1) { remove(line[LINE(lvl)].gate) }; skip }

/* Nobody in that line owes the caller its turn any longer. */
inline waive(l) {
    l.standing = l.standing & ~BIT;
    for (nth : 0 .. CALLERS - 1) { l.ahead[nth] = l.ahead[nth] & ~BIT }
}

/* Leaves every line from that depth on. */
inline stand_down(from) {
    for (lvl : from .. DEPTH - 1) {
        remove(line[LINE(lvl)].gate);
        remove(line[LINE(lvl)].bench);
        waive(line[LINE(lvl)]);
        line[LINE(lvl)].ahead[me] = 0
    };
    places = (places < from -> places : from)
}

#define CAPACITY       (LINE(depth) == CHANGED -> limit : SLOTS)
#define USABLE(s)      (s < CAPACITY && (HERE.slot[s] == NOBODY || HERE.slot[s] == me))
#define OTHERS(s)      (HERE.slot[s] != NOBODY && HERE.slot[s] != me)
#define EARLIER_HOLDER (limit_key[0] > limit || limit_key[1] > limit || limit_key[2] > limit)
#define FITS           (LINE(depth) != CHANGED || !EARLIER_HOLDER || OTHERS(0) + OTHERS(1) + weight <= limit || BROKEN == earlier_holders_are_not_counted)
#define HAS_ROOM       (USABLE(0) + USABLE(1) >= weight && FITS)

#define SITS(n)        (HERE.bench.who[n] != NOBODY && ((absent >> HERE.bench.who[n] & 1) == 0 || BROKEN == the_absent_are_not_passed))
#define NOBODY_SITS    (!SITS(0) && !SITS(1) && !SITS(2))
#define HAS_TURN       (HERE.bench.who[0] == me || !SITS(0) && (HERE.bench.who[1] == me || !SITS(1)))

/* _gather_all(). It sets ok. In each line the slots are tried in one step and counted in another. Then comes _confirm(). */
inline gather_all() {
    depth = 0;
    do
    :: d_step {
           lvl = 0;
           for (nth : 0 .. SLOTS - 1) { if :: lvl < weight && USABLE(nth) -> HERE.slot[nth] = me; lvl++ :: else fi };
           ok = lvl == weight;
           limit_key[me] = (ok && LINE(depth) == CHANGED -> limit : limit_key[me])
       };
       atomic { ok = ok && FITS; if :: ok && depth < DEPTH - 1 -> depth++ :: else -> depth = DEPTH - 1; break fi }
    od;
    skip;
    d_step {
        ok = ok && (seen == revision || BROKEN == rules_are_read_once);
        if
        :: ok ->
            for (lvl : 0 .. DEPTH - 1) {
                line[LINE(lvl)].admitted = line[LINE(lvl)].admitted + weight;
                assert(line[LINE(lvl)].admitted <= (LINE(lvl) == CHANGED -> changed_limit : SLOTS));
                assert(line[LINE(lvl)].ahead[me] == 0)
            };
            seen = 0; limit = 0; has_time = false /* Nothing reads these again, and this saves states. */
        :: else
        fi
    }
}

inline read_rules() { seen = revision; limit = changed_limit }

/* A waiter goes on only when that may help, so that one who is stuck shows as a deadlock. */
#define await(condition) \
    if \
    :: condition \
    :: !(condition) && seen != revision -> goto sit \
    :: atomic { !(condition) && has_time -> has_time = false }; goto sit \
    :: !(condition) && me == LEAVER -> goto leave \
    fi

active [CALLERS] proctype caller() {
    /* It has a place in each of its first lines, and places says in how many. */
    byte me = _pid, weight = (_pid == HEAVY -> 2 : 1), seen, limit, depth, places;
    bool ok, has_time = CHANGES == 0;

    d_step {
        /* Where the first two are alike, it does not matter which comes first. */
        me != 1 || HEAVY < 2 || LEAVER < 2 || SLEEPER < 2 || first_has_come;
        first_has_come = first_has_come || me == 0;
        read_rules();
        for (lvl : 0 .. DEPTH - 1) { line[LINE(lvl)].ahead[me] = line[LINE(lvl)].standing };
        skip
    };
    if
    :: DEPTH == 1 && weight == 1 && marked == 0 /* The express path's one probe. */
    :: true -> /* _take() */
        for (depth : 0 .. DEPTH - 1) {
            if :: HERE.gate.who[0] != NOBODY -> goto arrive :: else fi;
            if :: !NOBODY_SITS && BROKEN != a_newcomer_ignores_the_bench -> goto arrive :: else fi
        }
    fi;
    gather_all();
    if :: ok -> goto leave :: else fi;
arrive:
    skip;
    d_step {
        drop_slots();
        stand_down(0);
        marked = marked | BIT
    };

    /* _spell_of_waiting() */
spell:
    depth = 0;
    do
    :: depth == DEPTH -> break
    :: depth + 1 < places ->
        if :: HAS_ROOM -> depth++ :: else -> goto sit fi
    :: depth + 1 == places ->
        await(HAS_TURN);
        await(HAS_ROOM);
        depth++
    :: depth >= places && depth < DEPTH ->
        d_step { append(HERE.gate); HERE.ahead[me] = HERE.standing; HERE.standing = HERE.standing | BIT };
        if :: HERE.gate.who[0] == me :: me == LEAVER -> goto leave fi;
        if :: !NOBODY_SITS && BROKEN != a_head_ignores_the_bench -> goto sit :: else fi;
        await(HAS_ROOM);
        depth++
    od;
    gather_all();
    if :: ok -> goto admitted :: else fi;

    /* _sit(): the places first, and only then do the gates, the slots and the presence go. */
sit:
    if :: BROKEN == the_gate_goes_before_the_place -> d_step { drop_gates() } :: else fi;
    do :: d_step { places <= depth -> append(line[LINE(places)].bench); places++ } :: else -> break od;
    skip;
    d_step {
        drop_gates();
        absent = (BROKEN == there_is_no_lease -> absent | BIT : absent);
        marked = (BROKEN == the_mark_goes_between_spells -> marked & ~BIT : marked)
    };
    d_step {
        drop_slots();
        seen = 0; limit = 0; /* They are read again, and this saves states. */
        depth++;
        stand_down(depth);
        depth = 0;
        ok = false
    };

    /* Between two spells. */
    if
    :: true
    :: me == SLEEPER ->
        d_step { absent = absent | BIT; for (lvl : 0 .. DEPTH - 1) { waive(line[LINE(lvl)]) }; skip };
        if
        :: true
        :: true -> finished == CALLERS - 1; goto leave
        fi
    fi;
    skip;
    d_step {
        absent = absent & ~BIT;
        marked = marked | BIT;
        for (lvl : 0 .. DEPTH - 1) { line[LINE(lvl)].standing = line[LINE(lvl)].standing | (lvl < places -> BIT : 0) };
        read_rules()
    };
    goto spell;

admitted:
    skip;
    d_step { stand_down(0); marked = marked & ~BIT };
leave:
    skip;
    d_step {
        for (lvl : 0 .. DEPTH - 1) { line[LINE(lvl)].admitted = line[LINE(lvl)].admitted - (ok -> weight : 0) };
        drop_slots();
        stand_down(0);
        marked = (BROKEN == a_leaver_keeps_its_mark -> marked : marked & ~BIT);
        absent = absent & ~BIT;
        finished++;
        weight = 0; seen = 0; limit = 0; depth = 0; ok = false; has_time = false
    }
}

active proctype administrator() {
    if :: d_step { CHANGES > 0 -> changed_limit = 1; revision++ } :: else fi;
    if :: d_step { CHANGES > 1 -> changed_limit = SLOTS; revision++ } :: else fi;
    skip;
    d_step {
        finished == CALLERS;
        assert(marked == 0);
        for (lvl : 0 .. 2) {
            assert(line[lvl].gate.who[0] == NOBODY && line[lvl].bench.who[0] == NOBODY && line[lvl].slot[0] == NOBODY && line[lvl].slot[1] == NOBODY)
        };
        skip
    }
}
