//! Interprets the file arguments of `import` and `export`, which may mean standard input or output.

use std::ffi::{OsStr, OsString};
use std::io::{IsTerminal, Stdin, Stdout};
use std::os::fd::AsFd;

use snapblk_cache::{Code, Result};

use crate::engine::commands::endpoint::Endpoint;

pub fn import_source(source: OsString, stdin: &Stdin) -> Result<Endpoint<'_>> {
    if source != "-" && source != "/dev/stdin" {
        return Ok(Endpoint::named(source));
    }
    if stdin.is_terminal() {
        let message = "standard input is a terminal; pipe an image in, or name a file";
        return Err(Code::Usage.error(message));
    }
    Ok(Endpoint {
        name: "standard input".into(),
        stream: Some(stdin.as_fd()),
    })
}

pub fn export_target(file: OsString, stdout: &Stdout) -> Result<Endpoint<'_>> {
    if !is_stdout(&file) {
        return Ok(Endpoint::named(file));
    }
    if stdout.is_terminal() {
        let message = "standard output is a terminal; pipe the image somewhere, or name a file";
        return Err(Code::Usage.error(message));
    }
    Ok(Endpoint {
        name: "standard output".into(),
        stream: Some(stdout.as_fd()),
    })
}

/// Whether an `export` to this file writes to standard output.
pub fn is_stdout(file: &OsStr) -> bool {
    file == "-" || file == "/dev/stdout"
}
