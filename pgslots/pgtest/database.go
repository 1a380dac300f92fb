package pgtest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/localpg"
	"github.com/pgslots/pgslots/pgslots/schema"
)

// Database is a scratch database. Give each test its own, since limits hold per database.
type Database struct {
	Name string
	// DSN connects to it as the server's role, which owns it.
	DSN string

	server *Server
	mu     sync.Mutex
	roles  []string
}

// Role is a login role that goes with its Database.
type Role struct {
	// Name is unique on the server.
	Name string
	// DSN connects to the Database as this role.
	DSN string
}

// CreateDatabase creates a database with pgslots installed. An error leaves nothing behind.
func (s *Server) CreateDatabase(ctx context.Context) (*Database, error) {
	// On a server that outlives this process, a template could be left behind.
	if s.template == nil {
		return s.install(ctx)
	}
	name, err := s.templateName(ctx)
	if err != nil {
		return nil, err
	}
	return s.clone(ctx, name)
}

// template is a database with pgslots installed, made at first use. Copying it is quicker than installing.
type template struct {
	mu   sync.Mutex
	name string
}

func (s *Server) templateName(ctx context.Context) (string, error) {
	s.template.mu.Lock()
	defer s.template.mu.Unlock()
	if s.template.name == "" {
		db, err := s.install(ctx)
		if err != nil {
			return "", err
		}
		// A database cannot be copied while anyone is connected to it.
		if err := s.exec(ctx, "ALTER DATABASE "+db.Name+" IS_TEMPLATE true ALLOW_CONNECTIONS false"); err != nil {
			return "", err
		}
		s.template.name = db.Name
	}
	return s.template.name, ctx.Err()
}

func (s *Server) clone(ctx context.Context, original string) (*Database, error) {
	db := &Database{Name: uniqueName("pgslots"), server: s}
	db.DSN = withParameters(s.DSN, "dbname", db.Name)
	// Not cancellable: a database whose creation outran the cancel would be left behind.
	if err := s.exec(context.WithoutCancel(ctx), "CREATE DATABASE "+db.Name+" TEMPLATE "+original); err != nil {
		return nil, fmt.Errorf("cannot create a scratch database (the role needs CREATEDB): %w", err)
	}
	return db, nil
}

func (s *Server) install(ctx context.Context) (*Database, error) {
	db, err := s.clone(ctx, "template0")
	if err != nil {
		return nil, err
	}
	config, err := pgx.ParseConfig(db.DSN)
	if err == nil {
		_, err = schema.Migrate(ctx, config)
	}
	if err != nil {
		return nil, errors.Join(err, db.Drop(ctx))
	}
	return db, nil
}

// CreateRole creates a role with no privileges whose name starts with prefix, of at most 50 bytes.
func (db *Database) CreateRole(ctx context.Context, prefix string) (Role, error) {
	if len(prefix) > 50 {
		return Role{}, fmt.Errorf("role prefix %q is longer than 50 bytes", prefix)
	}
	name, password := uniqueName(prefix), rand.Text()
	stored, err := localpg.StoredPassword(password)
	if err != nil {
		return Role{}, err
	}
	create := fmt.Sprintf("CREATE ROLE %s LOGIN PASSWORD '%s'", pgx.Identifier{name}.Sanitize(), stored)
	if err := db.server.exec(context.WithoutCancel(ctx), create); err != nil {
		return Role{}, fmt.Errorf("cannot create a scratch role (the role needs CREATEROLE): %w", err)
	}
	db.mu.Lock()
	defer db.mu.Unlock()
	db.roles = append(db.roles, name)
	return Role{Name: name, DSN: withParameters(db.DSN, "user", name, "password", password)}, nil
}

// Drop ends the database's connections and removes it and its roles. It does so even when the context is already
// cancelled, and gives up after a minute.
func (db *Database) Drop(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
	defer cancel()
	// Only a superuser may end anyone's connections; a plain drop gives closing ones five seconds to go.
	drop := "DROP DATABASE IF EXISTS " + db.Name
	if db.server.exec(ctx, drop+" WITH (FORCE)") != nil {
		if err := db.server.exec(ctx, drop); err != nil {
			return fmt.Errorf("scratch database %s is left behind: %w", db.Name, err)
		}
	}
	db.mu.Lock()
	defer db.mu.Unlock()
	var statements []string
	for _, role := range db.roles {
		statements = append(statements, "DROP ROLE IF EXISTS "+pgx.Identifier{role}.Sanitize())
	}
	return db.server.exec(ctx, statements...)
}

func uniqueName(prefix string) string {
	return prefix + "_" + strings.ToLower(rand.Text()[:10])
}

// withParameters appends key and value pairs, which override what either form of connection string says before.
func withParameters(dsn string, pairs ...string) string {
	isURL := strings.HasPrefix(dsn, "postgres://") || strings.HasPrefix(dsn, "postgresql://")
	for pair := range slices.Chunk(pairs, 2) {
		key, value := pair[0], pair[1]
		switch escaped := strings.ReplaceAll(url.QueryEscape(value), "+", "%20"); {
		case !isURL:
			dsn += fmt.Sprintf(" %s='%s'", key, strings.NewReplacer(`\`, `\\`, `'`, `\'`).Replace(value))
		case strings.Contains(dsn, "?"):
			dsn += "&" + key + "=" + escaped
		default:
			dsn += "?" + key + "=" + escaped
		}
	}
	return dsn
}
