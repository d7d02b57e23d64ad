//! The entry points: parse the command line, call one operation, and print what came of it.

mod args;
mod dispatch;
mod doctor;
mod flags;
mod human;
mod json;
mod manual;
mod output;
mod prometheus;
mod status;
mod tree;
mod values;

use std::ffi::{OsStr, OsString};
use std::io::IsTerminal;
use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches};
use snapblk_backend::Options;
use snapblk_backend::vhost::keeper::Drive;
use snapblk_cache::{Code, Result};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use self::args::{Cli, Command, Global};
use self::flags::Serving;
use self::output::Output;
use crate::engine;
use crate::engine::host::{self, Host, Site};
use crate::engine::serve::{Front, Listen, Place, Service};
use crate::vm::run::detach::Starter;

/// What `run` and `attach` exit with when the failure is ours and not its command's.
const RUN_FAILED: u8 = 125;

/// Runs `snapblk`, or inside a guest, its init.
pub fn snapblk_main() -> ExitCode {
    if crate::vm::guest::is_init() {
        crate::vm::guest::init();
    }
    with_cli(|Cli { command, global }, output| match command {
        Command::Serve(_) | Command::Mount(_) => become_sibling("snapblk-backend"),
        Command::Daemon => become_sibling("snapblk-snapshotter"),
        Command::Completions { shell } => {
            manual::print_completions(shell);
            Ok(ExitCode::SUCCESS)
        }
        Command::ManPages { folder } => manual::write_pages(&folder).map(|()| ExitCode::SUCCESS),
        Command::Doctor => {
            let diagnosis = doctor::doctor(open(&global));
            output.answer(&diagnosis, json::Diagnosis::from, status::diagnosis);
            Ok(if diagnosis.healthy {
                ExitCode::SUCCESS
            } else {
                ExitCode::FAILURE
            })
        }
        Command::Recover {
            dry_run,
            adopt_store,
        } => {
            let recovered =
                engine::commands::recover::recover(&site(&global)?, dry_run, adopt_store)?;
            output.answer(&recovered, json::Recovered::from, status::recovered);
            Ok(ExitCode::SUCCESS)
        }
        Command::Run(run) => self::run(&global, run, output),
        Command::Attach { disk } => {
            crate::vm::run::control::attach(&open(&global)?, &disk).map(ExitCode::from)
        }
        command => dispatch::dispatch(&open(&global)?, command, output).map(|()| ExitCode::SUCCESS),
    })
}

fn run(global: &Global, run: flags::Run, output: Output) -> Result<ExitCode> {
    let starter = if run.detach { Starter::find()? } else { None };
    if run.detach && starter.is_none() {
        output.confirm(
            &crate::vm::run::detach::detach()?,
            json::Detached::from,
            human::detached,
        );
        return Ok(ExitCode::SUCCESS);
    }
    start_log(true, false);
    let disk = run.disk.clone();
    match (
        open(global)
            .and_then(|host| crate::vm::run::run(&host, &disk, run.into(), starter.as_ref())),
        starter,
    ) {
        (Err(error), Some(starter)) if starter.report(&Err(error.clone())) => Ok(RUN_FAILED.into()),
        // Its standard output leads nowhere.
        (status, Some(_)) => Ok(Output {
            json: false,
            ..output
        }
        .finish(status.map(ExitCode::from))),
        (status, None) => status.map(ExitCode::from),
    }
}

/// In the same process, so that its ID, its signals and an inherited socket all carry over.
fn become_sibling(name: &str) -> Result<ExitCode> {
    Err(std::process::Command::new(host::sibling(name)?)
        .args(arguments())
        .exec()
        .into())
}

/// Runs `snapblk-backend`, which takes the arguments of `snapblk serve` or `snapblk mount`.
pub fn backend_main() -> ExitCode {
    if arguments().next().is_some_and(|first| first == "worker") {
        let has = |flag| arguments().any(|argument| argument == flag);
        start_log(has("--quiet"), has("--json"));
        return Output::default()
            .finish(snapblk_backend::vhost::worker::run().map(|()| ExitCode::SUCCESS));
    }
    with_cli(|Cli { command, global }, output| {
        let json = |serving: &Serving| global.json && !serving.for_run;
        let (reference, front, serving, poll, options) = match command {
            Command::Serve(serve) => {
                let flags::Serve {
                    disk,
                    socket,
                    socket_owner,
                    once,
                    serving,
                    poll,
                    without,
                    ..
                } = serve;
                let log_flags = [
                    global.quiet.then_some("--quiet"),
                    json(&serving).then_some("--json"),
                ];
                let drive = serve
                    .firecracker_api
                    .zip(serve.drive_id)
                    .map(|(api_socket, id)| Drive { api_socket, id });
                let listen = Listen::new(&host::root_path(root(&global))?, socket, socket_owner)?;
                let front = Front::Socket {
                    listen,
                    once,
                    drive,
                    log_flags: log_flags.into_iter().flatten().collect(),
                };
                (
                    disk,
                    front,
                    serving,
                    poll,
                    Options {
                        confined: !serve.unconfined,
                        without,
                        ..Options::default()
                    },
                )
            }
            Command::Mount(flags::Mount {
                reference,
                file,
                part,
                owner,
                until_unused,
                serving,
            }) => {
                let place = Place {
                    path: file,
                    owner,
                    part,
                    ends_unused: until_unused,
                };
                (
                    reference,
                    Front::File(place),
                    serving,
                    None,
                    Options::default(),
                )
            }
            _ => {
                return Err(
                    Code::Usage.error("snapblk-backend only serves and mounts; run snapblk")
                );
            }
        };
        start_log(global.quiet, json(&serving));
        let host = open(&global)?;
        if serving.for_run && !crate::vm::run::Standby::await_release()? {
            return Ok(ExitCode::SUCCESS);
        }
        let (
            settings,
            Serving {
                read_only,
                io_deadline,
                prefetch,
                pushing,
                for_run,
            },
        ) = (&host.config.serve, serving);
        let io_deadline = io_deadline
            .or(settings.io_deadline)
            .unwrap_or(options.io_deadline);
        let options = Options {
            read_only,
            io_deadline,
            poll: poll.or(settings.poll).unwrap_or(options.poll),
            ..options
        };
        let service = Service {
            options,
            prefetch,
            policy: pushing.into(),
            is_caught_up: for_run,
        };
        engine::serve::serve(host, &reference, front, service, |event| {
            output.confirm(event, json::Event::from, human::event)
        })?;
        Ok(ExitCode::SUCCESS)
    })
}

