package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgslots/pgslots/pgslots/batch"
)

const tables = `
	CREATE TABLE IF NOT EXISTS outbox_customers (name text PRIMARY KEY, url text NOT NULL);
	CREATE TABLE IF NOT EXISTS outbox_orders (id bigint PRIMARY KEY, customer text NOT NULL REFERENCES outbox_customers, state text NOT NULL)`

// subscribe gives a customer a destination of its own. Being ordered, it can occupy only one worker.
func subscribe(ctx context.Context, pool *pgxpool.Pool, customer, url string) error {
	return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, "INSERT INTO outbox_customers VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET url = $2", customer, url); err != nil {
			return err
		}
		return batch.SetDestination(ctx, tx, "hook."+customer, batch.Rules{
			Ordered: new(true), MaxCount: new(20), MaxAge: new(time.Duration(0)), Rate: new(100.0), RetryDelay: new(100 * time.Millisecond),
		})
	})
}

type event struct {
	Order int64  `json:"order"`
	State string `json:"state"`
}

// changeOrder writes the order and its event in one transaction, so that neither exists without the other. Only a
// change sends an event, so it is safe to repeat a request whose answer was lost.
func changeOrder(ctx context.Context, pool *pgxpool.Pool, customer string, e event) error {
	payload, err := json.Marshal(e)
	if err != nil {
		return err
	}
	return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		// The row's lock comes first, and puts the events of one order in the order of its changes.
		changed, err := tx.Exec(ctx, "INSERT INTO outbox_orders AS o VALUES ($1, $2, $3) ON CONFLICT (id) DO UPDATE SET state = $3 WHERE o.state <> $3",
			e.Order, customer, e.State)
		if err != nil {
			return err
		} else if changed.RowsAffected() == 0 {
			return errRepeated
		}
		_, err = batch.Enqueue(ctx, tx, "hook."+customer, string(payload), 0)
		return err
	})
}

var errRepeated = errors.New("the order is in that state already")

// deliver posts every customer's events until ctx ends, also for those who subscribe later.
func deliver(ctx context.Context, pool *pgxpool.Pool) error {
	urlOf := func(ctx context.Context, customer string) (url string, err error) {
		err = pool.QueryRow(ctx, "SELECT url FROM outbox_customers WHERE name = $1", customer).Scan(&url)
		return url, err
	}
	return batch.Work(ctx, pool, batch.Config{Workers: 4, Handlers: map[string]batch.Handler{"hook.*": poster(urlOf)}})
}

func poster(urlOf func(ctx context.Context, customer string) (string, error)) batch.Handler {
	// A redirect would turn the POST into a GET, whose success says nothing.
	client := &http.Client{Timeout: 10 * time.Second, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	return batch.PerMessage(func(ctx context.Context, b batch.Batch, m batch.Message) error {
		url, err := urlOf(ctx, strings.TrimPrefix(b.Destination, "hook."))
		if err != nil {
			return batch.Unavailable(err)
		}
		request, err := http.NewRequestWithContext(ctx, http.MethodPost, url, strings.NewReader(m.Payload))
		if err != nil {
			return batch.Unavailable(err)
		}
		request.Header.Set("Content-Type", "application/json")
		// A crash between the POST and the acknowledgement sends it again, with the same id.
		request.Header.Set("Idempotency-Key", strconv.FormatInt(m.ID, 10))
		response, err := client.Do(request)
		if err != nil {
			return batch.Unavailable(err)
		}
		_ = response.Body.Close()
		return resultOf(response)
	})
}

func resultOf(response *http.Response) error {
	code, refusal := response.StatusCode, fmt.Errorf("the webhook answered %s", response.Status)
	seconds, noDelay := strconv.ParseUint(response.Header.Get("Retry-After"), 10, 16)
	switch {
	case code/100 == 2:
		return nil
	case noDelay == nil:
		return batch.RetryAfter(refusal, time.Duration(seconds)*time.Second)
	case code == http.StatusBadRequest, code == http.StatusGone, code == http.StatusUnprocessableEntity:
		return batch.Dead(refusal)
	}
	return refusal
}
