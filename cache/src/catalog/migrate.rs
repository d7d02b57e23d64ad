//! Creates the catalog's tables, and brings those of an earlier release up to date.
//!
//! A keeper of an earlier release may be using the catalog, and it gives up its last push if `user_version` has
//! changed. So a migration only adds tables, and the version stays. For the same reason, a catalog that has had
//! more migrations than this release knows of can still be used.

use rusqlite::{Connection, Transaction, TransactionBehavior};

use crate::Result;
use crate::model::format;

/// "SBLK", so that `file` and we can tell the database from any other.
pub const APPLICATION_ID: u32 = 0x5342_4c4b;

/// In the order in which they run. Those of a release never change.
const MIGRATIONS: &[&str] = &[
    include_str!("migrations/1-journal.sql"),
    include_str!("migrations/2-objects.sql"),
    include_str!("migrations/3-stores.sql"),
    include_str!("migrations/4-attempts.sql"),
];

/// Whether the database has a catalog's tables.
pub fn is_created(db: &Connection) -> Result<bool> {
    Ok(version(db)? != 0)
}

/// Makes the tables of the first release in an empty database.
pub fn create(db: &Connection) -> Result<()> {
    db.execute_batch(&format!(
        "PRAGMA journal_mode = WAL; BEGIN IMMEDIATE; {}
         PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {}; COMMIT",
        include_str!("schema.sql"),
        format::CATALOG.number()
    ))?;
    Ok(())
}

/// Runs the migrations that the catalog has not had, all or none. Refuses a catalog that needs a later release.
pub fn migrate(db: &Connection) -> Result<()> {
    let requires: Vec<String> = db
        .prepare("SELECT feature FROM requires")?
        .query_map([], |row| row.get(0))?
        .collect::<rusqlite::Result<_>>()?;
    format::CATALOG.check(version(db)?, requires)?;
    if applied(db)? >= MIGRATIONS.len() {
        return Ok(());
    }
    let transaction = Transaction::new_unchecked(db, TransactionBehavior::Immediate)?;
    db.execute_batch("CREATE TABLE IF NOT EXISTS migrations (number INTEGER PRIMARY KEY)")?;
    for migration in MIGRATIONS.iter().skip(applied(db)?) {
        db.execute_batch(migration)?;
        db.execute_batch("INSERT INTO migrations DEFAULT VALUES")?;
    }
    Ok(transaction.commit()?)
}

fn version(db: &Connection) -> Result<u32> {
    Ok(db.query_row("PRAGMA user_version", [], |row| row.get(0))?)
}

fn applied(db: &Connection) -> Result<usize> {
    if !db
        .prepare("SELECT 1 FROM sqlite_schema WHERE name = 'migrations'")?
        .exists([])?
    {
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
