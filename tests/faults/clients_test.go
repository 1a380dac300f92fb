package faults_test

import (
	"bufio"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"log/slog"
	mathrand "math/rand/v2"
	"os"
	"strconv"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/batch"
	"github.com/pgslots/pgslots/pgslots/load"
)

// clientVariable makes the test binary a client, which can then be killed.
const clientVariable = "PGSLOTS_FAULTS_CLIENT"

type clientSpec struct {
	Kind, DSN, Key string
	// PortFile says where the server or the proxy is now.
	PortFile string
	Seed     uint64
	Volume   int
	AtEase   bool
}

func (s clientSpec) port() uint16 {
	text, err := os.ReadFile(s.PortFile)
	must(err)
	port, err := strconv.ParseUint(string(text), 10, 16)
	must(err)
	return uint16(port)
}

// event is a line of a client's output. One of its fields is set.
type event struct {
	Visits []visit
	// Sent are messages whose commit was acknowledged.
	Sent    []string
	Failure *failure
	Resting bool
}

// client repeats one kind of work. When it is told to rest, it leaves its connections open.
type client struct {
	spec clientSpec
	pool *pgxpool.Pool
	line *pgslots.Line
	// turnLine gives turns, and calls says when the present turn can have been asked for.
	turnLine *pgslots.Line
	calls    *calls
}

type step func(c client, ctx context.Context, random *mathrand.Rand) error

var kinds = map[string]struct {
	// queue follows the bindings in the set-up.
	role, queue string
	goroutines  int
	step        step
}{
	"sql":         {"app", "app", 3, client.callSQL},
	"wrapper":     {"app", "app", 3, client.callWrapper},
	"Go turns":    {"app", "app", 3, client.callInTurn},
	"proxy":       {"app", "app", 2, client.callThroughProxy},
	"proxy turns": {"app", "app", 2, client.callThroughProxyInTurn},
	"load":        {"app", "jobs", 1, client.load},
	"worker":      {"app", "jobs", 1, client.work},
	"governor":    {"app", "", 1, client.govern},
	"crowd":       {"app", "jobs", 120, client.callInCrowd},
	"released":    {"early", "early", 3, client.callSQL},
	"bulk":        {"rush", "rush", 1, client.sendInBulk},
	"rush":        {"rush", "rush", 2, client.rush},

	"mixed":          {"mixed", "mixed", 4, client.callQuickAndSlow},
	"wide":           {"wide", "wide", 2, client.callServerWide},
	"wide elsewhere": {"wide", "wide elsewhere", 2, client.callServerWide},
}

