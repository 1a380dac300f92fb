//go:build !linux

package proxy

import "net"

// Only Linux deals connections to all who listen on a port. Elsewhere a proxy closes its ports as it begins to drain.
var sharing net.ListenConfig

const canShare = false

func steer(net.Listener, uint32) {}
