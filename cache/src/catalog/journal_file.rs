//! The journal's file: lines of JSON, each behind its own checksum.
//!
//! ```text
//! CHECKSUM {"fact":[SUBJECT,FACT]}    what is now known of a subject, or null for nothing
//! CHECKSUM {"end":{…,"sequence":N}}   the lines above are the catalog as of its transaction N
//! ```
//!
//! A later line about a subject replaces an earlier one. Every write ends with an `end`, so the last line alone
//! says how far the journal has come.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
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

const CHECKSUM_DIGITS: usize = 16;
/// Longer than any `end`.
const TAIL_BYTES: u64 = 512;
/// The journal is rewritten once it has doubled, and grown by this much more.
const SLACK_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Fact(Subject, Option<Fact>),
    End(End),
}

/// The line that ends each write.
#[derive(Clone, Serialize, Deserialize)]
pub struct End {
    #[serde(flatten)]
    format: JsonHeader,
    /// The catalog's last transaction that the journal has.
    pub sequence: i64,
    /// The length of the facts when the journal was last written whole.
    rewritten_bytes: u64,
}

/// All that a journal says.
#[derive(Default)]
pub struct Contents {
    pub facts: Facts,
    /// That of its last sound `end`.
    pub sequence: Option<i64>,
    pub damaged_lines: usize,
}

/// A journal whose last line is a sound `end`.
pub struct Journal {
    file: File,
    bytes: u64,
    pub end: End,
}

impl Journal {
    /// Returns `None` if the root has no journal, or its last write was cut short or is damaged.
    pub fn open(root: &Root) -> Result<Option<Self>> {
        let Some(file) = if_present(File::options().read(true).write(true).open(root.journal()))?
        else {
            return Ok(None);
        };
        let bytes = file.metadata()?.len();
        let start = bytes.saturating_sub(TAIL_BYTES);
        let mut tail = vec![0; index(bytes - start)];
        file.read_exact_at(&mut tail, start)?;
        let last_line = tail
            .strip_suffix(b"\n")
            .and_then(|tail| tail.rsplit(|&byte| byte == b'\n').next());
        match last_line.map(decode).transpose()?.flatten() {
            Some(Line::End(end)) => Ok(Some(Self { file, bytes, end })),
            _ => Ok(None),
        }
    }

    /// Whether most of its lines have been replaced by later ones.
    pub fn is_worth_rewriting(&self) -> bool {
        self.bytes > 2 * self.end.rewritten_bytes + SLACK_BYTES
    }

    /// Adds what has changed up to the transaction `sequence`.
    pub fn append(&self, changes: Vec<(Subject, Option<Fact>)>, sequence: i64) -> Result<()> {
        let mut bytes = Vec::new();
        for (subject, fact) in changes {
            encode(&Line::Fact(subject, fact), &mut bytes)?;
        }
        encode(
            &Line::End(End {
                sequence,
                ..self.end.clone()
            }),
            &mut bytes,
        )?;
        Ok(medium::write(&self.file, &bytes, self.bytes)?)
    }

    pub fn sync(&self) -> Result<()> {
        Ok(medium::sync(&self.file)?)
    }
}

/// Durably replaces the journal with one that has these facts, as of the transaction `sequence`.
pub fn rewrite(root: &Root, facts: Facts, sequence: i64) -> Result<()> {
    let mut bytes = Vec::new();
    for (subject, fact) in facts {
        encode(&Line::Fact(subject, Some(fact)), &mut bytes)?;
    }
    let end = End {
        format: format::JOURNAL.json_header(),
        sequence,
        rewritten_bytes: bytes.len() as u64,
    };
    encode(&Line::End(end), &mut bytes)?;

    let pending = root.journal().with_extension("pending");
    let file = File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(&pending)?;
    medium::write(&file, &bytes, 0)?;
    file.set_len(bytes.len() as u64)?;
    medium::sync(&file)?;
    fs::rename(pending, root.journal())?;
    Ok(medium::sync_folder(root.path())?)
}

/// Reads the whole journal, and passes over the lines that are damaged. A root without one has no facts.
pub fn read(root: &Root) -> Result<Contents> {
    let mut contents = Contents::default();
    let Some(file) = if_present(File::open(root.journal()))? else {
        return Ok(contents);
    };
    for line in BufReader::new(file).split(b'\n') {
        match decode(&line?)? {
            Some(Line::Fact(subject, Some(fact))) => _ = contents.facts.insert(subject, fact),
            Some(Line::Fact(subject, None)) => _ = contents.facts.remove(&subject),
            Some(Line::End(end)) => contents.sequence = Some(end.sequence),
            None => contents.damaged_lines += 1,
        }
    }
    Ok(contents)
}

fn encode(line: &Line, out: &mut Vec<u8>) -> io::Result<()> {
    let json = serde_json::to_vec(line)?;
    out.extend(checksum(&json).as_bytes());
    out.push(b' ');
    out.extend(json);
    out.push(b'\n');
    Ok(())
}

/// Returns `None` for a line that is damaged. The `end` of a later release's journal is an error.
fn decode(line: &[u8]) -> Result<Option<Line>> {
    let Some((expected, [b' ', json @ ..])) = line.split_at_checked(CHECKSUM_DIGITS) else {
        return Ok(None);
    };
    if expected != checksum(json).as_bytes() {
        return Ok(None);
    }
    let line = serde_json::from_slice(json).ok();
    if let Some(Line::End(end)) = &line {
        format::JOURNAL.check_header(&end.format)?;
    }
    Ok(line)
}

fn checksum(json: &[u8]) -> String {
    blake3::hash(json).to_hex()[..CHECKSUM_DIGITS].into()
}
