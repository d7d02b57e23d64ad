//! `snapblk`, the binary that users run.

use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use snapblk_cache::Result;

use super::cp::run_cp;
use super::registry_login::{image_in, image_of, open_host_for};
use crate::cli::args::{Cli, Command, Global};
use crate::cli::global::{host_config, open_host};
use crate::cli::log::{self, LogStyle};
use crate::cli::output::Output;
use crate::cli::parse::{RUN_FAILED, arguments, parse_and_run};
use crate::cli::{dispatch, doctor, flags, human, json, manual, reach};
use crate::engine::commands::{events, recover};
use crate::engine::{host, privileged};
use crate::vm;
use crate::vm::run::cp::Copy;
use crate::vm::run::detach::{self, Starter};

/// Runs `snapblk`. Inside a guest, the same binary is the init process.
pub fn snapblk_main() -> ExitCode {
    if vm::guest::is_init() {
        vm::guest::init();
    }
    parse_and_run(run_command)
}

/// Runs the commands that need no open host, or have an exit status of their own, and dispatches
/// the rest.
fn run_command(cli: Cli, output: Output) -> Result<ExitCode> {
    let global = &cli.global;
    match cli.command {
        Command::Serve(_) | Command::Mount(_) => exec_sibling("snapblk-backend"),
        Command::Daemon => exec_sibling("snapblk-snapshotter"),
        Command::Helper { task } => {
            privileged::run_helper(task)?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Guard => {
            vm::own::guard::run()?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Completions { shell } => {
            manual::print_completions(shell);
            Ok(ExitCode::SUCCESS)
        }
        Command::ManPages { folder } => {
            manual::write_pages(&folder)?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Doctor => Ok(run_doctor(global, output)),
        Command::Events {
            disk,
            since,
            follow,
        } => {
            let query = events::Query {
                disk,
                since,
                follows: follow,
            };
            events::events(host_config(global)?.root(), &query, |recorded| {
                output.print_json(&json::HostEvent::from(recorded))
            })?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Recover {
            dry_run,
            adopt_store,
        } => {
            let recovered = recover::recover(&host_config(global)?, dry_run, adopt_store)?;
            output.answer(&recovered, json::Recovered::from, human::recovered);
            Ok(ExitCode::SUCCESS)
        }
        Command::Run(run) if run.detach => run_detached(global, run, output),
        Command::Run(run) => run_vm(global, run, None),
        Command::Exec {
            disk,
            flags,
            command,
        } => {
            let options = flags.for_command(command);
            let status = vm::run::exec::exec(&open_host(global)?, &disk, &options)?;
            Ok(ExitCode::from(status))
        }
        Command::Cp { source, target } => run_cp(global, &Copy::new(source, target)?, output),
        Command::Attach { disk } => {
            let status = vm::run::control::attach(&open_host(global)?, &disk)?;
            Ok(ExitCode::from(status))
        }
        command => {
            let reached = reach::reach(global, &command)?;
            let host = open_host_for(global, image_of(&command))?;
            dispatch::dispatch(&host, command, reached, output)
        }
    }
}

/// Replaces this process with another of our binaries, so that its process ID, its signals and an
/// inherited socket all carry over. Returns only if that fails.
fn exec_sibling(name: &str) -> Result<ExitCode> {
    let mut command = std::process::Command::new(host::sibling_binary(name)?);
    let error = command.args(arguments()).exec();
    Err(error.into())
}

fn run_doctor(global: &Global, output: Output) -> ExitCode {
    let diagnosis = doctor::doctor(open_host(global));
    output.answer(&diagnosis, json::Diagnosis::from, human::diagnosis);
    if diagnosis.healthy {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

/// `run --detach` runs twice. The user's process, the starter, runs the same command line again in
/// the background, and waits to hear that the VM runs. The background process supervises the VM.
fn run_detached(global: &Global, run: flags::Run, output: Output) -> Result<ExitCode> {
    let Some(starter) = Starter::find()? else {
        let detached = detach::detach()?;
        output.confirm(&detached, json::Detached::from, human::detached);
        return Ok(ExitCode::SUCCESS);
    };

    let result = run_vm(global, run, Some(&starter));
    if let Err(error) = &result {
        let starter_has_heard = starter.report(&Err(error.clone()));
        if starter_has_heard {
            return Ok(ExitCode::from(RUN_FAILED));
        }
    }
    // Our standard output leads nowhere, so an error goes to the log as text, even with --json.
    let output = Output {
        json: false,
        ..output
    };
    Ok(output.finish(result))
}

fn run_vm(global: &Global, run: flags::Run, starter: Option<&Starter>) -> Result<ExitCode> {
    log::start(LogStyle::WARNINGS_AS_TEXT);
    let host = open_host_for(global, image_in(run.from.as_ref()))?;
    let disk = run.disk.clone();
    let status = vm::run::run(&host, &disk, run.into(), starter)?;
    Ok(ExitCode::from(status))
}
