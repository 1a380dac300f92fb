package sched_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/pgslots/pgslots/pgslots/budget"
	"github.com/pgslots/pgslots/pgslots/sched"
)

func must(err error) {
	if err != nil {
		panic(err)
	}
}

func ExampleMap() {
	s, err := sched.New(sched.Config{Running: 4, Budget: budget.New(8)})
	must(err)
	defer s.Close()

	words := slices.Values([]string{"one", "two", "three", "four"})
	size := func(word string) int64 { return int64(len(word)) }
	shout := func(_ context.Context, word string, _ *budget.Permit) (string, error) {
		return strings.ToUpper(word), nil
	}
	for word, err := range sched.Map(context.Background(), s, words, size, shout) {
		must(err)
		fmt.Println(word)
	}
	// Output:
	// ONE
	// TWO
	// THREE
	// FOUR
}

func ExampleScheduler_Shutdown() {
	ctx := context.Background()
	s, err := sched.New(sched.Config{Running: 2, Queued: 20})
	must(err)

	var ran atomic.Int64
	for range 20 {
		task, err := sched.Submit(ctx, s, 0, func(context.Context, *budget.Permit) (int64, error) { return ran.Add(1), nil })
		must(err)
		task.Release() // Nobody will read the result.
	}
	must(s.Shutdown(ctx))
	fmt.Println(ran.Load(), "ran")
	// Output: 20 ran
}
