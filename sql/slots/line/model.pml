/*
 * The algorithm of this folder, for the model checker spin. scripts/check-model runs it.
 *
 * Three callers each ask once, and any of them may sit down. With DEPTH=1 they share one line. With DEPTH=2, two of them
 * share a first line and the third has another, as keys do in a queue and queues in a parent. Caller number HEAVY has a
 * weight of 2, and number LEAVER may give up wherever it waits. An administrator makes CHANGES to the last line's limit:
 * the first lowers it, and the second raises it again.
 *
 * It checks that no limit is exceeded, that nobody passes someone who was in a line first, that nobody is stuck, and that
 * nothing is left behind. BROKEN=1 to 5 each take one rule out, and must each fail.
 *
 * A step is one lock operation. The one abstraction is the bench: a list, in place of places that are read and blocked on.
 */

#define CALLERS 3
#define SLOTS   2
#define LAST    2
#define NOBODY  255
#define LINE(d) ((d) == DEPTH - 1 -> LAST : me / 2)
#define BIT     (1 << me)

typedef List { byte who[CALLERS] = NOBODY };
typedef Line {
    List gate;
    List bench;
    byte slot[SLOTS] = NOBODY;
    byte limit = SLOTS;
    /* For the checks alone: the weight admitted, who stands in the line, and who did when each caller came. */
    byte admitted;
    byte standing;
    byte ahead[CALLERS]
};
Line line[3];
byte revision;
/* The limit key that each caller holds in the last line, or 0. */
byte limit_key[CALLERS];
byte finished;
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

/* Leaves every line from that depth on. */
inline stand_down(from) {
    for (lvl : from .. DEPTH - 1) {
        remove(line[LINE(lvl)].gate);
        remove(line[LINE(lvl)].bench);
        line[LINE(lvl)].standing = line[LINE(lvl)].standing & ~BIT;
        for (nth : 0 .. CALLERS - 1) { line[LINE(lvl)].ahead[nth] = (nth == me -> 0 : line[LINE(lvl)].ahead[nth] & ~BIT) }
    };
    places = (places < from -> places : from)
}

#define CAPACITY (LINE(depth) == LAST -> limit : SLOTS)
#define USABLE(s) (s < CAPACITY && (line[LINE(depth)].slot[s] == NOBODY || line[LINE(depth)].slot[s] == me))
#define OTHERS(s) (line[LAST].slot[s] != NOBODY && line[LAST].slot[s] != me)
#define EARLIER_HOLDER (limit_key[0] > limit || limit_key[1] > limit || limit_key[2] > limit)
#define FITS (LINE(depth) != LAST || !EARLIER_HOLDER || OTHERS(0) + OTHERS(1) + weight <= limit)

/* _gather(). It sets ok. The slots are tried in one step and counted in another. */
inline gather() {
    d_step {
        lvl = 0;
        for (nth : 0 .. SLOTS - 1) { if :: lvl < weight && USABLE(nth) -> line[LINE(depth)].slot[nth] = me; lvl++ :: else fi };
        ok = lvl == weight;
        limit_key[me] = (ok && LINE(depth) == LAST -> limit : limit_key[me])
    };
    ok = ok && (FITS || BROKEN == 1)
}

/* _confirm(): the second look at the rules. */
inline confirm() {
    skip;
    d_step {
        ok = seen == revision || BROKEN == 2;
        if
        :: ok ->
            for (lvl : 0 .. DEPTH - 1) {
                line[LINE(lvl)].admitted = line[LINE(lvl)].admitted + weight;
                assert(line[LINE(lvl)].admitted <= line[LINE(lvl)].limit);
                assert(line[LINE(lvl)].ahead[me] == 0)
            }
        :: else
        fi
    }
}

inline read_rules() { seen = revision; limit = line[LAST].limit }

