// Package proxy queues the transactions of clients that cannot be changed. It is what "pgslots proxy" runs.
//
//	listener, err := net.Listen("tcp", "127.0.0.1:6432")
//	err = proxy.Serve(ctx, listener, proxy.Config{Upstream: "db.example.com:5432"})
//
// One client connection is one server connection, on which the client logs in as itself. At a transaction's first
// work, the proxy keeps that message back, waits for a slot on the same server connection, and forwards it. It releases
// the slot when the server reports idle again. It has no limits of its own.
package proxy
