-- Further objects that hold a layer in a store, beside the one in `origins`. Manifests may name different ones.
CREATE TABLE spare_origins (
    layer  BLOB NOT NULL,
    store  TEXT NOT NULL,
    key    TEXT NOT NULL,
    origin TEXT NOT NULL,
    PRIMARY KEY (layer, store, key)
) WITHOUT ROWID;

-- Objects that this host has found damaged, missing or archived. They count as no copy until a push repairs them.
CREATE TABLE damaged_origins (
    layer  BLOB NOT NULL,
    store  TEXT NOT NULL,
    key    TEXT NOT NULL,
    origin TEXT NOT NULL,
    PRIMARY KEY (layer, store, key)
) WITHOUT ROWID;
