//go:build !linux

package proxy

import (
	"net"
	"time"
)

func quicken(conn net.Conn) net.Conn { return conn }

func setUserTimeout(net.Conn, time.Duration) {}
