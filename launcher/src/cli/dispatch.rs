//! Calls the engine for a command, and prints its result.

use std::io;
use std::process::ExitCode;
use std::time::Duration;

use snapblk_cache::catalog::{Limits, NameFilter, Part};
use snapblk_cache::model::name::Reference;
use snapblk_cache::model::persistence::Policy;
use snapblk_cache::{Code, Result};
use snapblk_snapshotter::jobs::{Collect, Import, Selection};

use super::args::{Cache, Command};
use super::export_format::ExportFormat;
use super::output::Output;
use super::reach::Reached;
use super::{files, human, json, prometheus, remote, stdio};
use crate::engine::commands::endpoint::Endpoint;
use crate::engine::commands::{
    cache, create, diff, export, flatten, gc, import, inspect, limit, list, pull, push, reload,
    remove, revert, snapshot, stats, usage, verify,
};
use crate::engine::freeze::Freezer;
use crate::engine::host::Host;
use crate::vm::run::{control, freeze};
use crate::vm::{own, resize};

/// Runs any command that needs an open host, and ends with one result.
pub fn dispatch(
    host: &Host,
    command: Command,
    reached: Reached,
    output: Output,
) -> Result<ExitCode> {
    match command {
        Command::Import {
            source,
            snapshot,
            size,
            format,
            no_share,
            annotations,
        } => {
            let stdin = io::stdin();
            let source = stdio::import_source(source, &stdin)?;
            let request = Import {
                source: source.name,
                name: snapshot,
                size_bytes: size,
                format,
                is_private: no_share,
                credentials: host.registry_credentials.clone(),
                annotations: annotations.into(),
            };
            let imported = import::import(host, request, source.stream)?;
            output.confirm(&imported, json::Imported::from, human::imported);
        }
        Command::Create {
            disk,
            from,
            size,
            persist,
            lease,
            policy,
            annotations,
        } => {
            let policy = Policy::from(policy);
            if !persist && policy != Policy::default() {
                return Err(Code::Usage.error("--keep, --persist-every and --trim need --persist"));
            }
            let recipe = create::Recipe {
                from,
                size_bytes: size,
                annotations: annotations.into(),
                persist: persist.then_some(policy),
                lease,
            };
            let created = create::create(host, &disk, &recipe)?;
            output.confirm(&created, json::Created::from, human::created);
        }
        Command::Snapshot {
            disk,
            snapshot: name,
            push,
            trim,
            no_sync,
            with,
            vm_files: _,
            annotations,
        } => {
            let vm_files = reached.vm_files;
            let annotations = annotations.into();
            let options = snapshot::Options {
                trim,
                push,
                freezer: freezer(no_sync),
            };
            let taken =
                snapshot::snapshot(host, &disk, &name, &with, &annotations, vm_files, options)?;
            output.confirm(&taken, json::Taken::from, human::taken);
        }
        Command::Suspend {
            disk,
            snapshot: name,
            push,
            with,
            keep_running,
            firecracker: _,
            annotations,
        } => {
            let annotations = annotations.into();
            let taken = match reached.firecracker {
                Some(firecracker) => {
                    let request = own::SuspendRequest {
                        name,
                        with,
                        annotations,
                        keep_running,
                    };
                    own::suspend(host, &disk, firecracker, &request, push)?
                }
                None => {
                    control::suspend(host, &disk, &name, with, annotations, keep_running, push)?
                }
            };
            output.confirm(&taken, json::Taken::from, human::taken);
        }
        Command::Resume { disk, .. } => {
            let firecracker = reached.firecracker.expect("its flag is required");
            let disk = own::resume(host, &disk, &firecracker)?;
            output.confirm(&disk, json::Record::from, human::resumed);
        }
        Command::Reload { disk } => {
            let reloaded = match disk {
                Some(disk) => reload::reload(host, &disk)?,
                None => reload::reload_all(host)?,
            };
            output.confirm(&reloaded, json::Reloaded::from, human::reloaded);
        }
        Command::Stop { disk } => {
            let stopped = control::stop(host, &disk)?;
            output.confirm(&stopped, json::Stopped::from, human::stopped);
        }
        Command::Push {
            reference: Some(reference),
            name,
            trim,
            no_sync,
            ..
        } => {
            let options = push::Options {
                trim,
                freezer: freezer(no_sync),
            };
            let pushed = push::push(host, &reference, name, options)?;
            output.confirm(&pushed, json::PushResult::from, human::push_result);
        }
        Command::Push { .. } => {
            let pushed = push::push_owed(host)?;
            output.confirm(&pushed, json::AllPushed::from, human::all_pushed);
        }
        Command::Pull { snapshot } => {
            let pulled = pull::pull(host, &snapshot)?;
            output.confirm(&pulled, json::Pulled::from, human::pulled);
        }
        Command::Export {
            snapshot,
            file,
            part,
            format,
            since,
        } => {
            let format = format.unwrap_or(ExportFormat::default_for(&file, part, since.is_some()));
            let write = |target: Endpoint<'_>| match format {
                ExportFormat::Blocks(_) if since.is_some() => Err(Code::Usage.error(
                    "--since writes files; name FILE.tar or oci:DIR:TAG, or pass --format tar",
                )),
                ExportFormat::Blocks(format) => {
                    export::export(host, &snapshot, part, target, format)
                }
                ExportFormat::Files(_) if part != Part::Disk => Err(Code::Usage
                    .error("only a disk has files; leave --format out to export this part raw")),
                ExportFormat::Files(format) => {
                    export::export_files(host, &snapshot, since.as_ref(), target, format)
                }
            };
            let copied = match reached.new_file {
                Some(new_file) => export::to_new_file(new_file, file, write)?,
                None => write(stdio::export_target(file, &io::stdout())?)?,
            };
            output.confirm(&copied, json::Copied::from, |copied| {
                human::exported(copied, part)
            });
        }
        Command::Revert { disk, snapshot } => {
            let disk = revert::revert(host, &disk, &snapshot)?;
            output.confirm(&disk, json::Record::from, human::reverted);
        }
        Command::Resize { disk, size, .. } => {
            let firecracker = reached.firecracker.as_ref();
            let resized = resize::resize(host, &disk, size, firecracker, &reached.drive_updater)?;
            output.confirm(&resized, json::Resized::from, human::resized);
        }
        Command::Flatten {
            snapshot,
            new,
            annotations,
        } => {
            let copied = flatten::flatten(host, &snapshot, &new, &annotations.into())?;
            output.confirm(&copied, json::Copied::from, human::flattened);
        }
        Command::Ls {
            prefix,
            remote,
            tree,
            labels,
            unpushed,
        } => {
            let filter = list::Filter {
                names: NameFilter {
                    prefix: prefix.unwrap_or_default(),
                    labels,
                },
                unpushed,
            };
            if remote {
                return remote::list(host, &filter, tree, output);
            }
            let listing = list::list(host, &filter)?;
            output.answer(&listing, json::Listing::from, |listing| {
                human::listing(listing, &filter.names.prefix, tree)
            });
        }
        Command::Du {
            prefix,
            remote,
            labels,
        } => {
            let filter = NameFilter {
                prefix: prefix.unwrap_or_default(),
                labels,
            };
            let usage = if remote {
                usage::usage_remote(host, filter)?
            } else {
                usage::usage(host, &filter)?
            };
            output.answer(&usage, json::Usage::from, human::usage);
        }
        Command::Inspect { name } => {
            let inspection = inspect::inspect(host, &name)?;
            output.answer(&inspection, json::Inspection::from, human::inspection);
        }
        Command::Diff { a, b } => {
            let difference = diff::diff(host, &a, &b)?;
            output.answer(&difference, json::Difference::from, human::difference);
        }
        Command::Files(command) => return files::run(host, command, output),
        Command::Verify { name, remote } => {
            let verified = if remote {
                verify::verify_remote(host, &name)?
            } else {
                verify::verify(host, &name)?
            };
            output.confirm(&verified, json::Verified::from, human::verified);
        }
        Command::Rm {
            names,
            prefixes,
            labels,
            remote,
            if_pushed,
            dry_run,
        } => {
            let selection = if names.is_empty() {
                Selection::Matching(name_filters(prefixes, &labels))
            } else {
                Selection::References(names)
            };
            let output = output.ignore_quiet_if(dry_run);
            if remote {
                return remote::remove(host, selection, dry_run, output);
            }
            let options = remove::Options { if_pushed, dry_run };
            let removed = remove::remove(host, selection, options)?;
            output.confirm(&removed, json::Removed::from, human::removed);
        }
        Command::Gc {
            remote,
            grace,
            drop_holds,
            prune_tombstones,
            dry_run,
        } => {
            let output = output.ignore_quiet_if(dry_run);
            if remote {
                let request = Collect {
                    grace,
                    drop_holds,
                    prune_tombstones,
                    dry_run,
                };
                return remote::collect(host, request, output);
            }
            let collected = gc::gc(host, dry_run)?;
            output.confirm(&collected, json::Collected::from, human::collected);
        }
        Command::Cache(command) => dispatch_cache(host, command, output)?,
        Command::Limit {
            disk,
            requests_per_second,
            bytes_per_second,
            max_overlay_bytes,
            max_bytes,
        } => {
            let changes = Limits {
                requests_per_second,
                bytes_per_second,
                max_overlay_bytes,
                max_bytes,
            };
            let limited = limit::limit(host, &disk, changes)?;
            let output = output.ignore_quiet_if(changes == Limits::default());
            output.confirm(&limited, json::Limited::from, human::limited);
        }
        Command::Stats {
            disk,
            prometheus: true,
            ..
        } => print_metrics(host, disk.as_ref(), output)?,
        Command::Stats {
            disk,
            watch,
            interval,
            ..
        } => {
            print_stats(host, disk.as_ref(), watch.then_some(interval), output)?;
        }
        Command::Serve(_)
        | Command::Mount(_)
        | Command::Run(_)
        | Command::Exec { .. }
        | Command::Cp { .. }
        | Command::Attach { .. }
        | Command::Daemon
        | Command::Helper { .. }
        | Command::Guard
        | Command::Doctor
        | Command::Events { .. }
        | Command::Recover { .. }
        | Command::Completions { .. }
        | Command::ManPages { .. } => {
            unreachable!("these have entry points of their own")
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn freezer(no_sync: bool) -> Option<Freezer> {
    if no_sync {
        None
    } else {
        Some(freeze::ask_guest)
    }
}

/// One filter for each prefix, or one for all names if there is no prefix.
fn name_filters(mut prefixes: Vec<String>, labels: &[(String, Option<String>)]) -> Vec<NameFilter> {
    if prefixes.is_empty() {
        prefixes.push(String::new());
    }
    prefixes
        .into_iter()
        .map(|prefix| NameFilter {
            prefix,
            labels: labels.to_vec(),
        })
        .collect()
}

fn dispatch_cache(host: &Host, command: Cache, output: Output) -> Result<()> {
    match command {
        Cache::Ls => {
            let summary = cache::list(host)?;
            output.answer(&summary, json::CacheSummary::from, human::cache_summary);
        }
        Cache::Prune { max_bytes, dry_run } => {
            let pruned = cache::prune(host, max_bytes, dry_run)?;
            let output = output.ignore_quiet_if(dry_run);
            output.confirm(&pruned, json::Pruned::from, human::pruned);
        }
        Cache::Pin { name } => {
            let pinned = cache::pin(host, &name)?;
            output.confirm(&pinned, json::Pinned::from, human::pinned);
        }
        Cache::Unpin { name } => {
            let unpinned = cache::unpin(host, &name)?;
            output.confirm(&unpinned, json::Pinned::from, human::pinned);
        }
    }
    Ok(())
}

fn print_metrics(host: &Host, disk: Option<&Reference>, output: Output) -> Result<()> {
    // clap would see this conflict only where --json follows the command's name.
    if output.json {
        return Err(Code::Usage.error("--prometheus and --json are two formats; choose one"));
    }
    let sample = stats::stats(host, disk, None)?;
    output.print(&prometheus::text(sample));
    Ok(())
}

/// Prints one sample, or with an interval, one after another until the reader has gone.
fn print_stats(
    host: &Host,
    disk: Option<&Reference>,
    interval: Option<Duration>,
    output: Output,
) -> Result<()> {
    let mut sample = stats::stats(host, disk, None)?;
    loop {
        let has_reader = output.answer(&sample, json::Stats::from, human::stats);
        match interval {
            Some(interval) if has_reader => std::thread::sleep(interval),
            _ => return Ok(()),
        }
        sample = stats::stats(host, disk, Some(&sample))?;
    }
}
