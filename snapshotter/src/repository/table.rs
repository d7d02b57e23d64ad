//! A sorted map that takes bounded memory, for what a walk through a whole store must remember.
//!
//! It is a temporary SQLite database. That gets a file, which has no name, only once it outgrows its cache. So a small
//! store needs no space on the host.

use std::marker::PhantomData;

use rusqlite::{Connection, ErrorCode, OptionalExtension, Row};
use serde::Serialize;
use serde::de::DeserializeOwned;
use snapblk_cache::{Code, Error, Result};

use crate::store::MAX_BATCH_KEYS;

/// Nothing is ever committed or rolled back. Each table has a cache of 4 MiB.
const SET_UP: &str = "
    PRAGMA cache_size = -4096;
    PRAGMA journal_mode = OFF;
    CREATE TABLE rows (key TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID;
    BEGIN";
/// A batch ends early once its values are this long.
const MAX_BATCH_BYTES: usize = 4 << 20;

/// The key of a table, which is sorted by its text. That text is never empty.
pub trait Key {
    fn to_text(&self) -> String;
    fn from_text(text: String) -> Self;
}

impl Key for String {
    fn to_text(&self) -> String {
        self.clone()
    }

    fn from_text(text: String) -> Self {
        text
    }
}

/// The value of a table, which is kept as JSON.
pub trait Value: Serialize + DeserializeOwned {}

impl<V: Serialize + DeserializeOwned> Value for V {}

pub struct Table<K, V = ()> {
    db: Connection,
    types: PhantomData<(K, V)>,
}

impl<K: Key, V: Value> Table<K, V> {
    pub fn new() -> Result<Self> {
        let db = Connection::open("").map_err(explain)?;
        db.execute_batch(SET_UP).map_err(explain)?;
        Ok(Self {
            db,
            types: PhantomData,
        })
    }

    pub fn insert(&mut self, key: &K, value: &V) -> Result<()> {
        let value = serde_json::to_string(value).map_err(std::io::Error::from)?;
        // A row that stays as it is need not be written again.
        let upsert = "INSERT INTO rows VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = ?2 WHERE value != ?2";
        let mut statement = self.db.prepare_cached(upsert).map_err(explain)?;
        statement.execute([key.to_text(), value]).map_err(explain)?;
        Ok(())
    }

    pub fn remove(&mut self, key: &K) -> Result<()> {
        let delete = "DELETE FROM rows WHERE key = ?";
        let mut statement = self.db.prepare_cached(delete).map_err(explain)?;
        statement.execute([key.to_text()]).map_err(explain)?;
        Ok(())
    }

    pub fn get(&self, key: &K) -> Result<Option<V>> {
        let value = self.text("SELECT value FROM rows WHERE key = ?", &key.to_text())?;
        value.as_deref().map(parse).transpose()
    }

    pub fn contains(&self, key: &K) -> Result<bool> {
        Ok(self.get(key)?.is_some())
    }

    /// The last key whose text is `prefix` followed by printable ASCII.
    pub fn last_with_prefix(&self, prefix: &str) -> Result<Option<K>> {
        let query = "SELECT key FROM rows WHERE key >= ?1 AND key < ?1 || char(127) ORDER BY key DESC LIMIT 1";
        Ok(self.text(query, prefix)?.map(K::from_text))
    }

    /// This reads the whole table.
    pub fn count(&self) -> Result<u64> {
        let count = |row: &Row<'_>| row.get(0).map(i64::cast_unsigned);
        let query = "SELECT count(*) FROM rows";
        self.db.query_row(query, [], count).map_err(explain)
    }

    /// All the rows in order, in batches of at most [`MAX_BATCH_KEYS`].
    pub fn batches(&self) -> impl Iterator<Item = Result<Vec<(K, V)>>> {
        let mut last_key = String::new();
        std::iter::from_fn(move || match self.batch_after(&last_key) {
            Ok(batch) => {
                last_key = batch.last()?.0.to_text();
                Some(Ok(batch))
            }
            Err(error) => Some(Err(error)),
        })
    }

    fn batch_after(&self, key: &str) -> Result<Vec<(K, V)>> {
        let query = "SELECT key, value FROM rows WHERE key > ? ORDER BY key";
        let mut statement = self.db.prepare_cached(query).map_err(explain)?;
        let mut rows = statement.query([key]).map_err(explain)?;

        let mut batch = Vec::new();
        let mut bytes = 0;
        while batch.len() < MAX_BATCH_KEYS
            && bytes < MAX_BATCH_BYTES
            && let Some(row) = rows.next().map_err(explain)?
        {
            let key = row.get(0).map_err(explain)?;
            let value: String = row.get(1).map_err(explain)?;
            bytes += value.len();
            batch.push((K::from_text(key), parse(&value)?));
        }
        Ok(batch)
    }

    fn text(&self, query: &str, parameter: &str) -> Result<Option<String>> {
        let mut statement = self.db.prepare_cached(query).map_err(explain)?;
        let text = statement.query_row([parameter], |row| row.get(0));
        text.optional().map_err(explain)
    }
}

fn parse<V: DeserializeOwned>(json: &str) -> Result<V> {
    Ok(serde_json::from_str(json).map_err(std::io::Error::from)?)
}

fn explain(error: rusqlite::Error) -> Error {
    let code = match error.sqlite_error_code() {
        Some(ErrorCode::DiskFull) => Code::NoSpace,
        _ => Code::Failed,
    };
    code.error(format!(
        "cannot keep the store's list in a temporary file ({error}); set TMPDIR to a folder that has room"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_that_has_outgrown_its_cache_gives_each_row_once_and_in_order() {
        const ROWS: usize = 2500;
        let key = |number: usize| format!("key/{number:04}");
        let mut table = Table::new().unwrap();
        for number in (0..ROWS).rev().chain(0..10) {
            table.insert(&key(number), &"x".repeat(5000)).unwrap();
        }
        table.remove(&key(0)).unwrap();

        let batches: Vec<_> = table.batches().map(Result::unwrap).collect();
        assert!(batches.iter().all(|batch| batch.len() < MAX_BATCH_KEYS));
        let keys = batches.into_iter().flatten().map(|(key, _)| key);
        assert!(keys.eq((1..ROWS).map(key)));
        assert_eq!(table.last_with_prefix("key/1").unwrap(), Some(key(1999)));
        assert_eq!(table.last_with_prefix("key/3").unwrap(), None);
    }
}
