// Package batch turns many small writes into a few full ones. Producers enqueue messages inside their own transactions,
// rules in the database decide when a destination has a batch, and workers get one batch at a time.
//
// # Producing
//
// [SetDestination] creates a destination with its rules. [Enqueue] and [EnqueueMany] add messages. [Send] and
// [SendSQL] can also delay one, or drop a duplicate.
//
// # Consuming
//
// [Work] runs a handler for each destination: [ExactlyOnce] inside the transaction that acknowledges, [AtLeastOnce]
// outside it, [PerMessage] for one message at a time, or the ready-made [Table].
//
// # Failing
//
// A handler's error says whose fault it was: [Reject] for the messages', [Unavailable] for the sink's. With [Results] each
// message has its own, which may also be [Dead] or [RetryAfter]. A message that is at fault becomes one of the
// [DeadLetters] after MaxAttempts failures, and any other after RetryFor. [ReplayIDs] sends them again.
package batch
