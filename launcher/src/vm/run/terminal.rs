//! The terminal that this process runs on: its kind, its size and its mode.

use std::io::{self, IsTerminal};

use rustix::termios::{self, OptionalActions, Termios};

use crate::vm::guest::protocol::{Terminal, WindowSize};

/// What to assume of a terminal that does not say.
const DEFAULT_KIND: &str = "vt100";
const DEFAULT_SIZE: WindowSize = WindowSize {
    rows: 24,
    columns: 80,
};

/// Whether both our input and our output are a terminal.
pub fn is_present() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}

pub fn current() -> Option<Terminal> {
    if !is_present() {
        return None;
    }
    Some(Terminal {
        kind: std::env::var("TERM").unwrap_or_else(|_| DEFAULT_KIND.into()),
        window: size(),
    })
}

pub fn size() -> WindowSize {
    match termios::tcgetwinsize(io::stdout()) {
        Ok(size) => WindowSize {
            rows: size.ws_row,
            columns: size.ws_col,
        },
        Err(_) => DEFAULT_SIZE,
    }
}

/// Whether we are a background job of a shell, which is stopped if it reads from its terminal.
pub fn is_in_background() -> bool {
    match termios::tcgetpgrp(io::stdin()) {
        Ok(foreground) => foreground != rustix::process::getpgrp(),
        Err(_) => false,
    }
}

/// From here on, keys can be read as they are typed, and Ctrl-C is a key like any other.
pub fn enter_raw_mode() -> io::Result<()> {
    let mut mode = termios::tcgetattr(io::stdin())?;
    mode.make_raw();
    termios::tcsetattr(io::stdin(), OptionalActions::Now, &mode)?;
    Ok(())
}

/// Puts the terminal, if there is one, back into its earlier mode when dropped.
pub struct SavedTerminal {
    mode: Option<Termios>,
}

impl SavedTerminal {
    pub fn save() -> Self {
        let mode = if is_present() {
            termios::tcgetattr(io::stdin()).ok()
        } else {
            None
        };
        Self { mode }
    }
}

impl Drop for SavedTerminal {
    fn drop(&mut self) {
        if let Some(mode) = &self.mode {
            // This fails if the terminal has been closed, and then its mode does not matter.
            let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, mode);
        }
    }
}
