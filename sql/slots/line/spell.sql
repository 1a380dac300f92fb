-- A spell is a stretch of waiting in one subtransaction. It walks the route: in each line it waits for its turn, and then for
-- room. It ends in an admission, or with the waiter on the bench. Its end wakes whoever sits behind.

-- Whether a waiter must end its spell, to look at the clock, the rules or the alarm. It answers an alarm ten times a second at most.
CREATE OR REPLACE FUNCTION pgslots._must_stop(until double precision, version text, heard bigint) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN coalesce(pgslots._now() >= until, false) OR NOT pgslots._is_current(version)
    OR NOT pgslots._nobody_excludes(pgslots._alarm(0)) AND pgslots._now() > heard + 100;

-- Where nothing can be blocked on, a waiter sleeps between looks: for a twentieth of the time so far, from 1 ms to 100 ms, or in
-- a crowd for a quarter, up to a second. It is longer where a look at every slot is itself costly. pg_sleep() rounds up to a millisecond.
CREATE OR REPLACE FUNCTION pgslots._pause(so_far bigint, time_left double precision, slots integer, in_a_crowd boolean) RETURNS double precision
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (least(CASE WHEN in_a_crowd THEN least(so_far / 4, 999) ELSE least(so_far / 20, 99) END, time_left) + slots / 100 + 0.5::float8) / 1000;
END
$$;

