//! Runs the commands that go through a whole store, and prints their results as they come.

use std::process::ExitCode;

use snapblk_cache::catalog::Entry;
use snapblk_cache::{Code, Result};
use snapblk_snapshotter::jobs::{Collect, Selection};

use super::output::Output;
use super::pages::Pages;
use super::{human, json};
use crate::engine::commands::{gc, list, remove};
use crate::engine::host::Host;

pub fn list(host: &Host, filter: &list::Filter, tree: bool, output: Output) -> Result<ExitCode> {
    if tree && !output.json {
        return list_as_tree(host, filter, output);
    }
    let mut pages = Pages::new(output.ignore_quiet_if(true), "entries", human::listing_page);
    let listed = list::list_remote(host, filter, |listed| {
        pages.add(&listed, json::Listed::from, human::listing_row);
        if pages.has_reader() {
            Ok(())
        } else {
            Err(Code::Failed.error("nobody reads the list"))
        }
    });
    if !pages.has_reader() {
        return Ok(ExitCode::SUCCESS);
    }
    pages.finish(listed, json::ListingRemote::new, human::listing_remote)
}

/// A tree cannot be drawn until all of it is known.
fn list_as_tree(host: &Host, filter: &list::Filter, output: Output) -> Result<ExitCode> {
    let mut entries = Vec::new();
    let unreadable = list::list_remote(host, filter, |listed| {
        entries.push(listed);
        Ok(())
    })?;
    let rows = human::tree_rows(&entries);
    output.print(&human::listing_remote(&unreadable, &rows));
    Ok(ExitCode::SUCCESS)
}

pub fn remove(
    host: &Host,
    selection: Selection,
    dry_run: bool,
    output: Output,
) -> Result<ExitCode> {
    let mut pages = Pages::new(output, "removed", |names| {
        human::removed_page(names, dry_run)
    });
    let removed = remove::remove_remote(host, selection, dry_run, |entry| {
        pages.add(&entry, json::Record::from, Entry::to_string);
        Ok(())
    });
    pages.finish(
        removed,
        |removed| json::RemovedRemote::new(removed, dry_run),
        |removed, names| human::removed_remote(removed, names, dry_run),
    )
}

pub fn collect(host: &Host, request: Collect, output: Output) -> Result<ExitCode> {
    let mut pages = Pages::new(output, "expired", human::expired_page);
    let collected = gc::gc_remote(host, request, |entry| {
        pages.add(&entry, json::Record::from, Entry::to_string);
        Ok(())
    });
    pages.finish(
        collected,
        json::CollectedRemote::new,
        human::collected_remote,
    )
}
