-- Times are milliseconds since 1970.

CREATE TABLE agents (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    -- Folders that differ in case alone are one folder on macOS.
    folder TEXT NOT NULL UNIQUE COLLATE NOCASE,
    instructions TEXT NOT NULL,
    config TEXT NOT NULL,
    created_at INTEGER NOT NULL
) STRICT;

CREATE TABLE chats (
    id TEXT PRIMARY KEY,
    channel_type TEXT NOT NULL,
    instance TEXT NOT NULL,
    platform_id TEXT NOT NULL,
    name TEXT,
    is_group INTEGER NOT NULL,
    peer TEXT,
    unknown_sender_policy TEXT NOT NULL,
    rejected INTEGER NOT NULL,
    created_at INTEGER NOT NULL,
    UNIQUE (instance, platform_id)
) STRICT;
CREATE INDEX chats_by_peer ON chats (peer) WHERE peer IS NOT NULL;

CREATE TABLE wirings (
    id TEXT PRIMARY KEY,
    chat_id TEXT NOT NULL REFERENCES chats,
    agent_id TEXT NOT NULL REFERENCES agents,
    engage_mode TEXT NOT NULL,
    engage_pattern TEXT,
    sender_scope TEXT NOT NULL,
    ignored_message_policy TEXT NOT NULL,
    session_mode TEXT NOT NULL,
    threads INTEGER,
    priority INTEGER NOT NULL,
    created_at INTEGER NOT NULL,
    UNIQUE (chat_id, agent_id)
) STRICT;
CREATE INDEX wirings_by_agent ON wirings (agent_id);

