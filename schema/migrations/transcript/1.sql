CREATE TABLE delivered (
    -- AUTOINCREMENT, so that a cursor is not used again once old rows are pruned.
    cursor INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    chat TEXT NOT NULL,
    at INTEGER NOT NULL,
    -- A terminal has printed it.
    shown INTEGER NOT NULL DEFAULT 0,
    entry TEXT NOT NULL
) STRICT;
CREATE INDEX delivered_by_chat ON delivered (chat, cursor);
