//! The journal's file: lines of JSON, each with its own checksum.
//!
//! ```text
//! CHECKSUM {"fact":[SUBJECT,FACT]}    what is now known about a subject, or null for nothing
//! CHECKSUM {"end":{…,"sequence":N}}   the lines above are the catalog as of its transaction N
//! ```
//!
//! A later line about a subject replaces an earlier one. Every write finishes with an `end`, so the
//! last line alone says how far the journal has come.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Take};
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use super::facts::{Fact, Facts};
use super::subject::Subject;
use crate::Result;
use crate::host::medium;
use crate::host::root::Root;
use crate::model::block::index;
use crate::model::error::if_present;
use crate::model::format::{self, JsonHeader};

/// A checksum is this many hexadecimal digits of the BLAKE3 of a line's JSON.
const CHECKSUM_DIGITS: usize = 16;
/// How much is read to find the last line. No `end` is this long.
const TAIL_BYTES: u64 = 512;
/// The journal is compacted once it has doubled, and grown by this much more.
const SLACK_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Fact(Subject, Option<Fact>),
    End(End),
}

/// The line that finishes each write.
#[derive(Clone, Serialize, Deserialize)]
struct End {
    #[serde(flatten)]
    format: JsonHeader,
    /// The catalog's last transaction that the journal has.
    sequence: i64,
    /// The length of the facts when the journal was last written whole.
    rewritten_bytes: u64,
}

/// What is now known about a subject.
pub(super) struct Update {
    pub subject: Subject,
    /// `None` if the catalog no longer has the subject.
    pub fact: Option<Fact>,
}

/// All that a journal says.
#[derive(Default)]
pub(super) struct Contents {
    pub facts: Facts,
    /// The transaction that its last undamaged `end` names.
    pub sequence: Option<i64>,
    pub damaged_lines: usize,
}

/// A journal that can be appended to, because its last line is an undamaged `end`.
pub(super) struct Journal {
    file: File,
    length: u64,
    end: End,
}

impl Journal {
    /// Returns `None` if the root has no journal, or if its last write was cut short or is damaged.
    pub fn open(root: &Root) -> Result<Option<Self>> {
        let opened = File::options().read(true).write(true).open(root.journal());
        let Some(file) = if_present(opened)? else {
            return Ok(None);
        };
        let length = file.metadata()?.len();

        let tail_start = length.saturating_sub(TAIL_BYTES);
        let mut tail = vec![0; index(length - tail_start)];
        file.read_exact_at(&mut tail, tail_start)?;

        let Some(line) = last_line(&tail) else {
            return Ok(None);
        };
        let Some(Line::End(end)) = decode(line)? else {
            return Ok(None);
        };
        Ok(Some(Self { file, length, end }))
    }

