//! What is stored and fetched only once. Space is read from the filesystem, and not from `du`.

pub mod catalogue;
pub mod dead_data;
pub mod history;
pub mod images;
mod space;
mod tasks;
