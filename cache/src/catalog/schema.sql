-- Features that a release must know before it may open this catalog.
CREATE TABLE requires (feature TEXT PRIMARY KEY) WITHOUT ROWID;

-- Disks and snapshots. A record lives for as long as a name leads to it.
CREATE TABLE records (
    id         BLOB PRIMARY KEY,
    kind       TEXT NOT NULL CHECK (kind IN ('disk', 'snapshot')),
    size_bytes INTEGER NOT NULL,
    created    TEXT NOT NULL,
    parent     BLOB,
    -- JSON: its labels, when it expires, and its container image.
    details    TEXT NOT NULL,
    -- JSON: the VM that was suspended on it, or null.
    vm         TEXT NOT NULL
) WITHOUT ROWID;

-- The layers of each part of each record, bottom first. A disk's last one is its overlay.
CREATE TABLE stacks (
    record   BLOB NOT NULL REFERENCES records ON DELETE CASCADE,
    part     TEXT NOT NULL,
    position INTEGER NOT NULL,
    layer    BLOB NOT NULL,
    PRIMARY KEY (record, part, position)
) WITHOUT ROWID;
CREATE INDEX stacks_by_layer ON stacks (layer);

-- A local name has generation 0 and an empty store. Any other row is a generation that was pushed to
-- that store or pulled from it.
CREATE TABLE names (
    name       TEXT NOT NULL,
    generation INTEGER NOT NULL,
    store      TEXT NOT NULL,
    record     BLOB NOT NULL REFERENCES records ON DELETE CASCADE,
    PRIMARY KEY (name, generation, store)
) WITHOUT ROWID;
CREATE INDEX names_by_record ON names (record);

-- Where a copy of a layer lies in a store, and how that store was reached.
CREATE TABLE origins (
    layer  BLOB NOT NULL,
    store  TEXT NOT NULL,
    origin TEXT NOT NULL,
    PRIMARY KEY (layer, store)
) WITHOUT ROWID;

-- Snapshots whose layers are never evicted.
CREATE TABLE pins (record BLOB PRIMARY KEY REFERENCES records ON DELETE CASCADE) WITHOUT ROWID;

-- Persistent disks, each with where it stands with its store, as JSON.
CREATE TABLE persistent (
    disk     BLOB PRIMARY KEY REFERENCES records ON DELETE CASCADE,
    standing TEXT NOT NULL
) WITHOUT ROWID;

-- Holds that this host has written, or was about to. The store and the list of layers are JSON.
CREATE TABLE holds (
    id        BLOB PRIMARY KEY,
    store     TEXT NOT NULL,
    layers    TEXT NOT NULL,
    confirmed INTEGER NOT NULL
) WITHOUT ROWID;

-- The limits of the disks that have any, as JSON.
CREATE TABLE limits (
    disk   BLOB PRIMARY KEY REFERENCES records ON DELETE CASCADE,
    limits TEXT NOT NULL
) WITHOUT ROWID;