active [CALLERS] proctype caller() {
    byte me = _pid, weight = (_pid == HEAVY -> 2 : 1), seen, limit, depth, places;
    bool ok, may_sit = true;
#define may_leave (me == LEAVER)

    /* _take(), by a newcomer. */
    d_step {
        read_rules();
        for (lvl : 0 .. DEPTH - 1) { line[LINE(lvl)].ahead[me] = line[LINE(lvl)].standing };
        skip
    };
    for (depth : 0 .. DEPTH - 1) {
        if :: line[LINE(depth)].gate.who[0] != NOBODY -> goto arrive :: else fi;
        if :: line[LINE(depth)].bench.who[0] != NOBODY && BROKEN != 3 -> goto arrive :: else fi
    };
    for (depth : 0 .. DEPTH - 1) {
        gather();
        if :: !ok -> goto arrive :: else fi
    };
    confirm();
    if :: ok -> goto work :: else fi;
arrive:
    skip;
    d_step { drop_slots(); stand_down(0) };

    /* _walk() */
walk:
    depth = 0;
    for (depth : 0 .. DEPTH - 1) {
        if
        :: depth >= places ->
            d_step {
                append(line[LINE(depth)].gate);
                line[LINE(depth)].ahead[me] = line[LINE(depth)].standing;
                line[LINE(depth)].standing = line[LINE(depth)].standing | BIT
            };
            if :: line[LINE(depth)].gate.who[0] == me :: may_leave -> goto leave fi
        :: else
        fi;
        /* _look(). A head looks again only when that may help, so that one who is stuck shows as a deadlock. */
#define MAY_LOOK (depth < places || line[LINE(depth)].bench.who[0] == NOBODY || BROKEN == 4)
#define WORTH_A_LOOK (USABLE(0) + USABLE(1) >= weight && FITS)
        do
        :: if :: MAY_LOOK -> gather() :: else -> ok = false fi;
           if
           :: ok -> break
           :: !ok && depth + 1 < places -> goto sit
           :: !ok && depth + 1 >= places ->
               if
               :: MAY_LOOK && WORTH_A_LOOK
               :: seen != revision -> goto sit
               :: may_sit -> may_sit = false; goto sit
               :: may_leave -> goto leave
               fi
           fi
        od
    };
    confirm();
    if :: ok -> goto admitted :: else -> depth = DEPTH - 1 fi;

    /* _sit(): the places first, and only then the gates and the slots go. */
sit:
    if
    :: BROKEN == 5 -> d_step { for (lvl : 0 .. DEPTH - 1) { remove(line[LINE(lvl)].gate) }; skip }
    :: else
    fi;
    do :: d_step { places <= depth -> append(line[LINE(places)].bench); places++ } :: else -> break od;
    skip;
    d_step { for (lvl : 0 .. DEPTH - 1) { remove(line[LINE(lvl)].gate) }; skip };
    d_step { drop_slots(); depth++; stand_down(depth) };
    if :: line[LINE(places - 1)].bench.who[0] == me :: may_leave -> goto leave fi;
    d_step { read_rules() };
    goto walk;

admitted:
    skip;
    d_step { stand_down(0) };
work:
    skip;
    d_step { for (lvl : 0 .. DEPTH - 1) { line[LINE(lvl)].admitted = line[LINE(lvl)].admitted - weight }; skip };
leave:
    skip;
    d_step { drop_slots(); stand_down(0); finished++; weight = 0; seen = 0; limit = 0; depth = 0; ok = false; may_sit = false }
}

active proctype administrator() {
    if :: d_step { CHANGES > 0 -> line[LAST].limit = 1; revision++ } :: else fi;
    if :: d_step { CHANGES > 1 -> line[LAST].limit = SLOTS; revision++ } :: else fi;
    skip;
    d_step {
        finished == CALLERS;
        for (lvl : 0 .. 2) {
            assert(line[lvl].gate.who[0] == NOBODY && line[lvl].bench.who[0] == NOBODY && line[lvl].slot[0] == NOBODY && line[lvl].slot[1] == NOBODY)
        };
        skip
    }
}
