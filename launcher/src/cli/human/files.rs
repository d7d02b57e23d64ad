//! The text of the `files` commands.

use snapblk_snapshotter::jobs::{ChangedFile, FileInfo, FileType};

use super::words::whole_seconds;
use crate::cli::file_words;

pub fn file_row(file: &FileInfo) -> String {
    let mut row = format!(
        "{} {:>5} {:>5} {:>10} {} {}",
        mode(file),
        file.uid,
        file.gid,
        file.size_bytes,
        whole_seconds(&file_words::modified(file)),
        escaped(file_words::name(file))
    );
    if let Some(target) = &file.target {
        row.push_str(&format!(" -> {}", escaped(target)));
    }
    row
}

pub fn change_row(changed: &ChangedFile) -> String {
    let change = file_words::change(changed.change);
    format!("{change:<8} {}", escaped(&changed.path))
}

/// The last page is empty only if all are.
pub fn last_changes(page: &[String]) -> String {
    if page.is_empty() {
        return "no files differ".into();
    }
    page.join("\n")
}

/// The type and the permissions, as `ls -l` shows them.
fn mode(file: &FileInfo) -> String {
    let mut text = String::from(match file.file_type {
        FileType::Regular => '-',
        FileType::Folder => 'd',
        FileType::Symlink => 'l',
        FileType::CharacterDevice => 'c',
        FileType::BlockDevice => 'b',
        FileType::Fifo => 'p',
        FileType::Socket => 's',
    });
    let has = |bit: u16| file.mode & bit != 0;
    for (shift, special_bit, special) in [(6, 0o4000, 's'), (3, 0o2000, 's'), (0, 0o1000, 't')] {
        text.push(if has(4 << shift) { 'r' } else { '-' });
        text.push(if has(2 << shift) { 'w' } else { '-' });
        text.push(match (has(special_bit), has(1 << shift)) {
            (true, true) => special,
            (true, false) => special.to_ascii_uppercase(),
            (false, true) => 'x',
            (false, false) => '-',
        });
    }
    text
}

/// A name with an escape for each backslash, each character that does not print, and each byte that is not UTF-8.
fn escaped(name: &[u8]) -> String {
    let mut text = String::new();
    for chunk in name.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '\'' | '"' => text.push(character),
                _ => text.extend(character.escape_debug()),
            }
        }
        for byte in chunk.invalid() {
            text.push_str(&format!("\\x{byte:02x}"));
        }
    }
    text
}
