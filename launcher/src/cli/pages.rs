//! Prints a result that starts with a list of any length, one page at a time.
//!
//! As JSON it is one object all the same. If the command fails after the first page, that object ends with `error`.

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use serde::Serialize;
use snapblk_cache::Result;

use super::output::{Output, json_text};
use super::{json, terminal};

/// A page is full once it has this many items, or this many bytes.
const PAGE_ITEMS: usize = 1000;
const PAGE_BYTES: usize = 1 << 20;

pub struct Pages<F> {
    output: Output,
    /// The list's name in JSON.
    field: &'static str,
    /// The text of any page but the last.
    page_to_text: F,
    /// The items that have not been printed, each as JSON or as text.
    page: Vec<String>,
    page_bytes: usize,
    has_printed: bool,
    has_reader: bool,
}

impl<F: Fn(&[String]) -> String> Pages<F> {
    /// With `--quiet`, this prints only JSON.
    pub fn new(output: Output, field: &'static str, page_to_text: F) -> Self {
        Self {
            output,
            field,
            page_to_text,
            page: Vec::new(),
            page_bytes: 0,
            has_printed: false,
            has_reader: output.json || !output.quiet,
        }
    }

    /// Whether anything that is added will be read.
    pub fn has_reader(&self) -> bool {
        self.has_reader
    }

    pub fn add<'a, T, J: Serialize>(
        &mut self,
        item: &'a T,
        to_json: impl FnOnce(&'a T) -> J,
        to_text: impl FnOnce(&'a T) -> String,
    ) {
        if self.page.len() == PAGE_ITEMS || self.page_bytes >= PAGE_BYTES {
            self.print_page();
        }
        let item = if self.output.json {
            json_text(&to_json(item))
        } else {
            to_text(item)
        };
        self.page_bytes += item.len();
        self.page.push(item);
    }

    /// Prints the last page and the rest of the result. `to_json` gives an object with the other fields.
    pub fn finish<T, J: Serialize>(
        mut self,
        result: Result<T>,
        to_json: impl FnOnce(&T) -> J,
        to_text: impl FnOnce(&T, &[String]) -> String,
    ) -> Result<ExitCode> {
        match result {
            Ok(_) if !self.has_reader => {}
            Ok(rest) if self.output.json => self.end_json(&to_json(&rest)),
            Ok(rest) => {
                self.output.print(&to_text(&rest, &self.page));
            }
            Err(error) if self.has_printed && self.output.json => {
                self.end_json(&json::Failure::from(&error));
                return Ok(ExitCode::from(error.code.exit_status()));
            }
            Err(error) => {
                if self.has_printed {
                    self.print_page();
                }
                return Err(error);
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    fn print_page(&mut self) {
        if self.has_reader {
            if io::stdout().is_terminal() {
                terminal::hide_progress();
            }
            self.has_reader = if self.output.json {
                self.output.write(&self.page_as_json())
            } else {
                self.output.print(&(self.page_to_text)(&self.page))
            };
        }
        self.has_printed = true;
        self.page.clear();
        self.page_bytes = 0;
    }

    /// A page is printed only once there is another item, so no page but the first can be empty.
    fn page_as_json(&self) -> String {
        let items = self.page.join(",");
        if self.has_printed {
            format!(",{items}")
        } else {
            format!("{{\"{}\":[{items}", self.field)
        }
    }

    fn end_json(&self, rest: &impl Serialize) {
        let rest = json_text(rest);
        let fields = rest.strip_prefix('{').expect("it is an object");
        self.output
            .print(&format!("{}],{fields}", self.page_as_json()));
    }
}
