//! The result of `du`.

use indicatif::BinaryBytes;
use snapblk_cache::space::usage::Usage;

use super::table::Table;
use super::words::count;

pub fn usage(usage: &Usage) -> String {
    if usage.entries.is_empty() {
        return "nothing matches".into();
    }
    let mut table = Table::with_header(&["NAME", "TOTAL", "ALONE", "SHARED"]);
    for (entry, space) in &usage.entries {
        table.row(&[
            entry,
            &BinaryBytes(space.total_bytes),
            &BinaryBytes(space.exclusive_bytes),
            &BinaryBytes(space.shared_bytes()),
        ]);
    }
    table.blank_line();
    table.line(format_args!(
        "{} with {} in all; removing all that is listed would free {}",
        count(usage.entries.len(), "name"),
        BinaryBytes(usage.together.total_bytes),
        BinaryBytes(usage.together.exclusive_bytes)
    ));
    table.finish()
}
