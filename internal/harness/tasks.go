package harness

import "fmt"

// TasksSQL creates the tables of the manual's five-query tree: 50 users, and tasks with two notes and three subtasks each.
// Every fifth task has no assignee, and every seventh no notes.
func TasksSQL(tasks int) string {
	return fmt.Sprintf(`
CREATE TABLE users (id bigint PRIMARY KEY, name text NOT NULL);
CREATE TABLE tasks (id bigint PRIMARY KEY, title text NOT NULL, assignee_id bigint);
CREATE TABLE notes (id bigint PRIMARY KEY, task_id bigint NOT NULL, body text NOT NULL);
CREATE TABLE subtasks (id bigint PRIMARY KEY, task_id bigint NOT NULL, assignee_id bigint);
INSERT INTO users SELECT n, 'user ' || n FROM generate_series(1, 50) n;
INSERT INTO tasks SELECT n, 'task ' || n, CASE WHEN n %% 5 > 0 THEN n %% 50 + 1 END FROM generate_series(1, %d) n;
INSERT INTO notes SELECT id * 2 + n, id, 'note ' || n FROM tasks, generate_series(0, 1) n WHERE id %% 7 > 0;
INSERT INTO subtasks SELECT id * 3 + n, id, nullif((id + n) %% 51, 0) FROM tasks, generate_series(0, 2) n;
CREATE INDEX ON notes (task_id);
CREATE INDEX ON subtasks (task_id);
GRANT SELECT ON ALL TABLES IN SCHEMA public TO PUBLIC;
ANALYZE`, tasks)
}

// TasksJSON has the server build that tree by itself, as one jsonb array.
const TasksJSON = `
SELECT jsonb_agg(to_jsonb(t) || jsonb_build_object(
	'assignee', (SELECT to_jsonb(u) FROM users u WHERE u.id = t.assignee_id),
	'notes', (SELECT coalesce(jsonb_agg(n ORDER BY n.id DESC), '[]') FROM notes n WHERE n.task_id = t.id),
	'subtasks', (SELECT coalesce(jsonb_agg(to_jsonb(s) || jsonb_build_object(
		'assignee', (SELECT to_jsonb(u) FROM users u WHERE u.id = s.assignee_id)) ORDER BY s.id), '[]')
		FROM subtasks s WHERE s.task_id = t.id)) ORDER BY t.id)
FROM tasks t`
