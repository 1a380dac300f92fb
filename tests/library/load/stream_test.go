package load_test

import (
	"context"
	"fmt"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"pgregory.net/rapid"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/budget"
	"github.com/pgslots/pgslots/pgslots/load"
)

func init() { h.SeedProperties(40) }

func TestAStreamNeverDecodesMoreThanItsBudgetAhead(t *testing.T) {
	t.Parallel()
	pool := h.Pool(t, h.Route(t, h.NewDB(t).DSN), 3)
	const maxBytes = 64 << 10
	rapid.Check(t, func(t *rapid.T) {
		// Long runs of small rows teach the pager a page length that the large ones then break.
		size := rapid.OneOf(rapid.IntRange(0, 30), rapid.IntRange(0, 30), rapid.IntRange(0, maxBytes/5))
		var own, below []int
		for range rapid.IntRange(0, 6).Draw(t, "runs") {
			ownSize, belowSize := size.Draw(t, "root"), size.Draw(t, "child")
			for range rapid.IntRange(1, 60).Draw(t, "length") {
				own, below = append(own, ownSize), append(below, belowSize)
			}
		}
		var rootBytes atomic.Int64
		scanRoot := func(row pgx.CollectableRow) (item, error) {
			root, err := pgx.RowToStructByNameLax[item](row)
			if rootBytes.Add(int64(len(root.Body))) > maxBytes {
				return root, fmt.Errorf("root %d is over the budget", root.ID)
			}
			return root, err
		}
		var childBytes atomic.Int64
		sized := func(name string) load.Relation[item] {
			rows := load.Query[item]("SELECT parent, repeat('y', ($2::integer[])[parent]) AS body FROM unnest($1::integer[]) parent").WithArgs(below)
			return load.Many(name, rows, itemID, func(i *item) *int64 { return &i.Parent }, func(parent *item, rows []item) {
				parent.Value += int64(len(rows[0].Body))
				if held := childBytes.Add(int64(len(rows[0].Body))) + rootBytes.Load(); held > maxBytes {
					t.Errorf("%d bytes are held", held)
				}
			})
		}
		plan := load.Query("SELECT id, repeat('x', size) AS body FROM unnest($1::integer[]) WITH ORDINALITY r (size, id) ORDER BY id",
			sized("a"), sized("b")).WithArgs(own).WithScan(scanRoot)

		count := 0
		for root, err := range load.Stream(context.Background(), load.Snapshot(pool), plan, load.Options{MaxBytes: maxBytes}) {
			h.Check(t, err)
			h.Equal(t, "root", [3]int{int(root.ID), len(root.Body), int(root.Value)}, [3]int{count + 1, own[count], 2 * below[count]})
			rootBytes.Add(-int64(len(root.Body)))
			childBytes.Add(-root.Value)
			count++
		}
		h.Equal(t, "roots", count, len(own))
	})
}

type meteredConn struct {
	net.Conn
	received *atomic.Int64
}

func (c meteredConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.received.Add(int64(n))
	return n, err
}

func TestAValueAboveTheBudgetIsNeverSent(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	var received atomic.Int64
	pool := h.Pool(t, db.DSN, 2, func(config *pgxpool.Config) {
		config.ConnConfig.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, address)
			return meteredConn{conn, &received}, err
		}
	})
	const body = "repeat('x', CASE id WHEN 3 THEN 20000000 ELSE 10 END) AS body"
	for path, plan := range map[string]load.Plan[item]{
		load.RootPath: load.Query[item]("SELECT id, " + body + " FROM generate_series(1, 5) id"),
		"huge":        load.Query("SELECT generate_series(1, 5) AS id", child("huge", "SELECT id AS parent, "+body+" FROM unnest($1::bigint[]) id")),
	} {
		_, err := collect(load.Stream(t.Context(), load.Snapshot(pool), plan, load.Options{MaxBytes: 1 << 20}))
		h.ErrorIs(t, err, load.ErrTooLarge)
		wantPath(t, err, path)
	}
	if received.Load() > 1<<20 {
		t.Fatalf("received %d bytes", received.Load())
	}
	allReturned(db, pool)
}

var manyPages = load.Query("SELECT generate_series(1, 5000) AS id", child("a", "SELECT unnest($1::bigint[]) AS parent"), child("b", "SELECT unnest($1::bigint[]) AS parent"))

func TestHoweverAStreamEndsEverythingReturns(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	pool := h.Pool(t, db.LimitedRole(2).DSN, 2)
	shared := budget.New(1 << 16)
	stuck := func() { db.AwaitCounts(0, 0) }
	for name, c := range map[string]struct {
		maxStall time.Duration
		consume  func(cancel func()) (more bool)
		want     error
	}{
		"drained":   {0, func(func()) bool { return true }, nil},
		"break":     {0, func(func()) bool { return false }, nil},
		"panic":     {0, func(func()) bool { panic("consumer") }, nil},
		"cancelled": {0, func(cancel func()) bool { cancel(); stuck(); return true }, context.Canceled},
		"stalled":   {50 * time.Millisecond, func(func()) bool { stuck(); return true }, load.ErrStalled},
	} {
		var last error
		func() {
			defer func() { h.Equal(t, "panicked", recover() != nil, name == "panic") }()
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			for _, err := range load.Stream(ctx, load.Snapshot(pool), manyPages, load.Options{Budget: shared, MaxStall: c.maxStall}) {
				if last = err; err != nil {
					return
				}
				h.Equal(t, "bytes held", shared.Stats().Used, 1<<15)
				if !c.consume(cancel) {
					return
				}
			}
		}()
		h.ErrorIs(t, last, c.want)
		h.Equal(t, name+": bytes held", shared.Stats().Used, 0)
		allReturned(db, pool)
	}
}

func TestAStreamReservesBytesBeforeASlotOrAConnection(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	pool := h.Pool(t, db.LimitedRole(1).DSN, 2)
	shared := budget.New(1 << 20)
	held, err := shared.TryReserve(1)
	h.Check(t, err)
	pending := start(t.Context(), loaders[item]()["stream"], load.Snapshot(pool), manyPages, load.Options{Budget: shared, MaxBytes: 1 << 20})
	h.Await(t, "waiting for bytes", 1, func() int { return shared.Stats().Waiting })
	allReturned(db, pool)
	held.Release()
	h.Equal(t, "roots", len(finished(t, pending)), 5000)
}

func TestAStreamDecodesRootsAndChildrenAlike(t *testing.T) {
	t.Parallel()
	type day struct {
		At    time.Time
		Match *day `db:"-"`
	}
	at := func(d *day) *time.Time { return &d.At }
	plan := load.Query("SELECT now() AS at",
		load.One("match", load.Query[day]("SELECT unnest($1::timestamptz[]) AS at"), at, at, func(d, match *day) { d.Match = match }))
	// pgx reads a time in this style only in the binary format.
	session := h.NewDB(t).Admin.Exec("SET datestyle = 'SQL, DMY'")
	for _, run := range loaders[day]() {
		got, err := run(t.Context(), load.Conn(session.Conn), plan, load.Options{})
		h.Check(t, err)
		h.Equal(t, "the match", got[0].Match.At, got[0].At)
	}
	h.Expect(session, 0, "SELECT count(*) FROM pg_prepared_statements WHERE statement LIKE 'FETCH%'")
}