func runClient(encoded string) {
	var spec clientSpec
	must(json.Unmarshal([]byte(encoded), &spec))
	config, err := pgxpool.ParseConfig(spec.DSN)
	must(err)
	config.MaxConns, config.ConnConfig.Fallbacks, config.ConnConfig.TLSConfig = int32(max(6, kinds[spec.Kind].goroutines)), nil, nil
	traceConnections(config)
	if spec.Kind == "crowd" {
		config.MaxConns *= 2                                         // The library's waiters get half.
		config.ConnConfig.RuntimeParams["pgslots._patience"] = "500" // So many, calling so often, would leave no processor.
	}
	config.ConnConfig.RuntimeParams["application_name"] = spec.Kind
	config.ConnConfig.RuntimeParams["pgslots.key"] = spec.Key
	config.BeforeConnect = func(_ context.Context, conn *pgx.ConnConfig) error {
		conn.Port = spec.port()
		return nil
	}
	pool, err := pgxpool.NewWithConfig(context.Background(), config)
	must(err)

	c := client{spec: spec, pool: pool, line: pgslots.NewLineWith(pgslots.LineConfig{Front: 2}), turnLine: pgslots.NewLineWith(pgslots.LineConfig{Turn: turnLength}), calls: new(calls)}
	working, rest := context.WithCancel(context.Background())
	var goroutines sync.WaitGroup
	var pace pace
	pace.easy.Store(spec.AtEase)
	for i := range kinds[spec.Kind].goroutines {
		random := mathrand.New(mathrand.NewPCG(spec.Seed, uint64(i)))
		goroutines.Go(func() {
			for ; working.Err() == nil; pace.betweenCalls() {
				if failed := attempt(working, func(ctx context.Context) error { return kinds[spec.Kind].step(c, ctx, random) }); failed != nil {
					report(event{Failure: failed})
					time.Sleep(10 * time.Millisecond) // Spares a server that is starting.
				}
			}
		})
	}
	input := bufio.NewScanner(os.Stdin)
	for input.Text() != orderRest {
		if !input.Scan() {
			os.Exit(1) // The test has gone.
		}
		pace.easy.Store(input.Text() == orderEase)
	}
	rest()
	goroutines.Wait()
	report(event{Resting: true})
	input.Scan()
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func report(e event) { must(json.NewEncoder(os.Stdout).Encode(e)) }

var errTorn = errors.New("a load's lanes saw different snapshots")

// errOwnTimeout is a timeout that the client asked for. The queue has no timeout, so any other is a wrong answer.
var errOwnTimeout = errors.New("the caller's own timeout")

// stay reads a table and spends a few milliseconds in the server, and reports when by the server's clock.
func stay(ctx context.Context, db pgslots.Querier, random *mathrand.Rand, asked time.Time, weight int) error {
	return stayFor(ctx, db, random.IntN(5), asked, weight)
}

func stayFor(ctx context.Context, db pgslots.Querier, milliseconds int, asked time.Time, weight int) error {
	rows, _ := db.Query(context.WithoutCancel(ctx), "SELECT * FROM stay($1)", milliseconds)
	stayed, err := pgx.CollectOneRow(rows, pgx.RowToStructByPos[span])
	if err == nil {
		report(event{Visits: []visit{{span: stayed, Asked: asked, Weight: weight}}})
	}
	return err
}

func (c client) callSQL(ctx context.Context, random *mathrand.Rand) error {
	ctx, asked, weight := context.WithoutCancel(ctx), time.Now(), 1+random.IntN(4)/3
	message := rand.Text()
	err := pgx.BeginFunc(ctx, c.pool, func(tx pgx.Tx) error {
		prefix := []string{"", "SELECT pgslots.prepare_wait(); "}[random.IntN(2)]
		if _, err := tx.Exec(ctx, fmt.Sprintf("%sSELECT slot_acquire(weight => %d)", prefix, weight)); err != nil {
			return err
		}
		if _, err := batch.Enqueue(ctx, tx, "events", message, 0); err != nil {
			return err
		}
		return stay(ctx, tx, random, asked, weight)
	})
	if err == nil {
		report(event{Sent: []string{message}})
	}
	return err
}

func (c client) callWrapper(ctx context.Context, random *mathrand.Rand) error {
	ctx, asked := context.WithoutCancel(ctx), time.Now()
	opts := pgslots.Options{
		Line:      []*pgslots.Line{nil, c.line}[random.IntN(2)],
		Timeout:   []time.Duration{0, 0, 0, 10 * time.Millisecond}[random.IntN(4)],
		TxOptions: pgx.TxOptions{IsoLevel: []pgx.TxIsoLevel{"", pgx.RepeatableRead}[random.IntN(2)]},
	}
	err := pgslots.BeginFunc(ctx, c.pool, opts, func(tx pgx.Tx) error { return stay(ctx, tx, random, asked, 1) })
	if opts.Timeout > 0 && errors.Is(err, pgslots.ErrTimeout) {
		return errOwnTimeout
	}
	return err
}

func (c client) callInCrowd(ctx context.Context, random *mathrand.Rand) error {
	if random.IntN(2) == 0 {
		return c.callSQL(ctx, random)
	}
	ctx, asked := context.WithoutCancel(ctx), time.Now()
	return pgslots.BeginFunc(ctx, c.pool, pgslots.Options{}, func(tx pgx.Tx) error { return stay(ctx, tx, random, asked, 1) })
}

func (c client) callThroughProxy(ctx context.Context, random *mathrand.Rand) error {
	return c.callPlainly(context.WithoutCancel(ctx), random, time.Now())
}

func (c client) callPlainly(ctx context.Context, random *mathrand.Rand, asked time.Time) error {
	if random.IntN(2) == 0 {
		return stay(ctx, c.pool, random, asked, 1)
	}
	return pgx.BeginFunc(ctx, c.pool, func(tx pgx.Tx) error {
		// This is no work, so under --only-work the transaction is open before it waits.
		if _, err := tx.Exec(ctx, []string{"SELECT 1", "SET LOCAL work_mem = '5MB'"}[random.IntN(2)]); err != nil {
			return err
		}
		return stay(ctx, tx, random, asked, 1)
	})
}

// load counts each lane's query as a holder of its own.
func (c client) load(ctx context.Context, _ *mathrand.Rand) error {
	type lane struct {
		ID       int
		From, To time.Time
		Snapshot string
	}
	type root struct{ ID int }
	asked := time.Now()
	var mu sync.Mutex
	var lanes []lane
	child := load.Many("lane", load.Query[lane](`SELECT id, s."from", s."to", pg_current_snapshot()::text AS snapshot FROM unnest($1::integer[]) id, stay(3) s`),
		func(r *root) *int { return &r.ID }, func(l *lane) *int { return &l.ID },
		func(_ *root, found []lane) {
			mu.Lock()
			defer mu.Unlock()
			lanes = append(lanes, found...)
		})
	_, err := load.All(context.WithoutCancel(ctx), load.Snapshot(c.pool), load.Query("SELECT 1 AS id", child, child), load.Options{Lanes: 2})
	if err != nil {
		return err
	}
	if len(lanes) != 2 || lanes[0].Snapshot != lanes[1].Snapshot {
		return errTorn
	}
	for _, l := range lanes {
		report(event{Visits: []visit{{span: span{l.From, l.To}, Asked: asked, Weight: 1}}})
	}
	return nil
}

func (c client) work(ctx context.Context, random *mathrand.Rand) error {
	asked := time.Now() // The worker asks some time after its previous batch.
	handler := batch.ExactlyOnce(func(ctx context.Context, tx pgx.Tx, b batch.Batch) error {
		defer func() { asked = time.Now() }()
		var messages []string
		for _, m := range b.Messages {
			messages = append(messages, m.Payload)
		}
		if _, err := tx.Exec(ctx, "INSERT INTO received SELECT unnest($1::text[])", messages); err != nil {
			return err
		}
		return stay(ctx, tx, random, asked, 1)
	})
	return batch.Work(ctx, c.pool, batch.Config{
		Handlers: map[string]batch.Handler{"events": handler}, Slots: &pgslots.Options{},
		PollInterval: 20 * time.Millisecond, ProbeInterval: 20 * time.Millisecond, Logger: slog.New(slog.DiscardHandler),
	})
}
