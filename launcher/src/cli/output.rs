//! Where results and errors go, and in which form.

use std::io::{self, Write};
use std::process::ExitCode;

use serde::Serialize;
use snapblk_cache::Result;

#[derive(Clone, Copy, Debug, Default)]
pub struct Output {
    pub json: bool,
    pub quiet: bool,
    /// Standard output belongs to a guest or an image, so ours goes to standard error.
    pub stdout_has_data: bool,
    /// The exit status of any failure, where its code must not decide.
    pub failure: Option<u8>,
}

impl Output {
    /// Prints what the user asked to see.
    pub fn answer<T: Serialize>(self, result: &T, human: impl FnOnce(&T) -> String) {
        self.answer_heard(result, human);
    }

    /// Also says whether anyone is still reading.
    pub fn answer_heard<T: Serialize>(self, result: &T, human: impl FnOnce(&T) -> String) -> bool {
        self.print(&if self.json {
            to_json(result)
        } else {
            human(result)
        })
    }

    /// Prints that something was done, unless `--quiet` says not to. JSON is never silenced.
    pub fn confirm<T: Serialize>(self, result: &T, human: impl FnOnce(&T) -> String) {
        if self.json || !self.quiet {
            self.answer(result, human);
        }
    }

    /// A dry run's confirmation is its whole answer, so `--quiet` spares it.
    pub fn loud_if(self, is_dry_run: bool) -> Self {
        Self {
            quiet: self.quiet && !is_dry_run,
            ..self
        }
    }

    /// Reports a failure, and returns the exit status.
    pub fn finish(self, result: Result<ExitCode>) -> ExitCode {
        result.unwrap_or_else(|error| {
            if self.json {
                self.print(&to_json(&serde_json::json!({ "error": error })));
            } else {
                let _ = writeln!(io::stderr(), "snapblk: {error}");
            }
            ExitCode::from(self.failure.unwrap_or(error.code.exit_status()))
        })
    }

    /// A reader that has gone, as `head` does, changes nothing about what the command did.
    pub fn print(self, text: &str) -> bool {
        let line = format!("{}\n", text.trim_end());
        let written = if self.stdout_has_data {
            io::stderr().write_all(line.as_bytes())
        } else {
            io::stdout().write_all(line.as_bytes())
        };
        written.is_ok()
    }
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("results hold only text, numbers and lists")
}
