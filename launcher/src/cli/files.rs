//! The `files` commands: their arguments, and the printing of their results as they come.

use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::process::ExitCode;

use clap::Subcommand;
use snapblk_cache::Result;
use snapblk_cache::model::name::Reference;

use super::output::{Output, json_text};
use super::pages::Pages;
use super::{human, json};
use crate::engine::commands::files;
use crate::engine::host::Host;

#[derive(Debug, Subcommand)]
pub enum Files {
    /// List a folder of a snapshot, or show one file's type, mode, owner, size and time
    Ls {
        /// The snapshot, on this host or in the store
        snapshot: Reference,
        /// The folder or the file
        #[arg(default_value = "/")]
        path: OsString,
    },
    /// Write a file of a snapshot to standard output
    Cat {
        /// The snapshot, on this host or in the store
        snapshot: Reference,
        /// The file
        path: OsString,
    },
    /// List the files that were added, modified or deleted between two snapshots
    Diff {
        /// The snapshot to compare from
        a: Reference,
        /// The snapshot to compare to
        b: Reference,
    },
}

pub fn run(host: &Host, command: Files, output: Output) -> Result<ExitCode> {
    let output = output.ignore_quiet_if(true);
    let lines = |page: &[String]| page.join("\n");
    match command {
        Files::Ls { snapshot, path } => {
            let mut pages = Pages::new(output, "entries", lines);
            let listed = files::list(host, &snapshot, path, |file| {
                pages.add(&file, json::File::from, human::file_row);
                Ok(())
            });
            pages.finish(listed, json::FilesListed::new, |_, page| lines(page))
        }
        Files::Cat { snapshot, path } => {
            let read = files::read(host, &snapshot, path, io::stdout().as_fd())?;
            if output.json {
                output.print(&json_text(&json::FileRead::from(&read)));
            }
            Ok(ExitCode::SUCCESS)
        }
        Files::Diff { a, b } => {
            let mut pages = Pages::new(output, "changes", lines);
            let compared = files::diff(host, &a, &b, |changed| {
                pages.add(&changed, json::FileChange::from, human::change_row);
                Ok(())
            });
            pages.finish(compared, json::FilesCompared::new, |_, page| {
                human::last_changes(page)
            })
        }
    }
}