CREATE TABLE users (
    id TEXT PRIMARY KEY,
    name TEXT,
    created_at INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

CREATE TABLE roles (
    user_id TEXT NOT NULL REFERENCES users,
    role TEXT NOT NULL,
    agent_id TEXT REFERENCES agents ON DELETE CASCADE,
    created_at INTEGER NOT NULL
) STRICT;
CREATE UNIQUE INDEX roles_once ON roles (user_id, role, ifnull(agent_id, ''));

CREATE TABLE members (
    user_id TEXT NOT NULL REFERENCES users,
    agent_id TEXT NOT NULL REFERENCES agents ON DELETE CASCADE,
    created_at INTEGER NOT NULL,
    PRIMARY KEY (user_id, agent_id)
) STRICT, WITHOUT ROWID;

CREATE TABLE destinations (
    agent_id TEXT NOT NULL REFERENCES agents ON DELETE CASCADE,
    local_name TEXT NOT NULL COLLATE NOCASE,
    target_type TEXT NOT NULL,
    target_id TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    PRIMARY KEY (agent_id, local_name)
) STRICT, WITHOUT ROWID;
CREATE INDEX destinations_by_target ON destinations (target_id);

CREATE TABLE sessions (
    id TEXT PRIMARY KEY,
    agent_id TEXT REFERENCES agents,
    chat_id TEXT REFERENCES chats,
    thread TEXT,
    status TEXT NOT NULL,
    live INTEGER NOT NULL,
    created_at INTEGER NOT NULL
) STRICT;
CREATE UNIQUE INDEX sessions_active ON sessions (ifnull(agent_id, ''), ifnull(chat_id, ''), ifnull(thread, ''))
    WHERE status = 'active';
CREATE INDEX sessions_live ON sessions (id) WHERE live;

-- Threads in which a mention-sticky wiring has been engaged. No thread is ''.
CREATE TABLE engaged_threads (
    wiring_id TEXT NOT NULL REFERENCES wirings ON DELETE CASCADE,
    thread TEXT NOT NULL,
    PRIMARY KEY (wiring_id, thread)
) STRICT, WITHOUT ROWID;

-- The sweeper's queue.
CREATE TABLE timers (
    kind TEXT NOT NULL,
    key TEXT NOT NULL,
    due_at INTEGER NOT NULL,
    PRIMARY KEY (kind, key)
) STRICT, WITHOUT ROWID;
CREATE INDEX timers_by_due ON timers (due_at);

-- Changes that have taken effect, with their results, so that a repeat changes nothing.
CREATE TABLE effects (
    id TEXT PRIMARY KEY,
    result TEXT NOT NULL,
    at INTEGER NOT NULL
) STRICT;

-- One row per chat, sender and reason. It holds no message text.
CREATE TABLE dropped_messages (
    chat_id TEXT NOT NULL REFERENCES chats ON DELETE CASCADE,
    user_id TEXT NOT NULL,
    reason TEXT NOT NULL,
    count INTEGER NOT NULL,
    first_at INTEGER NOT NULL,
    last_at INTEGER NOT NULL,
    PRIMARY KEY (chat_id, user_id, reason)
) STRICT, WITHOUT ROWID;

-- The sessions in which to look for failed deliveries.
CREATE TABLE failed_deliveries (
    session_id TEXT PRIMARY KEY REFERENCES sessions ON DELETE CASCADE
) STRICT, WITHOUT ROWID;

-- Module: approvals

CREATE TABLE approvals (
    id TEXT PRIMARY KEY,
    action TEXT NOT NULL,
    -- What it is about. One subject has one open request.
    subject TEXT NOT NULL,
    agent_id TEXT REFERENCES agents ON DELETE CASCADE,
    status TEXT NOT NULL,
    card TEXT NOT NULL,
    text TEXT NOT NULL,
    payload TEXT NOT NULL,
    requester TEXT,
    origin TEXT,
    approver TEXT,
    -- The kind of channel that it came from.
    platform TEXT,
    silent INTEGER NOT NULL,
    card_chat_id TEXT,
    choice TEXT,
    typed TEXT,
    decided_by TEXT,
    result TEXT,
    created_at INTEGER NOT NULL,
    expires_at INTEGER NOT NULL
) STRICT;
CREATE INDEX approvals_by_subject ON approvals (subject);
CREATE INDEX approvals_by_time ON approvals (created_at);
CREATE INDEX approvals_pending ON approvals (card_chat_id) WHERE status = 'pending';

-- The gateway. Its records outlive the agents and sessions that they name.

CREATE TABLE usage (
    day TEXT NOT NULL,
    agent_id TEXT NOT NULL,
    model TEXT NOT NULL,
    calls INTEGER NOT NULL,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cache_write_tokens INTEGER NOT NULL,
    cache_read_tokens INTEGER NOT NULL,
    PRIMARY KEY (day, agent_id, model)
) STRICT, WITHOUT ROWID;

CREATE TABLE audit (
    id INTEGER PRIMARY KEY,
    at INTEGER NOT NULL,
    agent_id TEXT,
    session_id TEXT,
    kind TEXT NOT NULL,
    subject TEXT NOT NULL,
    outcome TEXT NOT NULL
) STRICT;
CREATE INDEX audit_by_agent ON audit (agent_id, kind);

-- In the transaction of the approval itself, so none goes unrecorded. Its payload can hold secrets.
CREATE TRIGGER audit_request AFTER INSERT ON approvals BEGIN
    INSERT INTO audit (at, agent_id, kind, subject, outcome)
    VALUES (new.created_at, new.agent_id, 'approval', new.action || ' ' || new.id, new.status);
END;
CREATE TRIGGER audit_decision AFTER UPDATE OF status ON approvals WHEN new.status != old.status BEGIN
    INSERT INTO audit (at, agent_id, kind, subject, outcome)
    VALUES (CAST(unixepoch('subsec') * 1000 AS INTEGER), new.agent_id, 'approval', new.action || ' ' || new.id,
        new.status || ifnull(' by ' || new.decided_by, ''));
END;

-- Module: permissions

CREATE TABLE denied_senders (
    chat_id TEXT NOT NULL REFERENCES chats ON DELETE CASCADE,
    user_id TEXT NOT NULL,
    PRIMARY KEY (chat_id, user_id)
) STRICT, WITHOUT ROWID;

CREATE TABLE pairing_codes (
    code TEXT PRIMARY KEY,
    agent_id TEXT NOT NULL REFERENCES agents ON DELETE CASCADE,
    expires_at INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- Module: agent to agent

CREATE TABLE agent_policies (
    from_agent_id TEXT NOT NULL REFERENCES agents ON DELETE CASCADE,
    to_agent_id TEXT NOT NULL REFERENCES agents ON DELETE CASCADE,
    approver TEXT NOT NULL,
    PRIMARY KEY (from_agent_id, to_agent_id)
) STRICT, WITHOUT ROWID;

CREATE TABLE agent_chains (
    id TEXT PRIMARY KEY,
    messages INTEGER NOT NULL,
    last_at INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- Module: questions

CREATE TABLE questions (
    id TEXT PRIMARY KEY,
    outgoing_id BLOB NOT NULL,
    session_id TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    agent_id TEXT NOT NULL,
    place TEXT NOT NULL,
    card TEXT NOT NULL,
    created_at INTEGER NOT NULL
) STRICT;

-- Module: tasks

CREATE TABLE tasks (
    id TEXT PRIMARY KEY,
    agent_id TEXT NOT NULL REFERENCES agents ON DELETE CASCADE,
    name TEXT NOT NULL,
    maker TEXT NOT NULL,
    prompt TEXT NOT NULL,
    script TEXT,
    schedule TEXT NOT NULL,
    status TEXT NOT NULL,
    -- NULL while its scheduled run is under way, and once it has ended.
    next_run_at INTEGER,
    -- When and in which zone the recurrence gave next_run_at. NULL if someone named that time.
    plan TEXT,
    created_at INTEGER NOT NULL,
    ended_at INTEGER
) STRICT;
CREATE INDEX tasks_by_agent ON tasks (agent_id);

CREATE TABLE task_runs (
    id TEXT NOT NULL UNIQUE,
    task_id TEXT NOT NULL REFERENCES tasks ON DELETE CASCADE,
    due_at INTEGER NOT NULL,
    started_at INTEGER NOT NULL,
    finished_at INTEGER,
    status TEXT NOT NULL,
    late INTEGER NOT NULL,
    manual INTEGER NOT NULL,
    -- NULL until the run's row is stored there.
    session_id TEXT
) STRICT;
CREATE INDEX task_runs_by_task ON task_runs (task_id);
CREATE UNIQUE INDEX task_runs_never_overlap ON task_runs (task_id) WHERE status = 'running';

CREATE TABLE task_log (
    id TEXT NOT NULL UNIQUE,
    task_id TEXT NOT NULL REFERENCES tasks ON DELETE CASCADE,
    at INTEGER NOT NULL,
    text TEXT NOT NULL
) STRICT;
CREATE INDEX task_log_by_task ON task_log (task_id);

-- Whatever changes an agent's zone, or deletes the agent, its series are looked over at once.
CREATE TRIGGER tasks_follow_zone AFTER UPDATE OF config ON agents
WHEN old.config ->> 'timezone' IS NOT new.config ->> 'timezone'
BEGIN INSERT INTO timers VALUES ('task_review', new.id, 0) ON CONFLICT DO NOTHING; END;
CREATE TRIGGER tasks_follow_agent AFTER DELETE ON agents
BEGIN INSERT INTO timers VALUES ('task_review', old.id, 0) ON CONFLICT DO NOTHING; END;

-- Module: echoes

CREATE TABLE echoes (
    -- AUTOINCREMENT, so that no cursor is ahead of a new entry once old ones are pruned.
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    agent_id TEXT NOT NULL REFERENCES agents ON DELETE CASCADE,
    chat_id TEXT NOT NULL REFERENCES chats ON DELETE CASCADE,
    id TEXT NOT NULL,
    -- The key of the session that has the message itself.
    from_chat TEXT,
    from_thread TEXT,
    at INTEGER NOT NULL,
    sender TEXT NOT NULL,
    text TEXT NOT NULL,
    UNIQUE (id, agent_id, chat_id)
) STRICT;
CREATE INDEX echoes_by_log ON echoes (agent_id, chat_id);

CREATE TABLE echo_cursors (
    session_id TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    chat_id TEXT NOT NULL,
    -- The nonce of the first row of the last turn that read, and the entries that it was given.
    turn INTEGER NOT NULL,
    after INTEGER NOT NULL,
    up_to INTEGER NOT NULL,
    PRIMARY KEY (session_id, chat_id)
) STRICT, WITHOUT ROWID;

CREATE TRIGGER echoes_go_with_session AFTER DELETE ON sessions
BEGIN
    DELETE FROM echoes WHERE agent_id = old.agent_id AND chat_id = old.chat_id
        AND from_chat = old.chat_id AND from_thread IS old.thread;
END;
