CREATE TABLE delivered (
    -- AUTOINCREMENT, so that a cursor is not used again once old rows are pruned.
    cursor INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    chat TEXT NOT NULL,
    at INTEGER NOT NULL,
    entry TEXT NOT NULL
) STRICT;
CREATE INDEX delivered_by_chat ON delivered (chat, cursor);

-- How far a terminal has shown each chat.
CREATE TABLE seen (
    chat TEXT PRIMARY KEY,
    cursor INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
