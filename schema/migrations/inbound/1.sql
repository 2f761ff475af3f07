CREATE TABLE incoming (
    seq INTEGER PRIMARY KEY,
    nonce INTEGER NOT NULL,
    -- Namespaced by chat, so that a redelivered event is a no-op.
    id TEXT NOT NULL UNIQUE,
    at INTEGER NOT NULL,
    -- 0 for context, which wakes nothing.
    trigger INTEGER NOT NULL,
    -- Rows with one route can share a turn, and wait behind each other.
    route TEXT NOT NULL,
    -- It shares its turn with no other row.
    alone INTEGER NOT NULL,
    -- NULL while pending.
    outcome TEXT,
    tries INTEGER NOT NULL DEFAULT 0,
    retry_at INTEGER,
    -- The sender has heard that the sandbox cannot start.
    told INTEGER NOT NULL DEFAULT 0,
    origin TEXT NOT NULL,
    message TEXT NOT NULL
) STRICT;
CREATE INDEX incoming_pending ON incoming (trigger, seq) WHERE outcome IS NULL;
CREATE INDEX incoming_waiting ON incoming (retry_at) WHERE outcome IS NULL AND retry_at IS NOT NULL;

CREATE TABLE outgoing (
    seq INTEGER PRIMARY KEY,
    id BLOB NOT NULL UNIQUE,
    at INTEGER NOT NULL,
    -- Rows of one lane are delivered in order.
    lane TEXT NOT NULL,
    status TEXT NOT NULL,
    deliver_after INTEGER,
    progress TEXT NOT NULL,
    retry_at INTEGER,
    parcel TEXT NOT NULL
) STRICT;
CREATE INDEX outgoing_pending ON outgoing (lane, seq) WHERE status = 'pending';
CREATE INDEX outgoing_failed ON outgoing (seq) WHERE status = 'failed';
