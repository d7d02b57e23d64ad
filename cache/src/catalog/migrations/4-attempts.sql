-- The snapshots that a disk has tried to publish under a name. By them it knows its own generations, even after a
-- lost reply, and tells them from those of a copy of itself in another root.
CREATE TABLE attempts (
    disk     BLOB NOT NULL REFERENCES records ON DELETE CASCADE,
    store    TEXT NOT NULL,
    name     TEXT NOT NULL,
    snapshot BLOB NOT NULL,
    PRIMARY KEY (disk, store, name, snapshot)
) WITHOUT ROWID;
