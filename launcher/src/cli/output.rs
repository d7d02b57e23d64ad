//! Where results and errors go, and in which form.

use std::io::{self, Write};
use std::process::ExitCode;

use serde::Serialize;
use snapblk_cache::Result;

use super::json;

#[derive(Clone, Copy, Debug, Default)]
pub struct Output {
    pub json: bool,
    pub quiet: bool,
    /// Standard output belongs to a guest or an image, so ours goes to standard error.
    pub stdout_has_data: bool,
    /// The exit status of every failure, in place of the one that the error's code gives.
    pub failure_status: Option<u8>,
}

impl Output {
    /// Prints what the user asked to see, even with `--quiet`. Returns false if the reader has
    /// gone.
    pub fn answer<'a, T, J: Serialize>(
        self,
        result: &'a T,
        to_json: impl FnOnce(&'a T) -> J,
        to_text: impl FnOnce(&'a T) -> String,
    ) -> bool {
        if self.json {
            self.print_json(&to_json(result))
        } else {
            self.print(&to_text(result))
        }
    }

    /// Prints that something was done, unless `--quiet` says not to. JSON is never silenced.
    pub fn confirm<'a, T, J: Serialize>(
        self,
        result: &'a T,
        to_json: impl FnOnce(&'a T) -> J,
        to_text: impl FnOnce(&'a T) -> String,
    ) {
        if self.json || !self.quiet {
            self.answer(result, to_json, to_text);
        }
    }

    /// When a command changes nothing, as in a dry run, its confirmation is its whole answer, and
    /// `--quiet` must not hide that.
    pub fn ignore_quiet_if(self, changes_nothing: bool) -> Self {
        Self {
            quiet: self.quiet && !changes_nothing,
            ..self
        }
    }

    /// Reports a failure, if there was one, and returns the exit status.
    pub fn finish(self, result: Result<ExitCode>) -> ExitCode {
        let error = match result {
            Ok(status) => return status,
            Err(error) => error,
        };
        if self.json {
            self.print_json(&json::Failure::from(&error));
        } else {
            // If standard error is closed, the exit status still reports the failure.
            let _ = writeln!(io::stderr(), "snapblk: {error}");
        }
        ExitCode::from(self.failure_status.unwrap_or(error.code.exit_status()))
    }

    /// Returns false if the reader has gone, as `head` does. That is no failure of the command.
    pub fn print(self, text: &str) -> bool {
        self.write(&format!("{}\n", text.trim_end()))
    }

    /// Like [`Self::print`], for text that need not end its line.
    pub fn write(self, text: &str) -> bool {
        let written = if self.stdout_has_data {
            io::stderr().write_all(text.as_bytes())
        } else {
            io::stdout().write_all(text.as_bytes())
        };
        written.is_ok()
    }

    /// Like [`Self::print`], for a line of JSON.
    pub fn print_json(self, value: &impl Serialize) -> bool {
        self.print(&json_text(value))
    }
}

pub fn json_text(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("results hold only text, numbers and lists")
}
