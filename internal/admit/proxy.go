package admit

// The proxy's statements. It runs them on its client's own server connection.
const (
	// PlainSQL keeps a role's SERIALIZABLE DEFERRABLE default from making a call wait for a safe snapshot. Unlike
	// SET TRANSACTION it draws no warning outside a block.
	PlainSQL = "SET transaction_isolation = 'read committed'"
	// SchemaSQL gives one of the Schema values.
	SchemaSQL = "SELECT CASE WHEN pg_catalog.to_regnamespace('pgslots') IS NULL THEN 'none' WHEN EXISTS (SELECT FROM pg_catalog.pg_proc " +
		"WHERE proname = '_deciding_settings' AND pronamespace = pg_catalog.to_regnamespace('pgslots')) THEN 'current' ELSE 'released' END"
	// DecidingSQL gives the names of the settings that pick the session's queue or key, with spaces between them.
	DecidingSQL = "SELECT pgslots._deciding_settings()"
	// PrepareWaitSQL comes before each wait, in the same transaction.
	PrepareWaitSQL = "SELECT pgslots.prepare_wait()"
	// NotifySQL asks for a notice if the caller has to wait.
	NotifySQL = "SELECT pg_catalog.set_config('pgslots.notify_position', 'on', true)"
	// HoldSliceSQL gives one of the Slice values.
	HoldSliceSQL = "SELECT pgslots.slot_wait(hold => true)"
	// HoldWholeSQL stands in for it at schema version 2, where a wait is one statement.
	HoldWholeSQL = "SELECT CASE WHEN pgslots.slot_hold() IS NULL THEN 'unlimited' ELSE 'admitted' END"
	// ReleaseSQL gives up a slot or a place in line.
	ReleaseSQL = "SELECT pgslots.slot_release()"
	// NoTimeoutSQL lifts statement_timeout for the rest of the transaction.
	NoTimeoutSQL = "SELECT pg_catalog.set_config('statement_timeout', '0', true)"
)

// What SchemaSQL gives.
const (
	SchemaNone     = "none"
	SchemaReleased = "released"
	SchemaCurrent  = "current"
)

// What HoldSliceSQL gives.
const (
	SliceAdmitted  = "admitted"
	SliceUnlimited = "unlimited"
	SliceWaiting   = "waiting"
)
