package load

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/pgslots/budget"
)

const (
	firstPageRoots = 1024
	mostPageRoots  = 16384
)

var cursorNumber atomic.Int64

// pager reads a plan's roots from a cursor, and loads their trees a page at a time.
type pager[T any] struct {
	plan     Plan[T]
	origins  origins
	runner   runner
	maxBytes int64
	cursor   string
	// unit is the bytes that one row of the cursor stands for.
	unit int64

	// roots are fetched and not yet on a page. They count against the permit of the page being loaded.
	roots      []T
	sizes      []int64
	rootBytes  int64
	exhausted  bool
	pageLength int
	// upcoming is the size of the next root once padding has announced it, and padding is how much of that was fetched.
	upcoming, padding int64
}

type page[T any] struct {
	roots []T
	last  bool
	// bytes is what the page and the roots fetched after it take.
	bytes int64
	// tooLarge is the path of the query at which the next root's tree did not fit.
	tooLarge string
}

func newPager[T any](plan Plan[T], r runner, maxBytes int64) *pager[T] {
	return &pager[T]{
		plan: plan, origins: plan.watchers.origins(plan, nil), runner: r, maxBytes: maxBytes, unit: max(maxBytes/8192, rowOverhead), pageLength: firstPageRoots,
		cursor: fmt.Sprint("pgslots_load_", cursorNumber.Add(1)),
	}
}

// statement is not left prepared, since no other load has this cursor.
func (p *pager[T]) statement(ctx context.Context, sql string, args []any, scan func(pgx.CollectableRow) error) error {
	return p.runner.run(ctx, []*query{{path: RootPath, sql: sql, args: args, scan: scan, once: true}})
}

func (p *pager[T]) declare(ctx context.Context) error {
	return p.statement(ctx, "DECLARE "+p.cursor+" NO SCROLL CURSOR FOR "+paddedSQL(p.plan.sql, p.unit), p.plan.args, nil)
}

func (p *pager[T]) closeCursor(ctx context.Context) error {
	return p.statement(ctx, "CLOSE "+p.cursor, nil, nil)
}

// next loads one page within the permit, and shrinks the permit to it.
func (p *pager[T]) next(ctx context.Context, permit *budget.Permit) (page[T], error) {
	allowance := permit.Bytes()
	if err := p.fetchRoots(ctx, allowance); err != nil {
		return page[T]{}, err
	}
	if len(p.roots) == 0 && !p.exhausted {
		return page[T]{tooLarge: RootPath}, nil
	}
	for length := min(p.pageLength, len(p.roots)); ; length = max(1, length/4) {
		t := tree{meter: new(meter)}
		t.meter.room.Store(allowance - p.rootBytes)
		roots := slices.Clone(p.roots[:length])
		err := t.load(ctx, p.runner, p.plan.startRelations("", roots, []origins{p.origins}, &t))
		if errors.Is(err, errNoRoom) {
			if p.pageLength = max(1, length/4); length == 1 {
				return page[T]{tooLarge: t.meter.overflow.Load().path}, nil
			}
			continue
		}
		if err == nil {
			err = p.runner.checkTables(ctx)
		}
		if err != nil {
			return page[T]{}, err
		}
		t.assemble()

		below := allowance - p.rootBytes - t.meter.room.Load()
		permit.Shrink(below + p.dropRoots(length))
		// Aim the descendants at a sixth of the budget, which leaves slack beside a quarter of roots in half of it.
		p.pageLength = int(max(1, min(p.maxBytes/6/(below/int64(max(length, 1))+1), 4*int64(p.pageLength), mostPageRoots)))
		return page[T]{roots: roots, last: p.exhausted && len(p.roots) == 0, bytes: permit.Bytes() + p.rootBytes}, nil
	}
}

func (p *pager[T]) dropRoots(count int) (bytes int64) {
	for _, size := range p.sizes[:count] {
		bytes += size
	}
	clear(p.roots[:count])
	p.roots, p.sizes, p.rootBytes = p.roots[count:], p.sizes[count:], p.rootBytes-bytes
	return bytes
}

// fetchRoots fills a quarter of the budget, or takes one larger root that the allowance has room for.
func (p *pager[T]) fetchRoots(ctx context.Context, allowance int64) error {
	for !p.exhausted && len(p.roots) < p.pageLength {
		count := (p.maxBytes/4-p.rootBytes)/p.unit - p.padding
		if rest := (p.upcoming+p.unit-1)/p.unit - p.padding; len(p.roots) == 0 && count < rest && p.upcoming <= allowance {
			count = rest
		}
		if count <= 0 || p.upcoming > allowance {
			return nil
		}
		var fetched int64
		err := p.statement(ctx, fmt.Sprintf("FETCH %d FROM %s", count, p.cursor), nil, func(row pgx.CollectableRow) error {
			fetched++
			return p.take(row)
		})
		if err != nil {
			return err
		}
		p.exhausted = fetched < count
	}
	return nil
}

func (p *pager[T]) take(row pgx.CollectableRow) error {
	sized, err := measured(row)
	if err != nil || sized.withheld {
		p.upcoming, p.padding = sized.bytes, p.padding+1
		return err
	}
	err = p.plan.read(sized, p.origins, &p.roots)
	p.sizes, p.rootBytes = append(p.sizes, sized.bytes), p.rootBytes+sized.bytes
	p.upcoming, p.padding = 0, 0
	return err
}
