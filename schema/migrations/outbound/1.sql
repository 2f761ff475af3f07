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