    /// The catalog's last transaction that the journal has.
    pub fn sequence(&self) -> i64 {
        self.end.sequence
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// The file's length when it was opened.
    pub fn length(&self) -> u64 {
        self.length
    }

    /// Whether most of its lines will probably have been replaced by later ones, once it has grown by `coming_bytes`.
    pub fn is_worth_compacting(&self, coming_bytes: u64) -> bool {
        self.length + coming_bytes > 2 * self.end.rewritten_bytes + SLACK_BYTES
    }

    /// Adds what has changed up to the transaction `sequence`, without syncing it.
    pub fn append(&self, updates: Vec<Update>, sequence: i64) -> Result<()> {
        let mut bytes = Vec::new();
        for update in updates {
            encode(&Line::Fact(update.subject, update.fact), &mut bytes)?;
        }
        let end = End {
            sequence,
            ..self.end.clone()
        };
        encode(&Line::End(end), &mut bytes)?;

        medium::write(&self.file, &bytes, self.length)?;
        Ok(())
    }

    /// Appends the lines from `offset` on to a new journal, for which [`write_whole`] has returned `rewritten_bytes`.
    pub fn copy_tail(&self, offset: u64, new: &File, rewritten_bytes: u64) -> Result<()> {
        let mut bytes = vec![0; index(self.length.saturating_sub(offset))];
        self.file.read_exact_at(&mut bytes, offset)?;
        let end = End {
            rewritten_bytes,
            ..self.end.clone()
        };
        encode(&Line::End(end), &mut bytes)?;

        medium::write(new, &bytes, new.metadata()?.len())?;
        Ok(())
    }

    pub fn sync(&self) -> io::Result<()> {
        medium::sync(&self.file)
    }
}

/// The last transaction that the root's journal has, if it has any.
pub(super) fn last_sequence(root: &Root) -> Result<Option<i64>> {
    if let Some(journal) = Journal::open(root)? {
        return Ok(Some(journal.sequence()));
    }
    // The last write may be under way, torn or damaged, and an earlier `end` still counts. Other commands wait for
    // our caller, so no line before that one is parsed.
    let bytes = if_present(fs::read(root.journal()))?.unwrap_or_default();
    for line in bytes.rsplit(|&byte| byte == b'\n') {
        if let Some(Line::End(end)) = decode(line)? {
            return Ok(Some(end.sequence));
        }
    }
    Ok(None)
}

/// Durably replaces the journal with one that has these facts, as of the transaction `sequence`.
pub(super) fn rewrite(root: &Root, facts: Facts, sequence: i64) -> Result<()> {
    let pending = root.journal().with_extension("pending");
    write_whole(&medium::open_or_create(&pending)?, facts, sequence)?;
    fs::rename(pending, root.journal())?;
    medium::sync_folder(root.path())?;
    Ok(())
}

/// Makes a file a journal with these facts, and syncs it. Returns the length of the facts.
pub(super) fn write_whole(file: &File, facts: Facts, sequence: i64) -> Result<u64> {
    let mut bytes = Vec::new();
    for (subject, fact) in facts {
        encode(&Line::Fact(subject, Some(fact)), &mut bytes)?;
    }
    let rewritten_bytes = bytes.len() as u64;
    let end = End {
        format: format::JOURNAL.json_header(),
        sequence,
        rewritten_bytes,
    };
    encode(&Line::End(end), &mut bytes)?;

    medium::overwrite(file, &bytes)?;
    medium::sync(file)?;
    Ok(rewritten_bytes)
}

/// Reads the whole journal, and skips the lines that are damaged. A root without a journal has no
/// facts.
pub(super) fn read(root: &Root) -> Result<Contents> {
    parse(present_lines(root)?)
}

/// The journal as it is now, without what is appended or rewritten later.
pub(super) fn present_lines(root: &Root) -> io::Result<Option<Take<File>>> {
    let Some(file) = if_present(File::open(root.journal()))? else {
        return Ok(None);
    };
    let length = file.metadata()?.len();
    Ok(Some(file.take(length)))
}

/// Like [`read`], for lines such as those from [`present_lines`].
pub(super) fn parse(lines: Option<impl Read>) -> Result<Contents> {
    let mut contents = Contents::default();
    let Some(file) = lines else {
        return Ok(contents);
    };

    for line in BufReader::new(file).split(b'\n') {
        match decode(&line?)? {
            Some(Line::Fact(subject, Some(fact))) => {
                contents.facts.insert(subject, fact);
            }
            Some(Line::Fact(subject, None)) => {
                contents.facts.remove(&subject);
            }
            Some(Line::End(end)) => contents.sequence = Some(end.sequence),
            None => contents.damaged_lines += 1,
        }
    }
    Ok(contents)
}

/// The last line of `text`, or `None` if that line is unfinished.
fn last_line(text: &[u8]) -> Option<&[u8]> {
    let lines = text.strip_suffix(b"\n")?;
    lines.rsplit(|&byte| byte == b'\n').next()
}

fn encode(line: &Line, out: &mut Vec<u8>) -> io::Result<()> {
    let json = serde_json::to_vec(line)?;
    out.extend(checksum(&json).as_bytes());
    out.push(b' ');
    out.extend(json);
    out.push(b'\n');
    Ok(())
}

/// Returns `None` for a line that is damaged. Fails on an `end` in a later release's format.
fn decode(line: &[u8]) -> Result<Option<Line>> {
    let Some(json) = checked_json(line) else {
        return Ok(None);
    };
    let Ok(line) = serde_json::from_slice(json) else {
        return Ok(None);
    };
    if let Line::End(end) = &line {
        format::JOURNAL.check_header(&end.format)?;
    }
    Ok(Some(line))
}

/// The JSON of a line, if it matches the line's checksum.
fn checked_json(line: &[u8]) -> Option<&[u8]> {
    let (expected, rest) = line.split_at_checked(CHECKSUM_DIGITS)?;
    let json = rest.strip_prefix(b" ")?;
    if expected != checksum(json).as_bytes() {
        return None;
    }
    Some(json)
}

fn checksum(json: &[u8]) -> String {
    blake3::hash(json).to_hex()[..CHECKSUM_DIGITS].into()
}
