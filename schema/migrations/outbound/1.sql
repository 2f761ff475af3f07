-- What the runner has handed to the broker, or still has to. The newest confirmed ones stay,
-- in case the broker's file is rolled back.
CREATE TABLE commits (
    seq INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    body TEXT NOT NULL,
    confirmed INTEGER NOT NULL DEFAULT 0
) STRICT;

-- The incoming rows that each commit answers or settles.
CREATE TABLE commit_rows (
    row_seq INTEGER NOT NULL,
    row_nonce INTEGER NOT NULL,
    commit_seq INTEGER NOT NULL,
    PRIMARY KEY (row_seq, row_nonce, commit_seq)
) STRICT, WITHOUT ROWID;

-- What has been started for an unsettled row and must not happen twice.
CREATE TABLE marks (
    row_seq INTEGER NOT NULL,
    row_nonce INTEGER NOT NULL,
    step TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (row_seq, row_nonce, step)
) STRICT, WITHOUT ROWID;

-- The conversation. A tool call and its result are one entry, so nothing can part them.
CREATE TABLE entries (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    item TEXT NOT NULL,
    -- The unsettled rows that it belongs to, as a JSON array. Empty once its turn has ended.
    owners TEXT NOT NULL,
    -- Compacted away: still searchable, but no longer shown to the model.
    archived INTEGER NOT NULL DEFAULT 0,
    indexed INTEGER NOT NULL DEFAULT 0
) STRICT;
CREATE INDEX live_entries ON entries (id) WHERE NOT archived;

-- The context rows and echoes most recently put into the conversation, since they may be offered again.
CREATE TABLE overheard (
    seq INTEGER PRIMARY KEY,
    fingerprint TEXT NOT NULL UNIQUE
) STRICT;

-- Single values, as JSON: the summary, the token counts, an outside agent's conversation id.
CREATE TABLE facts (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
) STRICT, WITHOUT ROWID;

-- Filled when a search needs it. `file` is empty for the conversation, and `stamp` tells a changed file.
CREATE VIRTUAL TABLE passages USING fts5 (
    words,
    text UNINDEXED,
    file UNINDEXED,
    stamp UNINDEXED,
    tokenize = 'porter unicode61 remove_diacritics 2'
);
