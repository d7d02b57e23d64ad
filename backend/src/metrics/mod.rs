//! Counts what a disk does: its requests, their latencies, and which blocks a VM reads first.

mod meters;
mod readings;

pub use self::meters::Meters;
pub(crate) use self::meters::{Class, Count, Tally};
pub use self::readings::{Readings, Requests, bucket_seconds};
