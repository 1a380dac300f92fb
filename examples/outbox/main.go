// Outbox is a complete webhook outbox, with a destination for each customer. It uses the database in DATABASE_URL, which
// needs "pgslots migrate" first, and creates two tables there.
//
//	go run ./examples/outbox subscribe acme http://localhost:8080/hook
//	go run ./examples/outbox order acme 1 created
//	go run ./examples/outbox deliver
package main

import (
	"context"
	"errors"
	"log"
	"os"
	"os/signal"
	"strconv"
	"syscall"

	"github.com/jackc/pgx/v5/pgxpool"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Getenv("DATABASE_URL"), os.Args[1:]...)
	if stop(); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, dsn string, args ...string) error {
	pool, err := pgxpool.New(ctx, dsn)
	if err != nil {
		return err
	}
	defer pool.Close()
	var words [4]string
	copy(words[:], args)
	command, customer := words[0], words[1]
	switch {
	case command == "subscribe" && len(args) == 3:
		if _, err := pool.Exec(ctx, tables); err != nil {
			return err
		}
		return subscribe(ctx, pool, customer, words[2])
	case command == "order" && len(args) == 4:
		id, err := strconv.ParseInt(words[2], 10, 64)
		if err != nil {
			return err
		}
		return changeOrder(ctx, pool, customer, event{id, words[3]})
	case command == "deliver" && len(args) == 1:
		return deliver(ctx, pool)
	}
	return errors.New("usage: outbox subscribe CUSTOMER URL | order CUSTOMER ID STATE | deliver")
}
