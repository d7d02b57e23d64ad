//! Text in aligned columns.

use std::fmt::Display;
use std::io::Write;

use tabwriter::TabWriter;

#[derive(Default)]
pub struct Table {
    /// One line for each row, with tabs between its cells.
    text: String,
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

    pub fn finish(self) -> String {
        let mut writer = TabWriter::new(Vec::new());
        writer
            .write_all(self.text.as_bytes())
            .expect("a vector takes any bytes");
        let aligned = writer.into_inner().expect("a vector takes any bytes");
        String::from_utf8_lossy(&aligned).into_owned()
    }
}
