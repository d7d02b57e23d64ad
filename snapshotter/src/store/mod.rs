//! Objects in an S3 bucket or a directory, behind one blocking interface.

mod directory;
mod errors;
mod file_body;
mod interface;
pub mod keys;
mod opener;
mod pending_file;
mod s3;

#[cfg(feature = "simulation")]
pub use self::errors::archived;
pub use self::errors::no_conditions;
pub use self::file_body::FileBody;
pub use self::interface::{
    Body, Created, Listed, MAX_BATCH_KEYS, Peeked, Store, Unfinished, Upload,
};
pub use self::opener::Stores;
