//! The results of the commands that act on one disk, or on its VM.

use indicatif::BinaryBytes;
use snapblk_cache::catalog::Entry;

use super::transfer::{freeze_note, pushed, trim_note};
use super::words::count;
use crate::engine::commands::create::Created;
use crate::engine::commands::limit::Limited;
use crate::engine::commands::reload::Reloaded;
use crate::engine::commands::snapshot::Taken;
use crate::engine::serve::Event;
use crate::vm::guest::protocol::Totals;
use crate::vm::resize::Resized;
use crate::vm::run::control::Stopped;
use crate::vm::run::detach::Detached;

pub fn created(result: &Created) -> String {
    let disk = &result.entry;
    let size = BinaryBytes(disk.record.size_bytes);
    match result.resumed_from {
        Some(generation) => format!("created {disk}: {size}, resumed from {disk}@{generation}"),
        None => format!("created {disk}: {size}"),
    }
}

pub fn reverted(disk: &Entry) -> String {
    format!("reverted {disk}")
}

pub fn resized(result: &Resized) -> String {
    let disk = &result.entry;
    format!("resized {disk}: {}", BinaryBytes(disk.record.size_bytes))
}

pub fn resumed(disk: &Entry) -> String {
    format!("resumed {disk}")
}

pub fn taken(result: &Taken) -> String {
    let changed = BinaryBytes(result.changed_bytes);
    let mut text = format!("took {}: {changed} changed", result.entry);
    if let Some(memory_bytes) = result.memory_bytes {
        let memory = BinaryBytes(memory_bytes);
        text.push_str(&format!(" on the disk, and {memory} of memory stored"));
    }
    text.push_str(&trim_note(result.trim.as_ref()));
    text.push_str(&freeze_note(result.freeze.as_ref()));
    if let Some(push) = &result.push {
        text.push('\n');
        text.push_str(&pushed(push));
    }
    for other in &result.with {
        text.push('\n');
        text.push_str(&taken(other));
    }
    text
}

pub fn limited(result: &Limited) -> String {
    let mut limits = Vec::new();
    if let Some(requests) = result.limits.requests_per_second {
        limits.push(format!("{requests} requests a second"));
    }
    if let Some(bytes) = result.limits.bytes_per_second {
        limits.push(format!("{} a second", BinaryBytes(bytes)));
    }
    if let Some(bytes) = result.limits.max_overlay_bytes {
        limits.push(format!("{} in its overlay", BinaryBytes(bytes)));
    }
    if let Some(bytes) = result.limits.max_bytes {
        limits.push(format!("{} of its own data", BinaryBytes(bytes)));
    }

    if limits.is_empty() {
        format!("{} has no limits", result.entry)
    } else {
        format!("{} is limited to {}", result.entry, limits.join(", "))
    }
}

/// One line of the output of `serve` or `mount`.
pub fn event(event: &Event<'_>) -> String {
    match event {
        Event::Ready {
            name,
            file: Some(file),
            ..
        } => format!("mounted {name} on {file}"),
        Event::Ready { name, socket, .. } => {
            let socket = socket.as_deref().unwrap_or("the inherited socket");
            format!("serving {name} on {socket}")
        }
        Event::Pushed(result) => pushed(result),
    }
}

pub fn detached(result: &Detached) -> String {
    let disk = &result.entry;
    let verb = if result.resumed { "resumed" } else { "booted" };
    format!(
        "{verb} {disk}; \"snapblk attach {disk}\" joins its console, and \"snapblk stop {disk}\" \
         ends it"
    )
}

pub fn copied_files(totals: &Totals) -> String {
    let count = |number, noun| count(usize::try_from(number).unwrap_or(usize::MAX), noun);
    let text = format!(
        "copied {}: {}",
        count(totals.files, "file"),
        BinaryBytes(totals.bytes)
    );
    match totals.skipped {
        0 => text,
        skipped => format!("{text}; left out {}", count(skipped, "special file")),
    }
}

pub fn stopped(result: &Stopped) -> String {
    format!(
        "stopped {}: its command exited with {}",
        result.entry, result.exit_code
    )
}

pub fn reloaded(result: &Reloaded) -> String {
    if result.servers.is_empty() {
        return "nothing is served or mounted".into();
    }
    let mut lines = Vec::new();
    for server in &result.servers {
        let file = server.status.file.as_deref().unwrap_or_default();
        let subject = match &server.disk {
            Some(disk) => disk.to_string(),
            None => file.escape_debug().to_string(),
        };
        lines.push(match server.status.worker_pid {
            Some(pid) => format!("the worker of {subject} is now process {pid}"),
            None => format!("{subject} has no VM, and gets the installed worker with its next"),
        });
    }
    lines.join("\n")
}
