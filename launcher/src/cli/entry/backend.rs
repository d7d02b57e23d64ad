//! `snapblk-backend`, the binary that serves one disk.

use std::ffi::OsString;
use std::process::ExitCode;

use snapblk_backend::Options;
use snapblk_backend::fuse::MountSite;
use snapblk_backend::vhost::keeper::Drive;
use snapblk_cache::model::name::Reference;
use snapblk_cache::{Code, Context, Result};

use crate::cli::args::{Command, Global};
use crate::cli::flags::{self, ServerFlags};
use crate::cli::global::{next_user, open_host, requested_root};
use crate::cli::log::{self, LogStyle};
use crate::cli::output::Output;
use crate::cli::parse::{arguments, parse_and_run};
use crate::cli::{human, json};
use crate::engine::host::{self, Host};
use crate::engine::privileged::MountHelper;
use crate::engine::serve::{self, FrontEnd, Listen, MountTarget, ServeOptions};
use crate::vm::run::Standby;

/// What the command line of `serve` or `mount` asks for.
struct Request {
    reference: Reference,
    front_end: FrontEnd,
    server_flags: ServerFlags,
}

/// Runs `snapblk-backend`, which takes the arguments of `snapblk serve` or `snapblk mount`.
/// A keeper starts it as `snapblk-backend worker`.
pub fn backend_main() -> ExitCode {
    if arguments().next().is_some_and(|first| first == "worker") {
        return Output::default().finish(run_worker());
    }
    parse_and_run(|cli, output| {
        let request = match cli.command {
            Command::Serve(serve) => serve_request(&cli.global, serve)?,
            Command::Mount(mount) => mount_request(&cli.global, mount)?,
            _ => {
                let message = "snapblk-backend only serves and mounts; run snapblk instead";
                return Err(Code::Usage.error(message));
            }
        };
        run_server(&cli.global, request, output)?;
        Ok(ExitCode::SUCCESS)
    })
}

/// The command line that [`run_worker`] reads.
fn worker_command(log_style: LogStyle) -> Result<Vec<OsString>> {
    let program = std::env::current_exe()?;
    let mut command = vec![program.into_os_string(), "worker".into()];
    command.extend(log_style.to_flags().into_iter().map(OsString::from));
    Ok(command)
}

fn run_worker() -> Result<ExitCode> {
    let has_flag = |flag: &str| arguments().any(|argument| argument == flag);
    log::start(LogStyle::from_flags(has_flag));
    snapblk_backend::run_worker()?;
    Ok(ExitCode::SUCCESS)
}

fn serve_request(global: &Global, serve: flags::Serve) -> Result<Request> {
    let root = host::root_path(requested_root(global))?;
    let listen = Listen::new(&root, serve.socket, serve.socket_owner)?;
    let drive = match (serve.firecracker_api, serve.drive_id) {
        (Some(api_socket), Some(id)) => Some(Drive { api_socket, id }),
        _ => None,
    };

    Ok(Request {
        reference: serve.disk,
        front_end: FrontEnd::Socket {
            listen,
            once: serve.once,
            drive,
        },
        server_flags: serve.server_flags,
    })
}

fn mount_request(global: &Global, mount: flags::Mount) -> Result<Request> {
    let helper = if mount.helper_on_stdin {
        Some(MountHelper::from_stdin(mount.file.clone())?)
    } else {
        MountHelper::start(&mount.file, next_user(global)?)
            .context(|| format!("cannot use {}", mount.file.display()))?
    };
    let site = match helper {
        Some(helper) => MountSite::Delegated(Box::new(helper)),
        None => MountSite::Path(mount.file),
    };

    Ok(Request {
        reference: mount.reference,
        front_end: FrontEnd::File(MountTarget {
            site,
            owner: mount.owner,
            is_shared: mount.shared,
            part: mount.part,
            cache: mount.cache,
            exit_when_unused: mount.until_unused,
        }),
        server_flags: mount.server_flags,
    })
}

fn log_style(global: &Global, server_flags: &ServerFlags) -> LogStyle {
    LogStyle {
        quiet: global.quiet,
        // `run` passes --json to read our events, but our log goes to its user.
        json: global.json && !server_flags.for_run,
    }
}

fn run_server(global: &Global, request: Request, output: Output) -> Result<()> {
    let log_style = log_style(global, &request.server_flags);
    log::start(log_style);
    let host = open_host(global)?;

    // `run` starts its backend early, and says later whether it needs it.
    if request.server_flags.for_run && !Standby::await_release()? {
        return Ok(());
    }

    let serve_options = serve_options(&host, request.server_flags, log_style)?;
    serve::serve(
        host,
        &request.reference,
        request.front_end,
        serve_options,
        |event| {
            output.confirm(event, json::Event::from, human::event);
        },
    )
}

/// A flag overrides the configuration file, which overrides the default.
fn serve_options(
    host: &Host,
    server_flags: ServerFlags,
    log_style: LogStyle,
) -> Result<ServeOptions> {
    let defaults = Options::default();
    let configured = &host.config.serve;
    let io_deadline = server_flags.io_deadline.or(configured.io_deadline);
    let poll = server_flags.poll.or(configured.poll);
    Ok(ServeOptions {
        options: Options {
            read_only: server_flags.read_only,
            io_deadline: io_deadline.unwrap_or(defaults.io_deadline),
            poll: poll.unwrap_or(defaults.poll),
            confined: !server_flags.unconfined,
            without: server_flags.without,
            ..defaults
        },
        worker_command: worker_command(log_style)?,
        prefetch: server_flags.prefetch,
        policy: server_flags.policy.into(),
        is_caught_up: server_flags.for_run,
        take_over: server_flags.take_over,
    })
}
