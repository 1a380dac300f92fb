package pgslots_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/pgslots"
)

// turnAway answers a request that got no slot. It reports false for any other error.
func turnAway(w http.ResponseWriter, err error) bool {
	refusal, refused := errors.AsType[*pgslots.Refusal](err)
	if !refused {
		return false
	}
	// A second, and another for each ten that are ahead.
	status, seconds := http.StatusServiceUnavailable, 1+refusal.Ahead/10
	switch refusal.Cause {
	case pgslots.CauseKeyMaxWaiting:
		status = http.StatusTooManyRequests // This tenant's own doing.
	case pgslots.CausePaused:
		seconds = 60
	}
	w.Header().Set("Retry-After", strconv.Itoa(seconds))
	http.Error(w, http.StatusText(status), status)
	return true
}

func ExampleRefusal() {
	ctx := context.Background()
	pool, drop := exampleDatabase(ctx)
	defer drop()

	line := pgslots.NewLineWith(pgslots.LineConfig{MaxWaiting: 100, KeyMaxWaiting: 10})
	export := func(w http.ResponseWriter, r *http.Request) {
		opts := pgslots.Options{Queue: "exports", Key: r.Header.Get("Tenant"), Line: line, Timeout: 20 * time.Second}
		err := pgslots.BeginFunc(r.Context(), pool, opts, func(pgx.Tx) error { return nil })
		if err != nil && !turnAway(w, err) {
			http.Error(w, "the export failed", http.StatusInternalServerError)
		}
	}
	get := func() {
		answer := httptest.NewRecorder()
		export(answer, httptest.NewRequestWithContext(ctx, http.MethodGet, "/export", nil))
		fmt.Println(answer.Code, answer.Header()["Retry-After"], line.Len())
	}

	get()
	must(pgslots.AlterQueue(ctx, pool, "exports", pgslots.Settings{ActiveLimit: new(0), KeyMaxWaiting: new(0)}))
	get()
	must(pgslots.PauseQueue(ctx, pool, "exports", true))
	get()
	// Output:
	// 200 [] 0
	// 429 [1] 0
	// 503 [60] 0
}

func ExampleClassify() {
	ctx := context.Background()
	pool, drop := exampleDatabase(ctx)
	defer drop()
	must(pgslots.PauseQueue(ctx, pool, "exports", true))

	_, err := pool.Exec(ctx, "SELECT slot_acquire('exports')")
	err = pgslots.Classify(err)
	refusal, _ := errors.AsType[*pgslots.Refusal](err)
	fmt.Println(errors.Is(err, pgslots.ErrQueueFull), refusal.Cause, refusal.Queue)
	// Output: true paused exports
}
