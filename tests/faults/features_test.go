package faults_test

import (
	"context"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/schema"
)

const setUpWide = `SELECT pgslots.set_role_limit('wide', 2), pgslots.configure_queue('wide', '{"server_wide": true}')`

// A statement that the proxy lets pass has no slot, and so is no visit.
const setUpMixed = `
	SELECT pgslots.set_role_limit('mixed', 2), pgslots.configure_queue('mixed', '{"slower_than": "20ms"}');
	CREATE FUNCTION report(ms integer) RETURNS TABLE ("from" timestamptz, "to" timestamptz) LANGUAGE plpgsql AS $$
	DECLARE
		stayed record := stay(ms);
	BEGIN
		RETURN QUERY SELECT stayed."from", stayed."to" WHERE pgslots.current_queue() IS NOT NULL;
	END $$`

// startMixedAndWide starts the clients of a queue with slower_than, and those of a server-wide one in two databases.
func (w *world) startMixedAndWide() {
	w.admin.Exec(setUpMixed).Exec(setUpWide).Exec("CREATE DATABASE elsewhere")
	dsn := strings.Replace(w.server.DSN(), "/postgres?", "/elsewhere?", 1)
	_, err := schema.Migrate(w.t.Context(), h.Config(w.t, dsn))
	h.Check(w.t, err)
	h.Check(w.t, h.Connect(w.t, dsn).Exec(setUpWork).Exec(setUpWide).Conn.Close(w.t.Context()))

	elsewhere := w.spec("wide elsewhere", "server", "")
	elsewhere.DSN += " dbname=elsewhere"
	w.clients = append(w.clients, w.start(w.spec("mixed", "proxy0", "")), w.start(w.spec("wide", "server", "")), w.start(elsewhere))
}

func (c client) callQuickAndSlow(ctx context.Context, random *rand.Rand) error {
	ctx = context.WithoutCancel(ctx)
	if _, err := c.pool.Exec(ctx, "SELECT amount FROM orders WHERE id = 7"); err != nil {
		return err
	}
	asked := time.Now()
	rows, _ := c.pool.Query(ctx, "SELECT * FROM report($1)", 40+random.IntN(40))
	admitted, err := pgx.CollectRows(rows, pgx.RowToStructByPos[span])
	for _, stayed := range admitted {
		report(event{Visits: []visit{{span: stayed, Asked: asked, Weight: 1}}})
	}
	return err
}

func (c client) callServerWide(ctx context.Context, random *rand.Rand) error {
	ctx, asked := context.WithoutCancel(ctx), time.Now()
	return pgslots.BeginFunc(ctx, c.pool, pgslots.Options{}, func(tx pgx.Tx) error { return stayFor(ctx, tx, 20+random.IntN(40), asked, 1) })
}

// pileUp has a schema change wait for a long reader of the table that all work reads. Only the guard can end that.
func (w *world) pileUp() {
	guard := h.Start(w.t, h.CLI(w.t, nil, "guard", "--after", "200ms", "--dsn", w.server.DSN()))
	reader, migrator := h.Connect(w.t, w.server.DSN()).Exec("BEGIN; TABLE orders"), h.Connect(w.t, w.server.DSN())
	migrator.Fails(cancelled, "ALTER TABLE orders ADD COLUMN note text")
	h.Check(w.t, guard.Kill())
	guard.ExitCode()
	h.Check(w.t, reader.Conn.Close(w.t.Context()))
	h.Check(w.t, migrator.Conn.Close(w.t.Context()))
}
