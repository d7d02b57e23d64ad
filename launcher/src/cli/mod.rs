//! The entry points: parse the command line, call one operation, and print what came of it.

mod args;
mod human;
mod output;
mod tree;
mod values;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use clap::Parser;
use clap::error::ErrorKind;
use snapblk_backend::Options;
use snapblk_backend::keeper::Drive;
use snapblk_cache::{Code, Result};

use self::args::{Cli, Command, Global};
use self::output::Output;
use crate::host::{self, Host};
use crate::ops::{self, serve::Listen};
use crate::vmm::Machine;

/// What `run` exits with when the failure is ours and not its command's.
const RUN_FAILED: u8 = 125;

/// Runs `snapblk`, or inside a guest, its init.
pub fn snapblk_main() -> ExitCode {
    if crate::guest::is_init() {
        crate::guest::init();
    }
    with_cli(|Cli { command, global }, output| match command {
        // The same process, so that its ID, its signals and an inherited socket all carry over.
        Command::Serve(_) => {
            Err(std::process::Command::new(host::sibling("snapblk-backend")?).args(arguments()).exec().into())
        }
        Command::Run(run) => {
            let machine = Machine {
                vmm: run.vmm,
                kernel: run.kernel,
                memory_mib: run.memory,
                cpus: run.cpus,
                config: run.vm_config,
            };
            ops::run::run(&open(&global)?, &run.disk, run.from.as_ref(), &machine, run.command)
                .map(ExitCode::from)
        }
        command => dispatch(&open(&global)?, command, output).map(|()| ExitCode::SUCCESS),
    })
}

/// Runs `snapblk-backend`, which takes the arguments of `snapblk serve`.
pub fn backend_main() -> ExitCode {
    if arguments().next().is_some_and(|first| first == "worker") {
        start_log(arguments().any(|argument| argument == "--quiet"));
        return Output::default().finish(snapblk_backend::worker::run().map(|()| ExitCode::SUCCESS));
    }
    with_cli(|Cli { command, global }, output| {
        let Command::Serve(serve) = command else {
            return Err(Code::Usage.error("snapblk-backend only serves; run snapblk"));
        };
        start_log(global.quiet);
        let args::Serve { disk, socket, socket_owner, once, read_only, io_deadline, poll, without, .. } =
            serve;
        let drive =
            serve.firecracker_api.zip(serve.drive_id).map(|(api_socket, id)| Drive { api_socket, id });
        let listen = Listen::new(&host::root_path(root(&global))?, socket, socket_owner)?;
        let options = Options { read_only, io_deadline, poll, without };
        ops::serve::serve(open(&global)?, &disk, listen, once, drive, options, |ready| {
            output.confirm(ready, human::ready)
        })?;
        Ok(ExitCode::SUCCESS)
    })
}

/// Runs `snapblk-snapshotter`.
pub fn snapshotter_main() -> ExitCode {
    Output::default().finish(snapblk_snapshotter::run().map(|()| ExitCode::SUCCESS))
}

