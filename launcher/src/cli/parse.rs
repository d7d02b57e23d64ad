//! Parses the command line, and turns the outcome of a command into an exit status.

use std::ffi::{OsStr, OsString};
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory, FromArgMatches};
use snapblk_cache::Code;

use super::args::{Cli, Command};
use super::files::Files;
use super::output::Output;
use super::stdio;

/// `run`, `exec` and `attach` exit with the status of the guest's command, and with this if snapblk fails.
pub const RUN_FAILED: u8 = 125;

/// This process's arguments, without the program's name.
pub fn arguments() -> impl Iterator<Item = OsString> {
    std::env::args_os().skip(1)
}

/// Parses the command line and calls `run`. Reports a failure of either, and returns the exit
/// status.
pub fn parse_and_run(run: impl FnOnce(Cli, Output) -> snapblk_cache::Result<ExitCode>) -> ExitCode {
    match parse() {
        Ok(cli) => {
            let output = output_for(&cli);
            output.finish(run(cli, output))
        }
        Err(error) => match error.kind() {
            ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => error.exit(),
            _ => report_usage_error(&error),
        },
    }
}

fn parse() -> Result<Cli, clap::Error> {
    let matches = Cli::command().try_get_matches()?;
    check_not_empty(&matches, "root")?;
    check_not_empty(&matches, "store")?;
    Cli::from_arg_matches(&matches)
}

/// An empty environment variable counts as unset. But an empty flag is a mistake, such as
/// `--root "$UNSET"`, and must not mean the default.
fn check_not_empty(matches: &ArgMatches, flag: &str) -> Result<(), clap::Error> {
    if matches.value_source(flag) != Some(ValueSource::CommandLine) {
        return Ok(());
    }
    let mut values = matches.get_raw(flag).into_iter().flatten();
    if values.any(OsStr::is_empty) {
        let message = format!(
            "--{flag} is empty, perhaps from a variable that is not set; name one, or leave it out"
        );
        return Err(Cli::command().error(ErrorKind::InvalidValue, message));
    }
    Ok(())
}

fn output_for(cli: &Cli) -> Output {
    let stdout_has_data = match &cli.command {
        Command::Run(run) => !run.detach,
        Command::Exec { .. } | Command::Attach { .. } => true,
        Command::Files(Files::Cat { .. }) => true,
        Command::Export { file, .. } => stdio::is_stdout(file),
        _ => false,
    };
    let runs_guest = matches!(
        cli.command,
        Command::Run(_) | Command::Exec { .. } | Command::Attach { .. }
    );
    Output {
        json: cli.global.json,
        quiet: cli.global.quiet,
        stdout_has_data,
        failure_status: runs_guest.then_some(RUN_FAILED),
    }
}

/// The command line did not parse, so its raw words must tell us how to report that.
fn report_usage_error(error: &clap::Error) -> ExitCode {
    // The words after "--" belong to the guest's command.
    let words: Vec<OsString> = arguments().take_while(|word| word != "--").collect();
    let has_flag = |flag: &str| words.iter().any(|word| word == flag);
    let runs_guest = names_guest_command();

    if has_flag("--json") {
        let is_detached = has_flag("--detach") || has_flag("-d");
        let output = Output {
            json: true,
            quiet: false,
            stdout_has_data: runs_guest && !is_detached,
            failure_status: runs_guest.then_some(RUN_FAILED),
        };
        return output.finish(Err(Code::Usage.error(one_line_message(error))));
    }

    // If standard error is closed, the exit status still reports the failure.
    let _ = error.print();
    if runs_guest {
        ExitCode::from(RUN_FAILED)
    } else {
        ExitCode::from(Code::Usage.exit_status())
    }
}

fn names_guest_command() -> bool {
    match Cli::command().ignore_errors(true).try_get_matches() {
        Ok(matches) => matches!(matches.subcommand_name(), Some("run" | "exec" | "attach")),
        Err(_) => false,
    }
}

/// The first paragraph of clap's message, without the usage and the tips that follow it.
fn one_line_message(error: &clap::Error) -> String {
    let text = error.to_string();
    let lines: Vec<&str> = text
        .lines()
        .take_while(|line| !line.is_empty())
        .map(str::trim)
        .collect();
    lines.join(" ").trim_start_matches("error: ").to_owned()
}
