//! Text in aligned columns.

use std::fmt::Display;
use std::io::{self, Write};

use tabwriter::TabWriter;

#[derive(Default)]
pub struct Table {
    /// One line for each row, with tabs between its cells.
    text: String,
    /// The titles of the columns that a narrow terminal goes without, the least useful first.
    optional_columns: &'static [&'static str],
}

impl Table {
    pub fn with_header(titles: &[&str]) -> Self {
        let mut table = Self::default();
        table.header(titles);
        table
    }

    pub fn header(&mut self, titles: &[&str]) {
        self.line(titles.join("\t"));
    }

    /// Names the columns to leave out, in this order, for as long as the table is wider than the terminal.
    pub fn allow_leaving_out(&mut self, titles: &'static [&'static str]) {
        self.optional_columns = titles;
    }

    pub fn row(&mut self, cells: &[&dyn Display]) {
        self.line(Self::join(cells));
    }

    /// A row as one text, which [`Self::line`] can add later.
    pub fn join(cells: &[&dyn Display]) -> String {
        let cells: Vec<String> = cells.iter().map(ToString::to_string).collect();
        cells.join("\t")
    }

    /// Adds a line that has no columns. The rows after it are aligned apart from those before it.
    pub fn line(&mut self, text: impl Display) {
        self.text.push_str(&format!("{text}\n"));
    }

    pub fn blank_line(&mut self) {
        self.line("");
    }

    pub fn finish(mut self) -> String {
        let mut aligned = align(&self.text);
        let Some(columns) = terminal_width() else {
            return aligned;
        };
        for title in self.optional_columns {
            if width_of_rows(&self.text, &aligned) <= columns {
                break;
            }
            self.text = without_column(&self.text, title);
            aligned = align(&self.text);
        }
        aligned
    }
}

fn align(text: &str) -> String {
    let mut writer = TabWriter::new(Vec::new());
    writer
        .write_all(text.as_bytes())
        .expect("a vector takes any bytes");
    let aligned = writer.into_inner().expect("a vector takes any bytes");
    String::from_utf8_lossy(&aligned).into_owned()
}

/// A pipe or a file has none, and gets every column.
fn terminal_width() -> Option<usize> {
    let size = rustix::termios::tcgetwinsize(io::stdout()).ok()?;
    (size.ws_col > 0).then_some(size.ws_col.into())
}

/// The width of the longest line that has columns.
fn width_of_rows(text: &str, aligned: &str) -> usize {
    let lines = text.lines().zip(aligned.lines());
    let rows = lines.filter(|(line, _)| line.contains('\t'));
    rows.map(|(_, row)| row.chars().count()).max().unwrap_or(0)
}

/// Takes a column out of its header, and out of each later line that has as many cells.
fn without_column(text: &str, title: &str) -> String {
    let mut position_and_count = None;
    let mut kept = String::new();
    for line in text.lines() {
        let mut cells: Vec<&str> = line.split('\t').collect();
        if position_and_count.is_none() {
            let position = cells.iter().position(|&cell| cell == title);
            position_and_count = position.map(|position| (position, cells.len()));
        }
        if let Some((position, count)) = position_and_count
            && cells.len() == count
        {
            cells.remove(position);
        }
        kept += &cells.join("\t");
        kept.push('\n');
    }
    kept
}
