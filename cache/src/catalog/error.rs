//! The catalog's failures, each with its remedy.

use rusqlite::{ErrorCode, ffi};

use crate::{Code, Error};

/// What to do about a catalog that is lost, or that disagrees with the layers.
const RECOVER_REMEDY: &str = "nothing has been deleted; run \"snapblk recover\"";

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        let failure = error
            .sqlite_error()
            .map(|failure| (failure.code, failure.extended_code.get()));
        let (code, remedy) = match failure {
            Some((ErrorCode::DiskFull, _) | (_, ffi::SQLITE_IOERR_SHMSIZE)) => {
                (Code::NoSpace, "; free some space and try again")
            }
            Some((ErrorCode::DatabaseBusy, _)) => {
                (Code::Busy, "; a stopped snapblk process may hold it")
            }
            Some(
                (ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase, _)
                | (_, ffi::SQLITE_IOERR_SHORT_READ),
            ) => {
                return lost(&error.to_string());
            }
            _ => (Code::Failed, ""),
        };
        code.error(format!("catalog: {error}{remedy}"))
    }
}

/// The error for a catalog that cannot be believed.
pub(super) fn lost(why: &str) -> Error {
    Code::Corrupt.error(format!(
        "the catalog cannot be used, since {why}; {RECOVER_REMEDY}"
    ))
}
