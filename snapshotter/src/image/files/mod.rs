//! The files of a snapshot by their paths: finds, lists and compares them, and writes them as a tar.

pub mod compare;
pub mod lookup;
pub mod tar;
pub mod walk;
