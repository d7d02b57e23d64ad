//! Creates the catalog's tables, and brings those of an earlier release up to date.
//!
//! A keeper of an earlier release may be using the catalog, and it gives up its last push if
//! `user_version` has changed. So a migration only adds tables, and the version stays the same. For
//! the same reason, a catalog that has had more migrations than this release knows can still be
//! used.

use rusqlite::{Connection, Transaction, TransactionBehavior};

use crate::Result;
use crate::model::format;

/// "SBLK" in ASCII, which tells a catalog from any other SQLite database.
pub(super) const APPLICATION_ID: u32 = 0x5342_4c4b;

/// The tables of the first release.
const SCHEMA: &str = include_str!("schema.sql");

/// The migrations, in the order in which they run. One that has been released never changes.
const MIGRATIONS: &[&str] = &[
    include_str!("migrations/1-journal.sql"),
    include_str!("migrations/2-objects.sql"),
    include_str!("migrations/3-stores.sql"),
    include_str!("migrations/4-attempts.sql"),
    include_str!("migrations/5-imports.sql"),
];

/// Whether the database has a catalog's tables.
pub(super) fn is_created(db: &Connection) -> Result<bool> {
    Ok(version(db)? != 0)
}

/// Makes the tables of the first release in an empty database.
pub(super) fn create(db: &Connection) -> Result<()> {
    let version = format::CATALOG.number();
    db.execute_batch(&format!(
        "PRAGMA journal_mode = WAL;
         BEGIN IMMEDIATE;
         {SCHEMA}
         PRAGMA application_id = {APPLICATION_ID};
         PRAGMA user_version = {version};
         COMMIT"
    ))?;
    Ok(())
}

/// Runs the migrations that the catalog has not had, either all or none of them. Refuses a catalog
/// that needs a later release.
pub(super) fn migrate(db: &Connection) -> Result<()> {
    let features = required_features(db)?;
    format::CATALOG.check(version(db)?, features)?;
    if applied(db)? >= MIGRATIONS.len() {
        return Ok(());
    }

    let transaction = Transaction::new_unchecked(db, TransactionBehavior::Immediate)?;
    db.execute_batch("CREATE TABLE IF NOT EXISTS migrations (number INTEGER PRIMARY KEY)")?;
    // They are counted again, since another process may have run them while we waited for the lock.
    for migration in MIGRATIONS.iter().skip(applied(db)?) {
        db.execute_batch(migration)?;
        db.execute_batch("INSERT INTO migrations DEFAULT VALUES")?;
    }
    transaction.commit()?;
    Ok(())
}

fn required_features(db: &Connection) -> rusqlite::Result<Vec<String>> {
    let mut statement = db.prepare("SELECT feature FROM requires")?;
    statement.query_map([], |row| row.get(0))?.collect()
}

fn version(db: &Connection) -> Result<u32> {
    Ok(db.query_row("PRAGMA user_version", [], |row| row.get(0))?)
}

/// The number of migrations that the catalog has had.
fn applied(db: &Connection) -> Result<usize> {
    let query = "SELECT 1 FROM sqlite_schema WHERE name = 'migrations'";
    let has_table = db.prepare(query)?.exists([])?;
    if !has_table {
        return Ok(0);
    }
    let count: u32 = db.query_row("SELECT count(*) FROM migrations", [], |row| row.get(0))?;
    Ok(count as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_release() -> Connection {
        let db = Connection::open_in_memory().unwrap();
        create(&db).unwrap();
        db
    }

    #[test]
    fn migrations_run_once_and_leave_the_first_releases_tables_and_version_alone() {
        let schema = |db: &Connection| -> Vec<Option<String>> {
            let mut query = db
                .prepare("SELECT sql FROM sqlite_schema ORDER BY rowid")
                .unwrap();
            query
                .query_map([], |row| row.get(0))
                .unwrap()
                .map(|sql| sql.unwrap())
                .collect()
        };
        let db = first_release();
        let before = schema(&db);
        migrate(&db).unwrap();
        migrate(&db).unwrap();
        assert_eq!(
            (applied(&db).unwrap(), version(&db).unwrap()),
            (MIGRATIONS.len(), 1)
        );
        assert!(schema(&db).starts_with(&before));
    }

    #[test]
    fn a_later_releases_added_tables_are_accepted_and_its_required_features_are_not() {
        let db = first_release();
        migrate(&db).unwrap();
        db.execute_batch("INSERT INTO migrations DEFAULT VALUES")
            .unwrap();
        migrate(&db).unwrap();
        db.execute_batch("INSERT INTO requires VALUES ('teleport')")
            .unwrap();
        assert!(migrate(&db).unwrap_err().message.contains("\"teleport\""));
    }
}
