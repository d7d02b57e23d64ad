-- The latest transactions, each with the subjects that it changed, as JSON. A row goes once the journal has a
-- later one, so the last row always stays and gives the catalog's own position.
CREATE TABLE changes (sequence INTEGER PRIMARY KEY, subjects TEXT NOT NULL);

-- Layers whose last record was removed or changed on purpose. This is the evidence on which they are deleted.
CREATE TABLE removed_layers (layer BLOB PRIMARY KEY) WITHOUT ROWID;
