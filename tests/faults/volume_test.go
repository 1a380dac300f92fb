package faults_test

import (
	"context"
	"crypto/rand"
	"fmt"
	mathrand "math/rand/v2"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/batch"
)

// These clients save round trips, and no check.

func soaking() bool { return *admissions > 1 || *messages > 1 }

// volumes multiply the messages that are sent in bulk and the visits in a rush, for as long as a soak lacks some. A short run
// spends its processors on the faults instead.
func volumes(checked totals) map[string]int {
	volumes := map[string]int{}
	if *messages > 1 && checked.sum("messages") < *messages {
		volumes["bulk"] = 20
	}
	if soaking() && checked.sum("admissions") < *admissions {
		volumes["rush"] = 200
	}
	return volumes
}

// lacksOnlyAdmissions says that the other clients pause between their calls, to leave the processors to those that rush.
func (w *world) lacksOnlyAdmissions() bool { return w.volumes["rush"] > 0 && w.volumes["bulk"] == 0 }

// Each visit is a transaction of its own. The last is heavy, so that the others must sometimes wait.
const setUpRush = `
	CREATE PROCEDURE rush(visits integer, INOUT times timestamptz[] DEFAULT '{}') LANGUAGE plpgsql AS $$
	BEGIN
		FOR n IN 1 .. visits LOOP
			times := times || clock_timestamp();
			IF n < visits THEN
				PERFORM slot_acquire();
			ELSE
				PERFORM slot_acquire(weight => 2);
			END IF;
			times := times || (SELECT ARRAY[s."from", s."to"] FROM stay((n % 100 = 1)::integer) s);
			COMMIT;
		END LOOP;
	END $$`

func (c client) rush(ctx context.Context, random *mathrand.Rand) error {
	var times []time.Time
	if err := c.pool.QueryRow(context.WithoutCancel(ctx), "CALL rush($1)", 5*c.spec.Volume).Scan(&times); err != nil {
		return err
	}
	var visits []visit
	for t := range slices.Chunk(times, 3) {
		visits = append(visits, visit{span: span{t[1], t[2]}, Asked: t[0], Weight: 1})
	}
	visits[len(visits)-1].Weight = 2
	report(event{Visits: visits})
	time.Sleep(time.Duration(random.IntN(150)/c.spec.Volume) * time.Millisecond) // Leaves the others a processor.
	return nil
}

// sendInBulk is a producer and a consumer in plain SQL.
func (c client) sendInBulk(ctx context.Context, random *mathrand.Rand) error {
	ctx, asked := context.WithoutCancel(ctx), time.Now()
	prefix, payloads := rand.Text()[:12], make([]string, 25*c.spec.Volume)
	for i := range payloads {
		payloads[i] = fmt.Sprint(prefix, i)
	}
	err := pgx.BeginFunc(ctx, c.pool, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, "SELECT slot_acquire()"); err != nil {
			return err
		}
		return stay(ctx, tx, random, asked, 1)
	})
	if err == nil {
		err = batch.EnqueueMany(ctx, c.pool, "bulk", payloads, 0)
	}
	if err != nil {
		return err
	}
	report(event{Sent: payloads})
	time.Sleep(time.Duration(random.IntN(40)) * time.Millisecond)
	return consumeBulk(ctx, c.pool)
}

// consumeBulk receives batches until none is ready.
func consumeBulk(ctx context.Context, db pgslots.Querier) error {
	for {
		var id *int64
		var payloads []string
		rows, _ := db.Query(ctx, "SELECT min(batch_id), array_agg(payload) FROM pgslots.batch_claim('bulk', destinations => '{bulk}')")
		if _, err := pgx.ForEachRow(rows, []any{&id, &payloads}, func() error { return nil }); err != nil || id == nil {
			return err
		}
		rows, _ = db.Query(ctx, "WITH kept AS (INSERT INTO received SELECT unnest($2::text[])) SELECT pgslots.batch_ack($1)", id, payloads)
		if _, err := pgx.CollectOneRow(rows, pgx.RowTo[int]); err != nil {
			return err
		}
	}
}
