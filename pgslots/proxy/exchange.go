package proxy

// The transaction states of ReadyForQuery.
const (
	statusIdle   = 'I'
	statusFailed = 'E'
)

// exchange follows the protocol far enough to know when the server is between transactions.
//
// At most one ReadyForQuery is owed at a time: what a client sends after a Sync or a Query waits for its answer. That
// is what lets each transaction of a pipeline queue for itself.
type exchange struct {
	status byte
	// awaited is the kind of the message whose ReadyForQuery is owed, or 0.
	awaited byte
	// open says that extended messages have been sent, and no Sync after them.
	open bool
	// owed counts the extended messages that have no answer yet. An error then makes the server skip to the next Sync.
	owed     int
	skipping bool
	// answered counts those answers, and readies the ReadyForQuery messages.
	answered, readies uint64
	// doubtful says that the server is at work, and may or may not answer what would otherwise be awaited.
	doubtful bool
	// A COPY FROM is under way while the server has started more than the client has ended.
	copiesStarted, copiesEnded, copiesEndedAtSync int
}

// rides reports whether a message belongs to something already under way, and so neither waits nor starts anything.
func rides(kind byte) bool {
	return kind == copyData || kind == copyDone || kind == copyFail || kind == flush || kind == password || kind == terminate
}

// answers reports whether a message of the server's can be the last of its answer to an extended message.
func answers(kind byte) bool {
	switch kind {
	case parseComplete, bindComplete, closeComplete, rowDescription, noData, commandComplete, emptyQuery, portalSuspended:
		return true
	}
	return false
}

func (e *exchange) copying() bool { return e.copiesStarted > e.copiesEnded }

func (e *exchange) mayForward() bool { return e.awaited == 0 || e.copying() }

// quiet says that the server has answered everything, apart from any Close.
func (e *exchange) quiet() bool { return e.awaited == 0 && !e.open && !e.doubtful }

// answeredAll says that the server waits for the client, if perhaps for its Sync.
func (e *exchange) answeredAll() bool {
	return e.awaited == 0 && e.owed == 0 && !e.skipping && !e.doubtful
}

func (e *exchange) idle() bool { return e.quiet() && e.status == statusIdle }

func (e *exchange) sent(kind byte) {
	if kind == copyDone || kind == copyFail {
		e.copiesEnded++
	}
	if rides(kind) {
		return
	}
	if e.quiet() {
		e.copiesStarted, e.copiesEnded = 0, 0
	}
	switch {
	case kind == syncPoint && e.copying():
		// The server ignores it, unless the COPY has just failed.
		e.open, e.doubtful = false, true
	case kind == syncPoint:
		e.open, e.skipping, e.awaited, e.copiesEndedAtSync = false, false, kind, e.copiesEnded
	case e.skipping:
	case kind == query || kind == functionCall:
		e.open, e.awaited = false, kind
	default:
		// A Close starts no transaction, and drivers send one ahead of whatever comes next.
		e.open = e.open || kind != closeObject
		e.owed++
	}
}

func (e *exchange) copyStarted() {
	e.copiesStarted++
	if e.awaited == syncPoint && e.copiesStarted > e.copiesEndedAtSync {
		e.awaited, e.doubtful = 0, true
	}
}

func (e *exchange) failed() {
	if e.owed > 0 && e.awaited != syncPoint {
		// A Query that was sent meanwhile is skipped too, and gets no ReadyForQuery.
		e.open, e.skipping, e.awaited = true, true, 0
	}
	e.copiesStarted, e.owed = 0, 0
}

func (e *exchange) ready(status byte) {
	// While it skips, the server can only be answering a Sync that a failed COPY left unread.
	e.open = e.open && !e.skipping
	if e.awaited != 0 {
		e.owed = 0
	}
	e.status, e.awaited, e.doubtful, e.skipping, e.readies = status, 0, false, false, e.readies+1
}
