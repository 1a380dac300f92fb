package bench_test

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/jackc/pgx/v5"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/load"
)

type User struct {
	ID   int64
	Name string
}

type Note struct {
	ID, TaskID int64
	Body       string
}

type Subtask struct {
	ID, TaskID int64
	AssigneeID *int64
	Assignee   *User
}

type Task struct {
	ID         int64
	Title      string
	AssigneeID *int64
	Assignee   *User
	Notes      []Note
	Subtasks   []Subtask
}

const (
	tasksSQL    = "SELECT id, title, assignee_id FROM tasks ORDER BY id"
	usersSQL    = "SELECT id, name FROM users WHERE id = ANY($1)"
	notesSQL    = "SELECT id, task_id, body FROM notes WHERE task_id = ANY($1)"
	subtasksSQL = "SELECT id, task_id, assignee_id FROM subtasks WHERE task_id = ANY($1)"
)

func taskID(t *Task) *int64 { return &t.ID }
func userID(u *User) *int64 { return &u.ID }

func notesOf(sql string) load.Relation[Task] {
	return load.Many("notes", load.Query[Note](sql), taskID, func(n *Note) *int64 { return &n.TaskID }, func(t *Task, n []Note) { t.Notes = n })
}

func tree() load.Plan[Task] {
	return load.Query(tasksSQL,
		load.One("assignee", load.Query[User](usersSQL), func(t *Task) *int64 { return t.AssigneeID }, userID, func(t *Task, u *User) { t.Assignee = u }),
		notesOf(notesSQL),
		load.Many("subtasks", load.Query(subtasksSQL, load.One("assignee", load.Query[User](usersSQL),
			func(s *Subtask) *int64 { return s.AssigneeID }, userID, func(s *Subtask, u *User) { s.Assignee = u })),
			taskID, func(s *Subtask) *int64 { return &s.TaskID }, func(t *Task, s []Subtask) { t.Subtasks = s }))
}

func loading(b *testing.B, source load.Source, plan load.Plan[Task], roots int) func() {
	return func() {
		tasks, err := load.All(context.Background(), source, plan, load.Options{Lanes: 3})
		h.Check(b, err)
		h.Equal(b, "roots", len(tasks), roots)
	}
}

func rowsOf[T any](b *testing.B, tx pgx.Tx, sql string, args ...any) []T {
	rows, _ := tx.Query(context.Background(), sql, args...)
	values, err := pgx.CollectRows(rows, pgx.RowToStructByNameLax[T])
	h.Check(b, err)
	return values
}

func usersByID(b *testing.B, tx pgx.Tx, ids []*int64) map[int64]*User {
	users := map[int64]*User{}
	for _, user := range rowsOf[User](b, tx, usersSQL, ids) {
		users[user.ID] = &user
	}
	return users
}

// byHand is the same five queries as a careful user of pgx would write them. It takes no slot.
func byHand(b *testing.B, conn *pgx.Conn) func() {
	return func() {
		h.Check(b, pgx.BeginTxFunc(context.Background(), conn, pgx.TxOptions{IsoLevel: pgx.RepeatableRead, AccessMode: pgx.ReadOnly}, func(tx pgx.Tx) error {
			tasks := rowsOf[Task](b, tx, tasksSQL)
			byID, ids, assignees := map[int64]*Task{}, []int64{}, []*int64{}
			for i, task := range tasks {
				byID[task.ID], ids, assignees = &tasks[i], append(ids, task.ID), append(assignees, task.AssigneeID)
			}
			users := usersByID(b, tx, assignees)
			for i, task := range tasks {
				if task.AssigneeID != nil {
					tasks[i].Assignee = users[*task.AssigneeID]
				}
			}
			for _, note := range rowsOf[Note](b, tx, notesSQL, ids) {
				byID[note.TaskID].Notes = append(byID[note.TaskID].Notes, note)
			}
			subtasks := rowsOf[Subtask](b, tx, subtasksSQL, ids)
			assignees = assignees[:0]
			for _, subtask := range subtasks {
				assignees = append(assignees, subtask.AssigneeID)
			}
			users = usersByID(b, tx, assignees)
			for _, subtask := range subtasks {
				if subtask.AssigneeID != nil {
					subtask.Assignee = users[*subtask.AssigneeID]
				}
				byID[subtask.TaskID].Subtasks = append(byID[subtask.TaskID].Subtasks, subtask)
			}
			return nil
		}))
	}
}

func BenchmarkLoadOfTenRoots(b *testing.B) {
	db := h.NewDB(b)
	db.Admin.Exec(h.TasksSQL(10))
	for _, c := range []struct{ name, dsn string }{{"no queue", db.Role("free").DSN}, {"a limit", db.LimitedRole(4).DSN}} {
		conn, pool := h.Connect(b, c.dsn).Conn, h.Pool(b, c.dsn, 4)
		peer := milliseconds(40, byHand(b, conn))
		compare("10 roots, one connection, role with "+c.name+", against pgx by hand", "ms", 41, milliseconds(40, loading(b, load.Conn(conn), tree(), 10)), peer)
		compare("10 roots, snapshot pool, role with "+c.name+", against pgx by hand", "ms", 41, milliseconds(40, loading(b, load.Snapshot(pool), tree(), 10)), peer)
		compare("the same with a new plan each time, role with "+c.name, "ms", 41,
			milliseconds(40, func() { loading(b, load.Snapshot(pool), tree(), 10)() }), peer)
	}
}

