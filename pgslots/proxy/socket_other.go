//go:build !linux

package proxy

import "net"

func quicken(conn net.Conn) net.Conn { return conn }
