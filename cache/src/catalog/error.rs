//! The catalog's errors, each of which says what to do.

use rusqlite::{ErrorCode, ffi};

use crate::{Code, Error};

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        let Some(failure) = error.sqlite_error() else {
            return Code::Failed.error(format!("catalog: {error}"));
        };
        let code = failure.code;
        let extended_code = failure.extended_code.get();

        // On a full disk, SQLite may fail to grow its shared index before it writes anything else.
        if code == ErrorCode::DiskFull || extended_code == ffi::SQLITE_IOERR_SHMSIZE {
            return Code::NoSpace.error(format!("catalog: {error}; free some space and try again"));
        }
        if code == ErrorCode::DatabaseBusy {
            let message = format!("catalog: {error}; a stopped snapblk process may hold it");
            return Code::Busy.error(message);
        }
        let is_damaged = matches!(code, ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase);
        let is_truncated = extended_code == ffi::SQLITE_IOERR_SHORT_READ;
        if is_damaged || is_truncated {
            return needs_recovery(&error.to_string());
        }
        Code::Failed.error(format!("catalog: {error}"))
    }
}

/// The error for a catalog that is lost or damaged, or that disagrees with the layers.
pub(super) fn needs_recovery(why: &str) -> Error {
    Code::Corrupt.error(format!(
        "the catalog cannot be used, since {why}; \
         nothing has been deleted; run \"snapblk recover\""
    ))
}

/// The error for a catalog that lacks a transaction which the journal has.
pub(super) fn behind_journal() -> Error {
    needs_recovery("it has lost its latest changes")
}