/// Runs `snapblk-snapshotter`: one job for a command, or the daemon.
pub fn snapshotter_main() -> ExitCode {
    if arguments().next().is_none() {
        start_log(true, false);
        return Output::default().finish(snapblk_snapshotter::run().map(|()| ExitCode::SUCCESS));
    }
    with_cli(|Cli { command, global }, _| {
        if !matches!(command, Command::Daemon) {
            return Err(Code::Usage
                .error("its jobs are started by snapblk, not by hand; see snapblk --help"));
        }
        start_log(global.quiet, global.json);
        let socket = engine::serve::inherited()?;
        snapblk_snapshotter::transfer::daemon::run(host::open_root(root(&global))?, socket)
            .map(|()| ExitCode::SUCCESS)
    })
}

fn arguments() -> impl Iterator<Item = OsString> {
    std::env::args_os().skip(1)
}

fn root(global: &Global) -> Option<&std::path::Path> {
    global
        .root
        .as_deref()
        .filter(|root| !root.as_os_str().is_empty())
}

fn site(global: &Global) -> Result<Site> {
    Site::new(root(global), global.store.as_deref(), global.mirror.clone())
}

fn open(global: &Global) -> Result<Host> {
    Ok(Host {
        quiet: global.quiet,
        ..site(global)?.open()?
    })
}

/// An empty variable counts as unset. An empty flag is a slip, such as `--root "$UNSET"`, and must not mean the default.
fn parse() -> std::result::Result<Cli, clap::Error> {
    let matches = Cli::command().try_get_matches()?;
    for flag in ["root", "store"] {
        let is_empty = matches
            .get_raw(flag)
            .is_some_and(|mut values| values.any(OsStr::is_empty));
        if is_empty && matches.value_source(flag) == Some(ValueSource::CommandLine) {
            let message = format!(
                "--{flag} is empty, perhaps from a variable that is not set; name one, or leave it out"
            );
            return Err(Cli::command().error(ErrorKind::InvalidValue, message));
        }
    }
    Cli::from_arg_matches(&matches)
}

fn with_cli(run: impl FnOnce(Cli, Output) -> Result<ExitCode>) -> ExitCode {
    match parse() {
        Ok(cli) => {
            let is_run = matches!(cli.command, Command::Run(_) | Command::Attach { .. });
            let stdout_has_data = is_run
                && !matches!(&cli.command, Command::Run(run) if run.detach)
                || matches!(&cli.command, Command::Export { file, .. } if engine::transfer::is_stdout(file));
            let Global { json, quiet, .. } = cli.global;
            let output = Output {
                json,
                quiet,
                stdout_has_data,
                failure_status: is_run.then_some(RUN_FAILED),
            };
            output.finish(run(cli, output))
        }
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::DisplayHelp | ErrorKind::DisplayVersion
            ) =>
        {
            error.exit()
        }
        Err(error) => refuse(&error),
    }
}

/// The command line did not parse, so what it asks of an error must be read from its words.
fn refuse(error: &clap::Error) -> ExitCode {
    let words: Vec<OsString> = arguments().take_while(|word| word != "--").collect();
    let lenient = Cli::command().ignore_errors(true).try_get_matches();
    let is_run =
        lenient.is_ok_and(|matches| matches!(matches.subcommand_name(), Some("run" | "attach")));
    if words.iter().any(|word| word == "--json") {
        let text = error.to_string();
        let lines: Vec<&str> = text
            .lines()
            .take_while(|line| !line.is_empty())
            .map(str::trim)
            .collect();
        let message = lines.join(" ").trim_start_matches("error: ").to_owned();
        let output = Output {
            json: true,
            quiet: false,
            stdout_has_data: is_run && !words.iter().any(|word| word == "--detach" || word == "-d"),
            failure_status: is_run.then_some(RUN_FAILED),
        };
        return output.finish(Err(Code::Usage.error(message)));
    }
    let _ = error.print();
    ExitCode::from(if is_run {
        RUN_FAILED
    } else {
        Code::Usage.exit_status()
    })
}

/// Only our own crates log. The AWS SDK's lines could hold a signature or a key's name.
fn start_log(quiet: bool, json: bool) {
    let level = if quiet {
        tracing::Level::WARN
    } else {
        tracing::Level::INFO
    };
    let ours = tracing_subscriber::registry().with(Targets::new().with_target("snapblk", level));
    // A log that nobody reads any more is no reason to stop serving.
    let log = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    if json {
        ours.with(log.json().flatten_event(true)).init();
    } else if std::io::stderr().is_terminal() || std::env::var_os("JOURNAL_STREAM").is_some() {
        ours.with(log.without_time()).init();
    } else {
        ours.with(log).init();
    }
}