fn dispatch(host: &Host, command: Command, output: Output) -> Result<()> {
    match command {
        Command::Import { source, snapshot, size, format } => {
            output.confirm(&ops::transfer::import(host, source, snapshot, size, format)?, human::imported);
        }
        Command::Create { disk, from, size } => {
            output.confirm(&ops::create::create(host, &disk, from.as_ref(), size)?, human::created)
        }
        Command::Snapshot { disk, snapshot, push } => {
            output.confirm(&ops::snapshot::snapshot(host, &disk, &snapshot, push)?, human::taken)
        }
        Command::Push { snapshot, name } => {
            output.confirm(&ops::transfer::push(host, &snapshot, name)?, human::pushed)
        }
        Command::Pull { snapshot } => output.confirm(&ops::transfer::pull(host, &snapshot)?, human::pulled),
        Command::Export { snapshot, file, format } => {
            output.confirm(&ops::transfer::export(host, &snapshot, file, format)?, human::exported);
        }
        Command::Revert { disk, snapshot } => {
            output.confirm(&ops::revert::revert(host, &disk, &snapshot)?, human::reverted)
        }
        Command::Resize { disk, size } => {
            output.confirm(&ops::resize::resize(host, &disk, size)?, human::resized)
        }
        Command::Flatten { snapshot, new } => {
            output.confirm(&ops::flatten::flatten(host, &snapshot, &new)?, human::flattened)
        }
        Command::Ls { prefix, remote, tree } => {
            output.answer(&ops::list::list(host, &prefix.unwrap_or_default(), remote)?, |all| {
                human::listing(all, tree)
            });
        }
        Command::Inspect { name } => output.answer(&ops::inspect::inspect(host, &name)?, human::inspection),
        Command::Diff { a, b } => output.answer(&ops::diff::diff(host, &a, &b)?, human::difference),
        Command::Verify { name } => output.confirm(&ops::transfer::verify(host, &name)?, human::verified),
        Command::Rm { names, dry_run } => {
            output.loud_if(dry_run).confirm(&ops::remove::remove(host, &names, dry_run)?, human::removed)
        }
        Command::Gc { dry_run } => {
            output.loud_if(dry_run).confirm(&ops::gc::gc(host, dry_run)?, human::collected)
        }
        Command::Serve(_) | Command::Run(_) => unreachable!("these two have entry points of their own"),
    }
    Ok(())
}

fn arguments() -> impl Iterator<Item = OsString> {
    std::env::args_os().skip(1)
}

fn root(global: &Global) -> Option<&std::path::Path> {
    global.root.as_deref().filter(|root| !root.as_os_str().is_empty())
}

fn open(global: &Global) -> Result<Host> {
    Host::open(root(global), global.store.as_deref(), global.quiet)
}

fn with_cli(run: impl FnOnce(Cli, Output) -> Result<ExitCode>) -> ExitCode {
    match Cli::try_parse() {
        Ok(cli) => {
            let is_run = matches!(cli.command, Command::Run(_));
            let stdout_has_data = is_run
                || matches!(&cli.command, Command::Export { file, .. } if ops::transfer::is_stdout(file));
            let Global { json, quiet, .. } = cli.global;
            let output = Output { json, quiet, stdout_has_data, failure: is_run.then_some(RUN_FAILED) };
            output.finish(run(cli, output))
        }
        Err(error) if matches!(error.kind(), ErrorKind::DisplayHelp | ErrorKind::DisplayVersion) => {
            error.exit()
        }
        Err(error) => refuse(&error),
    }
}

/// The command line did not parse, so what it asks of an error must be read from its words.
fn refuse(error: &clap::Error) -> ExitCode {
    let words: Vec<OsString> = arguments().take_while(|word| word != "--").collect();
    let lenient = <Cli as clap::CommandFactory>::command().ignore_errors(true).try_get_matches();
    let is_run = lenient.is_ok_and(|matches| matches.subcommand_name() == Some("run"));
    if words.iter().any(|word| word == "--json") {
        let text = error.to_string();
        let lines: Vec<&str> = text.lines().take_while(|line| !line.is_empty()).map(str::trim).collect();
        let message = lines.join(" ").trim_start_matches("error: ").to_owned();
        let output = Output {
            json: true,
            quiet: false,
            stdout_has_data: is_run,
            failure: is_run.then_some(RUN_FAILED),
        };
        return output.finish(Err(Code::Usage.error(message)));
    }
    let _ = error.print();
    ExitCode::from(if is_run { RUN_FAILED } else { Code::Usage.exit_status() })
}

fn start_log(quiet: bool) {
    let level = if quiet { tracing::Level::WARN } else { tracing::Level::INFO };
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(level).with_target(false);
    // A log that nobody reads any more is no reason to stop serving.
    let log = log.log_internal_errors(false);
    if std::io::stderr().is_terminal() { log.without_time().init() } else { log.init() }
}
