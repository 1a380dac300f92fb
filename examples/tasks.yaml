query: SELECT id, title, assignee_id FROM tasks ORDER BY id
children:
  assignee:
    query: SELECT id, name FROM users WHERE id = ANY($1)
    parent_key: assignee_id
    key: id
    one: true
  notes:
    query: SELECT id, task_id, body FROM notes WHERE task_id = ANY($1) ORDER BY id DESC
    parent_key: id
    key: task_id
  subtasks:
    query: SELECT id, task_id, assignee_id FROM subtasks WHERE task_id = ANY($1) ORDER BY id
    parent_key: id
    key: task_id
    children:
      assignee: {query: 'SELECT id, name FROM users WHERE id = ANY($1)', parent_key: assignee_id, key: id, one: true}
