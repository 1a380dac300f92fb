package localpg

import (
	"context"
	"crypto/hmac"
	"crypto/pbkdf2"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
)

// Quick is for this project's own tests, which start many servers and log in often. Servers are then copied from one
// initdb, and passwords are stored with one round of SCRAM, which some drivers refuse. Set it before the first server.
var Quick bool

// StoredPassword is what to give the server for a password. It must be a random one, which needs no stretching.
func StoredPassword(password string) (string, error) {
	if !Quick {
		return password, nil
	}
	salt := []byte(rand.Text())
	salted, err := pbkdf2.Key(sha256.New, password, salt, 1, sha256.Size)
	derive := func(name string) []byte {
		mac := hmac.New(sha256.New, salted)
		mac.Write([]byte(name))
		return mac.Sum(nil)
	}
	stored, encode := sha256.Sum256(derive("Client Key")), base64.StdEncoding.EncodeToString
	return fmt.Sprintf("SCRAM-SHA-256$1:%s$%s:%s", encode(salt), encode(stored[:]), encode(derive("Server Key"))), err
}

// originals are clusters that never start, by their binaries. They go when the process ends.
var originals = struct {
	sync.Mutex
	byBinaries map[string]*Cluster
}{byBinaries: map[string]*Cluster{}}

func originalOf(ctx context.Context, binaries string) (*Cluster, error) {
	originals.Lock()
	defer originals.Unlock()
	if original := originals.byBinaries[binaries]; original != nil {
		return original, nil
	}
	original, err := New(binaries)
	if err != nil {
		return nil, err
	}
	if err := original.initdb(ctx); err != nil {
		return nil, errors.Join(err, original.Close())
	}
	originals.byBinaries[binaries] = original
	return original, nil
}

func (c *Cluster) copyOriginal(ctx context.Context) error {
	original, err := originalOf(ctx, c.Binaries)
	if err != nil {
		return err
	}
	c.Password = original.Password
	if err := c.Run(ctx, "cp", "-Rp", original.Data, c.Data); err != nil {
		return err
	}
	// pgslots tells servers apart by their system identifier, which is the first field of pg_control.
	// pg_resetwal then mends that file's checksum, and writes WAL to match.
	control := filepath.Join(c.Data, "global", "pg_control")
	content, err := os.ReadFile(control) //nolint:gosec // our own folder
	if err != nil {
		return err
	}
	copy(content[:8], rand.Text())
	if err := os.WriteFile(control, content, 0o600); err != nil { //nolint:gosec // our own folder
		return err
	}
	return c.Tool(ctx, "pg_resetwal", "--force", c.Data)
}