// The check for changed tables reads pg_class, or pg_locks once that is the smaller.
func BenchmarkLoadBesideManyTables(b *testing.B) {
	db := h.NewDB(b)
	db.Admin.Exec(h.TasksSQL(10))
	role := db.LimitedRole(4)
	peer, source := milliseconds(40, byHand(b, db.Connect(role).Conn)), load.Snapshot(h.Pool(b, role.DSN, 4))
	made := 0
	for _, tables := range []int{1000, 10_000} {
		for ; made < tables; made += 500 {
			db.Admin.Exec(fmt.Sprintf("DO $$ BEGIN FOR i IN %d..%d LOOP EXECUTE 'CREATE TABLE t' || i || ' ()'; END LOOP; END $$", made+1, made+500))
		}
		compare(fmt.Sprintf("10 roots, a new plan each time, beside %d other tables", tables), "ms", 41,
			milliseconds(40, func() { loading(b, source, tree(), 10)() }), peer)
	}
}

func BenchmarkLoadByKeyType(b *testing.B) {
	type row struct {
		ID      int64
		K       string
		Matches int `db:"-"`
	}
	db := h.NewDB(b)
	db.Admin.Exec(`CREATE EXTENSION citext;
		CREATE TABLE things AS SELECT n::bigint AS id, 'k' || n AS plain, ('K' || n)::citext AS any_case FROM generate_series(1, 100000) n;
		CREATE INDEX ON things (id); CREATE INDEX ON things (plain); CREATE INDEX ON things (any_case); ANALYZE`)
	source := load.Conn(db.Admin.Conn)
	id, text := func(r *row) *int64 { return &r.ID }, func(r *row) *string { return &r.K }
	count := func(r *row, matches []row) { r.Matches = len(matches) }
	for _, roots := range []int{10, 10_000, 100_000} {
		timing := func(keyType string, relation load.Relation[row]) func() float64 {
			plan := load.Query("SELECT id, plain::"+keyType+" AS k FROM things WHERE id <= $1", relation).WithArgs(roots)
			return milliseconds(max(1, 2000/roots), func() {
				rows, err := load.All(context.Background(), source, plan, load.Options{})
				h.Check(b, err)
				h.Equal(b, "matches", rows[roots-1].Matches, 1)
			})
		}
		peer := timing("text", load.Many("same", load.Query[row]("SELECT id, plain AS k FROM things WHERE id = ANY($1)"), id, id, count))
		for column, keyType := range map[string]string{"plain": "text", "any_case": "citext"} {
			child := load.Query[row](fmt.Sprintf("SELECT id, %s AS k FROM things WHERE %[1]s = ANY($1)", column))
			compare(fmt.Sprintf("%d roots by the text key %s, against by a bigint", roots, column), "ms", 3, timing(keyType, load.Many("same", child, text, text, count)), peer)
		}
	}
}

func BenchmarkLoadOfSlowChildren(b *testing.B) {
	db := h.NewDB(b)
	db.Admin.Exec(h.TasksSQL(10))
	role := db.LimitedRole(4)
	slow := notesOf(notesSQL + " AND (SELECT pg_sleep(0.05) IS NOT NULL)")
	plan := load.Query(tasksSQL, slow, slow, slow)
	compare("three children of 50 ms, one connection against 3 lanes", "ms", 5,
		milliseconds(3, loading(b, load.Conn(db.Connect(role).Conn), plan, 10)), milliseconds(3, loading(b, load.Snapshot(h.Pool(b, role.DSN, 4)), plan, 10)))
}

func BenchmarkLoadAgainstGORM(b *testing.B) {
	db := h.NewDB(b)
	db.Admin.Exec(h.TasksSQL(10_000))
	role := db.LimitedRole(4)
	orm, err := gorm.Open(postgres.Open(role.DSN), &gorm.Config{Logger: logger.Discard})
	h.Check(b, err)
	compare("10,000 roots, GORM Preload against a snapshot pool", "ms", 9, milliseconds(3, func() {
		var tasks []Task
		h.Check(b, orm.Preload("Assignee").Preload("Notes").Preload("Subtasks.Assignee").Order("id").Find(&tasks).Error)
		h.Equal(b, "subtasks", len(tasks[9999].Subtasks), 3)
	}), milliseconds(3, loading(b, load.Snapshot(h.Pool(b, role.DSN, 4)), tree(), 10_000)))
}

func BenchmarkLoadMemory(b *testing.B) {
	db := h.NewDB(b)
	// A root comes to 5 kB of JSON.
	peakMegabytes := func(roots int) func() float64 {
		file := filepath.Join(b.TempDir(), "plan.yaml")
		h.Check(b, os.WriteFile(file, fmt.Appendf(nil, `
query: SELECT id, repeat(md5(id::text), 32) AS body FROM generate_series(1, %d) id
children:
  parts:
    query: SELECT id, repeat(md5(n::text), 32) AS body FROM unnest($1::integer[]) id, generate_series(1, 4) n
    parent_key: id
    key: id
`, roots), 0o600))
		return func() float64 {
			cmd := h.CLI(b, nil, "load", file, "--dsn", db.DSN, "--max-bytes", "32MiB")
			output, err := cmd.StdoutPipe()
			h.Check(b, err)
			h.Check(b, cmd.Start())
			// Short of the end, while the process is still there to be asked.
			_, err = io.CopyN(io.Discard, output, int64(roots)*5200)
			h.Check(b, err)
			peak := peakResident(b, cmd.Process.Pid)
			_, _ = io.Copy(io.Discard, output)
			h.Check(b, cmd.Wait())
			return peak
		}
	}
	compare("peak RSS of `pgslots load --max-bytes 32MiB`, 1 GB against 100 MB", "MB", 3, peakMegabytes(200_000), peakMegabytes(20_000))
}
