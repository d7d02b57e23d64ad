-- The layers that steps of imports have made. These two tables only help later imports to share, so the journal has
-- no copy of them.
CREATE TABLE import_steps (layer BLOB NOT NULL, key BLOB NOT NULL, PRIMARY KEY (layer, key)) WITHOUT ROWID;
CREATE INDEX import_steps_by_key ON import_steps (key);

-- The fingerprints of the largest files of each such layer.
CREATE TABLE imported_files (
    layer       BLOB NOT NULL,
    fingerprint INTEGER NOT NULL,
    PRIMARY KEY (layer, fingerprint)
) WITHOUT ROWID;
CREATE INDEX imported_files_by_fingerprint ON imported_files (fingerprint);
