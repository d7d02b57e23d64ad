-- The ID that this host has found at each store's URL.
CREATE TABLE stores (url TEXT PRIMARY KEY, id BLOB NOT NULL) WITHOUT ROWID;