-- Waits until nobody sits ahead of that place, and says so, or says that the spell must end.
CREATE OR REPLACE FUNCTION pgslots._await_turn(place bigint, until double precision, version text, heard bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    ahead      integer;
    ahead_key  bigint;
    present    boolean;
    away_since bigint;
BEGIN
    LOOP
        EXIT WHEN pgslots._should_close_up(place);
        ahead := pgslots._number_before(pgslots._line_of(place), pgslots._number_of(place), false);
        ahead_key := pgslots._key('place', pgslots._line_of(place), ahead);
        -- Before the next test, so that whatever the one ahead has learnt is learnt here too.
        present := pgslots._is_present(ahead_key);
        IF ahead = 0 OR pgslots._must_stop(until, version, heard) THEN
            RETURN ahead = 0;
        ELSIF present THEN
            away_since := NULL;
            BEGIN
                PERFORM pgslots._await(ahead_key, false, pgslots._time_until(until));
                RAISE SQLSTATE 'PS000';
            EXCEPTION WHEN SQLSTATE 'PS000' OR lock_not_available THEN
                NULL;
            END;
        ELSE
            away_since := coalesce(away_since, pgslots._now() - 200);
            PERFORM pg_sleep(pgslots._pause(pgslots._now() - away_since, until - pgslots._now(), 0, false));
        END IF;
    END LOOP;
    RETURN false;
END
$$;

-- The loop of the first in line. It ends with 'room', with 'stop', with 'alarm' if the watch has found someone, or with 'back' if it
-- should wait in its key's line instead.
CREATE OR REPLACE FUNCTION pgslots._await_room(waiter pgslots._ticket, route pgslots._route, line pgslots._line, until double precision, version text)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    look    pgslots._look;
    moment  bigint;
    earlier bigint;
BEGIN
    LOOP
        IF line.depth = 0 THEN
            look := pgslots._look_for_share(look, waiter, route);
        ELSIF pgslots._has_room(line, waiter.weight) THEN
            IF pgslots._is_server_wide(pgslots._published(), line.id) IS NOT true THEN
                RETURN 'room';
            END IF;
            look := pgslots._look_at_the_server(look, line, waiter.weight);
        ELSIF moment IS NULL AND line.depth = 1 AND pgslots._seniority(waiter) IS NOT NULL AND pgslots._taken_slots(route.lines[1], NULL) <> '{}' THEN
            RETURN 'back';
        END IF;
        EXIT WHEN look.outcome IS NOT NULL;
        moment := pgslots._now();
        -- The first few looks are for a slot alone, since most waits end with them.
        IF moment > waiter.first_since + 5 THEN
            IF waiter.keys IS NOT NULL AND pgslots._watch(coalesce(earlier, waiter.first_since), waiter.heard) THEN
                RETURN 'alarm';
            ELSIF pgslots._must_stop(until, version, waiter.heard) THEN
                RETURN 'stop';
            END IF;
            -- The watch takes a tenth of the time at most, however many locks the server has, and less where many databases keep one.
            earlier := greatest(earlier, moment + 10 * coalesce(look.distance, 1) * (pgslots._now() - moment));
        END IF;
        PERFORM pg_sleep(pgslots._pause(moment - waiter.first_since, until - moment, line.capacity, look.keen IS false AND NOT pgslots._anyone_gives_way()));
    END LOOP;
    RETURN look.outcome;
END
$$;

-- The waiter's places after a spell that ended at that depth. It gets one in each line whose gate it holds, so places are in
-- the gates' order. It keeps none in a later line, where it would only hold others up.
CREATE OR REPLACE FUNCTION pgslots._sit(places bigint[], route pgslots._route, gates integer[], depth integer) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    line  pgslots._line;
    place bigint;
BEGIN
    FOREACH line IN ARRAY coalesce(route.lines, '{}') LOOP
        place := places[line.depth + 1];
        place := CASE WHEN line.depth > depth THEN 0
                      WHEN line.id = ANY (gates) THEN pgslots._take_place(line.id, 65536)
                      WHEN pgslots._should_close_up(place) THEN pgslots._take_place(line.id, pgslots._number_of(place))
                      ELSE place END;
        IF place IS NULL THEN
            PERFORM pgslots._refuse(route, 'max_waiting', NULL, format('%s has no place left', pgslots._describe(route, line)), 'Try again later.');
        END IF;
        places[line.depth + 1] := place;
    END LOOP;
    RETURN places;
END
$$;

-- Returns the waiter, admitted or seated. All that a spell locks goes with its subtransaction, apart from what the keeper takes over.
CREATE OR REPLACE FUNCTION pgslots._spell_of_waiting(waiter pgslots._ticket, route pgslots._route, version text, until double precision)
RETURNS pgslots._ticket LANGUAGE plpgsql SET lock_timeout = 0 AS $$
DECLARE
    keeper  refcursor := pgslots._new_keeper();
    line    pgslots._line;
    gates   integer[];
    outcome text;
BEGIN
    BEGIN
        IF waiter.keys IS NULL THEN
            waiter.seats := pgslots._take_seats(route);
            PERFORM pgslots._lock_shared(pgslots._waiting_marks(pgslots._published(), route, waiter.weight, waiter.arrived));
        ELSE
            -- It takes its locks over from their owner, and becomes present. It gives up a place in a former parent.
            IF pgslots._line_of(waiter.places[3]) <> (route.lines[cardinality(route.lines)]).id THEN
                waiter.places[3] := 0;
            END IF;
            PERFORM pgslots._lock_shared(pgslots._sitting_keys(waiter, route)), pg_advisory_xact_lock(nullif(waiter.places[1], 0)),
                    pg_advisory_xact_lock(nullif(waiter.places[2], 0)), pg_advisory_xact_lock(nullif(waiter.places[3], 0)), pgslots._unlock(waiter);
        END IF;

        FOREACH line IN ARRAY coalesce(route.lines, '{}') LOOP
            IF 0 = ALL (waiter.places[line.depth + 1:]) THEN
                -- Only those who sit keep the watch, and hear the alarm.
                until := least(until, pgslots._now() + CASE WHEN pgslots._gives_way() THEN 20 ELSE pgslots._patience() END);
                -- In the first line those ahead came earlier, so the queue's timeout is for the first of them to watch.
                PERFORM pgslots._await(line.gate, true, pgslots._time_until(
                    waiter.arrived + least(waiter.timeout, CASE WHEN outcome IS NOT NULL THEN route.queue_timeout_ms END)));
                gates := gates || line.id;
                waiter.first_since := CASE WHEN pgslots._nobody_sits(line.id, line.bench) THEN pgslots._now() END;
                outcome := CASE WHEN waiter.first_since IS NULL THEN 'behind' ELSE pgslots._await_room(waiter, route, line, until, version) END;
            ELSIF 0 <> ANY (waiter.places[line.depth + 2:]) THEN
                -- It is past this line, or came before the queue had keys. It goes back only if it has no room here.
                outcome := CASE WHEN line <> ALL (pgslots._limits(route)) OR pgslots._has_room(line, waiter.weight) THEN 'room' ELSE 'stop' END;
            ELSIF pgslots._await_turn(waiter.places[line.depth + 1], until, version, waiter.heard) THEN
                waiter.first_since := coalesce(waiter.first_since, pgslots._now());
                IF pgslots._number_before(line.id, pgslots._number_of(waiter.places[line.depth + 1]), true) > 0 THEN
                    until := least(until, pgslots._now() + pgslots._patience()); -- It has passed one that may come back.
                END IF;
                outcome := pgslots._await_room(waiter, route, line, until, version);
            ELSE
                outcome := 'behind';
            END IF;
            EXIT WHEN outcome <> 'room';
        END LOOP;

        waiter.keys := CASE WHEN (outcome <> 'room') IS NOT TRUE
                            THEN pgslots._gather_all(route, version, waiter.weight, NULL, pgslots._seniority(waiter)) END;
        IF waiter.keys IS NULL THEN
            -- One that has got this far beyond its key's share would hold up the keys that hold nothing.
            IF route.key IS NOT NULL AND (outcome IN ('room', 'back')) IS TRUE
                    AND NOT pgslots._is_within_share(route, route.lines[2], waiter.weight, NULL, pgslots._seniority(waiter)) THEN
                line := route.lines[1];
            END IF;
            waiter.rank := CASE WHEN line.depth = 0 AND outcome <> 'behind'
                                THEN pgslots._rank_to_claim(waiter, route, cardinality(pgslots._taken_slots(line, NULL))) END;
            waiter.places := pgslots._sit(waiter.places, route, gates, line.depth);
            waiter.keys := pgslots._sitting_keys(waiter, route);
        ELSE
            waiter.places := NULL;
        END IF;
        PERFORM pgslots._set_keys(waiter.keys);
        MOVE keeper;
        RAISE SQLSTATE 'PS000';
    EXCEPTION
        WHEN SQLSTATE 'PS000' THEN
            IF waiter.places IS NULL THEN
                CLOSE keeper;
                RETURN waiter;
            END IF;
        WHEN lock_not_available THEN
            -- Its time ran out at a gate.
            waiter.keys := NULL;
            waiter.places := '{0,0,0}';
    END;

    waiter.of_session := false;
    waiter.keeper := CASE WHEN waiter.keys IS NOT NULL THEN keeper::text END;
    IF waiter.keys IS NULL THEN
        CLOSE keeper;
    ELSIF outcome = 'alarm' THEN
        waiter.accused := pgslots._sound_alarm();
        waiter.heard := pgslots._now();
    ELSIF NOT pgslots._nobody_excludes(pgslots._alarm(0)) THEN
        waiter.accused := waiter.accused OR NOT pgslots._nobody_excludes(pgslots._alarm(pg_backend_pid()));
        waiter.heard := pgslots._now();
    END IF;
    RETURN waiter;
END
$$;
