//! The result of `inspect`. Text that may come from a store or an image is escaped.

use indicatif::BinaryBytes;
use snapblk_backend::owner::control::Status;
use snapblk_cache::catalog::{Entry, Vm, Volume};

use super::table::Table;
use super::words::{layer_state, push_state, size_or_dash, whole_seconds, yes_or_no};
use crate::engine::commands::inspect::{Inspection, LayerReport};
use crate::engine::location::Location;

pub fn inspection(inspection: &Inspection) -> String {
    let record = &inspection.entry.record;
    let mut table = Table::default();

    add_record(&mut table, &inspection.entry);
    add_location(&mut table, &inspection.location);
    if let Some(vm) = record.current_vm() {
        add_vm(&mut table, vm);
    }
    if inspection.location.pinned {
        table.row(&[&"pinned", &"yes"]);
    }
    if let Some(parent) = record.parent {
        table.row(&[&"parent", &parent]);
    }
    for known in &inspection.generations {
        let place = format!("{}@{} in {}", known.name, known.generation, known.store);
        table.row(&[&"pushed", &place]);
    }
    if let Some(server) = &inspection.server {
        add_server(&mut table, server);
    }
    table.row(&[&"removal frees", &BinaryBytes(inspection.exclusive_bytes)]);

    table.blank_line();
    add_layers(&mut table, &inspection.stack);
    table.finish()
}

fn add_record(table: &mut Table, entry: &Entry) {
    let record = &entry.record;
    table.row(&[&record.kind, entry]);
    table.row(&[&"id", &record.id]);
    table.row(&[&"size", &BinaryBytes(record.size_bytes)]);
    table.row(&[&"created", &whole_seconds(&record.created)]);

    if let Some(expires) = &record.details.expires {
        table.row(&[&"expires", &whole_seconds(expires)]);
    }
    for (key, value) in &record.details.labels {
        let label = format!("{}={}", key.escape_debug(), value.escape_debug());
        table.row(&[&"label", &label]);
    }
    if let Some(image) = &record.details.image {
        let source = image.source.escape_debug();
        let digest = image.digest.escape_debug();
        table.row(&[&"image", &format!("{source} ({digest})")]);
    }
}

fn add_location(table: &mut Table, location: &Location) {
    if let Some(persistence) = &location.persistence {
        let text = format!("{}; pushed: {}", persistence.store, push_state(location));
        table.row(&[&"persists to", &text]);
        if let Some(saved_as) = &persistence.saved_as {
            table.row(&[&"saved as", saved_as]);
        }
        if let Some(length) = persistence.lease {
            table.row(&[&"lease", &format!("{:?}", length.whole())]);
        }
    }
    let missing_bytes = location.residency.missing_bytes;
    if missing_bytes > 0 {
        table.row(&[&"only in the store", &BinaryBytes(missing_bytes)]);
    }
}

fn add_vm(table: &mut Table, vm: &Vm) {
    let size = BinaryBytes(vm.memory.size_bytes);
    let vmm = vm.platform.vmm.as_deref().unwrap_or("a VMM").escape_debug();
    let cpu = vm.platform.cpu.escape_debug();
    table.row(&[&"memory", &format!("{size}, from {vmm} on {cpu}")]);

    for Volume { attachment, .. } in &vm.volumes {
        let mut text = attachment.disk.to_string();
        if let Some(path) = &attachment.path {
            text.push_str(&format!(" on {}", path.escape_debug()));
        }
        if attachment.read_only {
            text.push_str(", read-only");
        }
        table.row(&[&"volume", &text]);
    }
}

fn add_server(table: &mut Table, server: &Status) {
    let path = server.socket.as_deref().or(server.file.as_deref());
    let place = path.unwrap_or("an inherited socket");
    let vmm = if server.attached {
        "a VMM is attached"
    } else {
        "no VMM is attached"
    };
    let text = format!("by process {} on {place}; {vmm}", server.pid);
    table.row(&[&"served", &text]);

    if let Some(reason) = &server.stalled {
        table.row(&[&"STALLED", reason]);
    }
}

/// Shows the stack from the top down.
fn add_layers(table: &mut Table, stack: &[LayerReport]) {
    table.header(&[
        "LAYER",
        "PART",
        "STATE",
        "ON THIS HOST",
        "IN THE STORE",
        "SHARED",
    ]);
    table.allow_leaving_out(&["SHARED", "PART"]);
    for layer in stack.iter().rev() {
        table.row(&[
            &layer.id,
            &layer.part,
            &layer_state(layer.state),
            &BinaryBytes(layer.allocated_bytes),
            &size_or_dash(layer.stored_bytes),
            &yes_or_no(layer.shared),
        ]);
    }
}
