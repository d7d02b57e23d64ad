//! `snapblk-snapshotter`, the binary that moves bytes in and out of the host.

use std::process::ExitCode;

use snapblk_cache::{Code, Result};

use crate::cli::args::{Command, Global};
use crate::cli::global::requested_root;
use crate::cli::log::{self, LogStyle};
use crate::cli::output::Output;
use crate::cli::parse::{arguments, parse_and_run};
use crate::engine::{host, serve};

/// Runs `snapblk-snapshotter`. Without arguments it does one job for a command, which it reads from
/// its standard input. Otherwise it is the fill daemon.
pub fn snapshotter_main() -> ExitCode {
    if arguments().next().is_none() {
        return Output::default().finish(run_job());
    }
    parse_and_run(|cli, _output| match cli.command {
        Command::Daemon => run_daemon(&cli.global),
        _ => {
            let message =
                "snapblk-snapshotter is started by snapblk, not by hand; see \"snapblk --help\"";
            Err(Code::Usage.error(message))
        }
    })
}

fn run_job() -> Result<ExitCode> {
    log::start(LogStyle::WARNINGS_AS_TEXT);
    snapblk_snapshotter::run()?;
    Ok(ExitCode::SUCCESS)
}

fn run_daemon(global: &Global) -> Result<ExitCode> {
    log::start(LogStyle {
        quiet: global.quiet,
        json: global.json,
    });
    let socket = serve::inherited()?;
    let root = host::open_root(requested_root(global))?;
    snapblk_snapshotter::transfer::daemon::run(root, socket)?;
    Ok(ExitCode::SUCCESS)
}
