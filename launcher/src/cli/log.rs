//! Sends the log of a long-running process to standard error.

use std::io::{self, IsTerminal};

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(Clone, Copy)]
pub struct LogStyle {
    /// Whether to log only warnings and errors.
    pub quiet: bool,
    /// Whether each line is a JSON object.
    pub json: bool,
}

impl LogStyle {
    pub const WARNINGS_AS_TEXT: Self = Self {
        quiet: true,
        json: false,
    };

    /// The style that a worker's command line asks for.
    pub fn from_flags(has_flag: impl Fn(&str) -> bool) -> Self {
        Self {
            quiet: has_flag("--quiet"),
            json: has_flag("--json"),
        }
    }

    /// The flags that make a worker log in this style.
    pub fn to_flags(self) -> Vec<&'static str> {
        let mut flags = Vec::new();
        if self.quiet {
            flags.push("--quiet");
        }
        if self.json {
            flags.push("--json");
        }
        flags
    }
}

pub fn start(style: LogStyle) {
    let level = if style.quiet {
        Level::WARN
    } else {
        Level::INFO
    };
    // Only our own crates log. The AWS SDK's lines could hold a signature or a key's name.
    let our_crates = Targets::new().with_target("snapblk", level);
    let registry = tracing_subscriber::registry().with(our_crates);

    // A log that nobody reads any more is no reason to stop serving, so its errors are ignored.
    let log = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false);

    // systemd's journal stamps each line itself.
    let is_journal = std::env::var_os("JOURNAL_STREAM").is_some();
    if style.json {
        registry.with(log.json().flatten_event(true)).init();
    } else if io::stderr().is_terminal() || is_journal {
        registry.with(log.without_time()).init();
    } else {
        registry.with(log).init();
    }
}
