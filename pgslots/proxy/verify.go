package proxy

import (
	"crypto/tls"
	"crypto/x509"
	"net"
	"slices"
)

// verifyAsLibpq makes a configuration that checks the server's name accept the certificates that libpq does. Go's own check
// never reads the common name.
func verifyAsLibpq(config *tls.Config) {
	roots, host := config.RootCAs, config.ServerName
	config.InsecureSkipVerify = true
	config.VerifyConnection = func(state tls.ConnectionState) error {
		leaf, intermediates := *state.PeerCertificates[0], x509.NewCertPool()
		for _, certificate := range state.PeerCertificates[1:] {
			intermediates.AddCert(certificate)
		}
		if _, err := leaf.Verify(x509.VerifyOptions{Roots: roots, Intermediates: intermediates}); err != nil {
			return err
		}
		// The common name counts where there is no other name of the host's kind.
		switch {
		case net.ParseIP(host) == nil && len(leaf.DNSNames) == 0:
			leaf.DNSNames = []string{leaf.Subject.CommonName}
		case net.ParseIP(host) != nil && (slices.Contains(leaf.DNSNames, host) || len(leaf.IPAddresses) == 0 && leaf.Subject.CommonName == host):
			return nil
		}
		return leaf.VerifyHostname(host)
	}
}
