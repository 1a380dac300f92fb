package pgslots

import (
	"context"
	"database/sql"
	"reflect"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
)

const (
	// leastHolds is how many calls of Hold can have a connection at once, however small their pool. Some bound is needed, since
	// a queue may have none.
	leastHolds = 16
	// holdIdleTime is how long a hold's connection is kept for the next hold, which spares that a login.
	holdIdleTime = 5 * time.Second
	// closedPoolCheck is how soon after its pool it is closed. Only the lack of connections shows that a pool is.
	closedPoolCheck = 250 * time.Millisecond
)

// pgxPool is a pool, or a wrapper that shows this much of one.
type pgxPool interface {
	Config() *pgxpool.Config
	Stat() *pgxpool.Stat
}

// perPool keeps one value for each of the callers' pools, for as long as it is in use.
type perPool[V any] struct {
	mu     sync.Mutex
	values map[any]*counted[V]
}

type counted[V any] struct {
	value V
	users int
}

var (
	poolLines perPool[*Line]
	holdPools perPool[*pgxpool.Pool]
)

// use returns the pool's value. Call done once, which reports whether that was its last user.
func (p *perPool[V]) use(pool any, create func() (V, error)) (value V, done func() (last bool), err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := p.values[pool]
	if c == nil {
		c = new(counted[V])
		if c.value, err = create(); err != nil {
			return value, nil, err
		}
		if p.values == nil {
			p.values = map[any]*counted[V]{}
		}
		p.values[pool] = c
	}
	c.users++
	return c.value, func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		if c.users--; c.users == 0 {
			delete(p.values, pool)
		}
		return c.users == 0
	}, nil
}

// users may be asked only by one of them.
func (p *perPool[V]) users(pool any) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.values[pool].users
}

// asPool also refuses a wrapper that cannot be told from another.
func asPool(db any) (pgxPool, bool) {
	pool, isPool := db.(pgxPool)
	return pool, isPool && reflect.ValueOf(db).Comparable()
}

type poolHooks struct {
	pool    pgxPool
	present bool
}

// hasHooks reports whether db is a pool that may prepare a connection for one caller alone.
func (l *Line) hasHooks(db any) bool {
	pool, isPool := db.(pgxPool)
	if !isPool {
		return false
	}
	hooks := l.lastPool.Load()
	if hooks == nil || hooks.pool != pool {
		config := pool.Config()
		hooks = &poolHooks{pool, config.PrepareConn != nil || config.BeforeAcquire != nil || config.AfterRelease != nil} //nolint:staticcheck // still honoured
		l.lastPool.Store(hooks)
	}
	return hooks.present
}

// lineOfPool returns nil for a single connection, and for a pool of no known size.
func lineOfPool(db any) (line *Line, done func() bool) {
	size := 0
	if pool, isSQL := db.(*sql.DB); isSQL {
		size = pool.Stats().MaxOpenConnections
	} else if pool, isPool := asPool(db); isPool {
		size = int(pool.Stat().MaxConns())
	}
	if size == 0 {
		return nil, nil
	}
	line, done, _ = poolLines.use(db, func() (*Line, error) { return &Line{seats: &seats{count: max(size/2, 1)}}, nil })
	return line, done
}

// holdDepth is the context's key for how many holds a call is inside.
type holdDepth struct{}

// holdSource gives the connections for holds: a twin of a pool, with its settings and hooks, or else db itself. Each depth has its
// own twin, or holds could take all the connections that those inside them need.
func holdSource(db DB, depth int) (source DB, done func(), err error) {
	pool, isPool := asPool(db)
	if !isPool {
		return db, func() {}, nil
	}
	key := [2]any{db, depth}
	twin, release, err := holdPools.use(key, func() (*pgxpool.Pool, error) {
		config := pool.Config()
		config.MaxConns, config.MinConns, config.MinIdleConns = max(config.MaxConns, leastHolds), 0, 0
		config.MaxConnIdleTime, config.HealthCheckPeriod = holdIdleTime, holdIdleTime
		return pgxpool.NewWithConfig(context.Background(), config)
	})
	var linger func(left time.Duration)
	linger = func(left time.Duration) {
		time.AfterFunc(closedPoolCheck, func() {
			if left > 0 && holdPools.users(key) == 1 && pool.Stat().TotalConns() > 0 {
				linger(left - closedPoolCheck)
			} else if release() {
				twin.Close()
			}
		})
	}
	return twin, func() { linger(holdIdleTime) }, err
}
