//! The command line: parses it, calls the engine or the VM's code, and prints the result.
//!
//! [`args`] and [`flags`] declare the commands, and [`entry`] has each binary's `main`. Most
//! commands then go through [`dispatch`], and are printed by [`json`] or by [`human`].

mod args;
mod dispatch;
mod doctor;
mod entry;
mod export_format;
mod file_words;
mod files;
mod flags;
mod global;
mod human;
mod json;
mod log;
mod manual;
mod output;
mod pages;
mod parse;
mod prometheus;
mod reach;
mod remote;
mod stdio;
mod terminal;
mod values;

pub use self::entry::{backend_main, snapblk_main, snapshotter_main};
