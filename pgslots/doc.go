// Package pgslots begins PostgreSQL transactions that first take a slot of a queue, waiting their turn if there is
// none. The limits and the line are in the database, so they hold across processes and languages.
//
// # Running work in a slot
//
// [BeginFunc], [Begin] and [TryBegin] take a pgx pool or connection and give an ordinary [pgx.Tx]. The slot is held
// until that transaction ends.
//
//	err := pgslots.BeginFunc(ctx, pool, pgslots.Options{}, func(tx pgx.Tx) error { ... })
//
// [Acquire] is for a transaction that is already open. [BeginFuncSQL], [BeginSQL], [TryBeginSQL] and [AcquireSQL] do
// the same for database/sql.
//
// [Hold] keeps a slot for work that is not one transaction, and ends that work's context if the slot is lost.
//
// # Many goroutines
//
// Waiters use at most half of a pool, and the rest wait in the process. Share a [Line] among the goroutines that use one
// queue, and they use one connection and keep their order.
//
// # Errors
//
// Test with [errors.Is] against [ErrTimeout], [ErrQueueFull] and the rest. [errors.As] finds a [Refusal], and the
// driver's own error. [Classify] does the same for an error that came through another library.
//
// # Administration
//
// [SetRoleLimit] and its neighbours change limits, and [ReadStatus] shows who holds and who waits. Package schema
// installs pgslots, and package pgtest gives tests a server.
package pgslots
