// Package load reads an object tree with one query for each relation, runs the queries of a level in parallel, and
// has them all see one state of the database.
//
// # Trees
//
// Describe the tree with [Query], [One] and [Many]. Run it with [All], or page by page under a byte budget with
// [Stream]. The [Source] says where: on a [Conn], on a [Tx], on a pool with one [Snapshot], or on a pool at
// [ReadCommitted].
//
// A query that depends on a setting, as under row-level security, needs it on every connection: see [Options.Setup].
//
// # Graphs
//
// [Graph] follows references that may form cycles, and gives each entity once.
//
// # Other work
//
// A [Group] is several connections on one snapshot, for any functions.
//
// # Slots
//
// Where pgslots is installed, a load waits for one slot of its role's queue and then takes one more for each lane, as far
// as they are free. Elsewhere it just runs.
package load
