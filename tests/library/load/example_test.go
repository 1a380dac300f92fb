package load_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/load"
)

type User struct {
	ID   int64  `json:"id"`
	Name string `json:"name"`
}

type Note struct {
	ID     int64  `json:"id"`
	TaskID int64  `json:"task_id"`
	Body   string `json:"body"`
}

type Subtask struct {
	ID         int64  `json:"id"`
	TaskID     int64  `json:"task_id"`
	AssigneeID *int64 `json:"assignee_id"`
	Assignee   *User  `json:"assignee"`
}

type Task struct {
	ID         int64     `json:"id"`
	Title      string    `json:"title"`
	AssigneeID *int64    `json:"assignee_id"`
	Assignee   *User     `json:"assignee"`
	Notes      []Note    `json:"notes"`
	Subtasks   []Subtask `json:"subtasks"`
}

func taskID(t *Task) *int64 { return &t.ID }
func userID(u *User) *int64 { return &u.ID }

var (
	users    = load.Query[User]("SELECT id, name FROM users WHERE id = ANY($1)")
	notes    = load.Query[Note]("SELECT id, task_id, body FROM notes WHERE task_id = ANY($1) ORDER BY id DESC")
	subtasks = load.Query("SELECT id, task_id, assignee_id FROM subtasks WHERE task_id = ANY($1) ORDER BY id",
		load.One("assignee", users, func(s *Subtask) *int64 { return s.AssigneeID }, userID, func(s *Subtask, u *User) { s.Assignee = u }))
	tasks = load.Query("SELECT id, title, assignee_id FROM tasks ORDER BY id",
		load.One("assignee", users, func(t *Task) *int64 { return t.AssigneeID }, userID, func(t *Task, u *User) { t.Assignee = u }),
		load.Many("notes", notes, taskID, func(n *Note) *int64 { return &n.TaskID }, func(t *Task, n []Note) { t.Notes = n }),
		load.Many("subtasks", subtasks, taskID, func(s *Subtask) *int64 { return &s.TaskID }, func(t *Task, s []Subtask) { t.Subtasks = s }))
)

func must(err error) {
	if err != nil {
		panic(err)
	}
}

func exampleDatabase(ctx context.Context) (pool *pgxpool.Pool, drop func()) {
	db, err := harness.Server.CreateDatabase(ctx)
	must(err)
	pool, err = pgxpool.New(ctx, db.DSN)
	must(err)
	_, err = pool.Exec(ctx, harness.TasksSQL(2))
	must(err)
	return pool, func() {
		pool.Close()
		must(db.Drop(ctx))
	}
}

func ExampleAll() {
	ctx := context.Background()
	pool, drop := exampleDatabase(ctx)
	defer drop()

	all, err := load.All(ctx, load.Snapshot(pool), tasks, load.Options{})
	must(err)
	fmt.Println(all[0].Title, "/", all[0].Assignee.Name, "/", all[0].Subtasks[2].Assignee.Name)
	// Output: task 1 / user 2 / user 3
}

func ExampleStream() {
	ctx := context.Background()
	pool, drop := exampleDatabase(ctx)
	defer drop()

	for task, err := range load.Stream(ctx, load.Snapshot(pool), tasks, load.Options{MaxBytes: 1 << 20}) {
		must(err)
		fmt.Println(task.Title, "has", len(task.Notes), "notes")
	}
	// Output:
	// task 1 has 2 notes
	// task 2 has 2 notes
}

func ExampleGroup() {
	ctx := context.Background()
	pool, drop := exampleDatabase(ctx)
	defer drop()

	group, err := load.OpenGroup(ctx, pool, load.Options{Lanes: 2})
	must(err)
	defer func() { must(group.Close(ctx)) }()
	var tasks, notes int
	must(group.Run(ctx,
		func(ctx context.Context, conn *pgx.Conn) error {
			return conn.QueryRow(ctx, "SELECT count(*) FROM tasks").Scan(&tasks)
		},
		func(ctx context.Context, conn *pgx.Conn) error {
			return conn.QueryRow(ctx, "SELECT count(*) FROM notes").Scan(&notes)
		},
	))
	fmt.Println(tasks, "tasks and", notes, "notes")
	// Output: 2 tasks and 4 notes
}

func ExampleGraph() {
	ctx := context.Background()
	pool, drop := exampleDatabase(ctx)
	defer drop()

	type Person struct {
		ID, BuddyID int64
		Buddy       *Person
	}
	id := func(p *Person) *int64 { return &p.ID }
	people := load.NewKind("person", id)
	load.LinkOne(people, "buddy", people, load.Query[Person]("SELECT id, id % 3 + 1 AS buddy_id FROM users WHERE id = ANY($1)"),
		func(p *Person) *int64 { return &p.BuddyID }, id, func(p, buddy *Person) { p.Buddy = buddy })

	roots, all, err := load.Graph(ctx, load.Snapshot(pool), people, load.Query[Person]("SELECT 1 AS id, 2 AS buddy_id"), load.Options{})
	must(err)
	fmt.Println(len(people.In(all)), "people, in a cycle:", roots[0].Buddy.Buddy.Buddy == roots[0])
	// Output: 3 people, in a cycle: true
}

func ExampleOptions_setup() {
	ctx := context.Background()
	pool, drop := exampleDatabase(ctx)
	defer drop()

	opts := load.Options{Setup: func(ctx context.Context, conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, "SELECT set_config('app.tenant', $1, true)", "acme")
		return err
	}}
	all, err := load.All(ctx, load.Snapshot(pool), load.Query[User]("SELECT current_setting('app.tenant') AS name"), opts)
	must(err)
	fmt.Println(all[0].Name)
	// Output: acme
}

func ExampleOptions_maxTotalBytes() {
	ctx := context.Background()
	pool, drop := exampleDatabase(ctx)
	defer drop()

	_, err := load.All(ctx, load.Snapshot(pool), load.Query[User]("SELECT id, name FROM users"), load.Options{MaxTotalBytes: 1000})
	fmt.Println("too large:", errors.Is(err, load.ErrTooLarge))
	// Output: too large: true
}

func ExampleKey2() {
	ctx := context.Background()
	pool, drop := exampleDatabase(ctx)
	defer drop()

	// For each task, the subtasks that have the same assignee.
	own := load.Query[Subtask](`SELECT id, task_id, assignee_id FROM subtasks
		WHERE (task_id, assignee_id) IN (SELECT * FROM unnest($1::bigint[], $2::bigint[]))`)
	plan := load.Query("SELECT id, assignee_id FROM tasks ORDER BY id", load.Many("own", own,
		func(t *Task) *load.Key2[int64, int64] { return load.NewKey2(&t.ID, t.AssigneeID) },
		func(s *Subtask) *load.Key2[int64, int64] { return load.NewKey2(&s.TaskID, s.AssigneeID) },
		func(t *Task, s []Subtask) { t.Subtasks = s }))
	all, err := load.All(ctx, load.Snapshot(pool), plan, load.Options{})
	must(err)
	fmt.Println(len(all[0].Subtasks), "of 3 subtasks")
	// Output: 1 of 3 subtasks
}
