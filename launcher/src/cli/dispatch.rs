//! Calls the operation that a command names, and prints its result.

use snapblk_cache::catalog::Limits;
use snapblk_cache::model::persistence::Policy;
use snapblk_cache::{Code, Result};
use snapblk_snapshotter::jobs::Selection;

use super::args::{Cache, Command};
use super::output::Output;
use super::{human, prometheus, status};
use crate::engine;
use crate::engine::create::Recipe;
use crate::engine::host::Host;
use crate::engine::list::Filter;
use crate::engine::remove::Caution;

pub fn dispatch(host: &Host, command: Command, output: Output) -> Result<()> {
    match command {
        Command::Import {
            source,
            snapshot,
            size,
            format,
            annotations,
        } => {
            output.confirm(
                &engine::transfer::import(
                    host,
                    source,
                    snapshot,
                    size,
                    format,
                    annotations.into(),
                )?,
                human::imported,
            );
        }
        Command::Create {
            disk,
            from,
            size,
            persist,
            pushing,
            annotations,
        } => {
            if !persist && Policy::from(pushing) != Policy::default() {
                return Err(Code::Usage.error("--keep and --persist-every need --persist"));
            }
            let recipe = Recipe {
                from,
                size_bytes: size,
                annotations: annotations.into(),
                persist: persist.then(|| pushing.into()),
            };
            output.confirm(
                &engine::create::create(host, &disk, &recipe)?,
                human::created,
            );
        }
        Command::Snapshot {
            disk,
            snapshot,
            push,
            memory,
            vm_state,
            annotations,
        } => {
            let taken = engine::snapshot::snapshot(
                host,
                &disk,
                &snapshot,
                &annotations.into(),
                memory.zip(vm_state),
                push,
            )?;
            output.confirm(&taken, human::taken);
        }
        Command::Suspend {
            disk,
            snapshot,
            push,
            keep_running,
            annotations,
        } => {
            let taken = crate::vm::run::control::suspend(
                host,
                &disk,
                &snapshot,
                annotations.into(),
                keep_running,
                push,
            )?;
            output.confirm(&taken, human::taken);
        }
        Command::Stop { disk } => {
            output.confirm(&crate::vm::run::control::stop(host, &disk)?, human::stopped)
        }
        Command::Push {
            reference: Some(reference),
            name,
            ..
        } => output.confirm(
            &engine::transfer::push(host, &reference, name)?,
            human::pushed,
        ),
        Command::Push { .. } => {
            output.confirm(&engine::transfer::push_owed(host)?, human::all_pushed)
        }
        Command::Pull { snapshot } => {
            output.confirm(&engine::transfer::pull(host, &snapshot)?, human::pulled)
        }
        Command::Export {
            snapshot,
            file,
            part,
            format,
        } => {
            let copied = engine::transfer::export(host, &snapshot, part, file, format)?;
            output.confirm(&copied, |copied| human::exported(copied, part));
        }
        Command::Revert { disk, snapshot } => output.confirm(
            &engine::revert::revert(host, &disk, &snapshot)?,
            human::reverted,
        ),
        Command::Resize { disk, size } => output.confirm(
            &crate::vm::run::control::resize(host, &disk, size)?,
            human::resized,
        ),
        Command::Flatten {
            snapshot,
            new,
            annotations,
        } => {
            output.confirm(
                &engine::flatten::flatten(host, &snapshot, &new, &annotations.into())?,
                human::flattened,
            );
        }
        Command::Ls {
            prefix,
            remote,
            tree,
            labels,
            unpushed,
        } => {
            let filter = Filter {
                prefix: prefix.unwrap_or_default(),
                labels,
                unpushed,
            };
            output.answer(&engine::list::list(host, &filter, remote)?, |all| {
                human::listing(all, &filter.prefix, tree)
            });
        }
        Command::Inspect { name } => {
            output.answer(&engine::inspect::inspect(host, &name)?, human::inspection)
        }
        Command::Diff { a, b } => {
            output.answer(&engine::diff::diff(host, &a, &b)?, human::difference)
        }
        Command::Verify { name, remote } => output.confirm(
            &engine::transfer::verify(host, &name, remote)?,
            human::verified,
        ),
        Command::Rm {
            names,
            prefixes,
            remote,
            if_pushed,
            dry_run,
        } => {
            let selection = if names.is_empty() {
                Selection::Prefixes(prefixes)
            } else {
                Selection::References(names)
            };
            let removed = match remote {
                true => engine::remove::from_store(host, selection, dry_run)?,
                false => {
                    engine::remove::from_host(host, selection, Caution { if_pushed, dry_run })?
                }
            };
            output
                .loud_if(dry_run)
                .confirm(&removed, |removed| human::removed(removed, remote));
        }
        Command::Gc {
            remote: true,
            grace,
            drop_holds,
            dry_run,
        } => {
            output.loud_if(dry_run).confirm(
                &engine::gc::gc_remote(host, grace, drop_holds, dry_run)?,
                human::collected_remote,
            );
        }
        Command::Gc { dry_run, .. } => output
            .loud_if(dry_run)
            .confirm(&engine::gc::gc(host, dry_run)?, human::collected),
        Command::Cache(Cache::Ls) => output.answer(&engine::cache::list(host)?, human::cache),
        Command::Cache(Cache::Prune { max_bytes, dry_run }) => {
            output.loud_if(dry_run).confirm(
                &engine::cache::prune(host, max_bytes, dry_run)?,
                human::pruned,
            );
        }
        Command::Cache(Cache::Pin { name }) => {
            output.confirm(&engine::cache::pin(host, &name)?, human::pinned)
        }
        Command::Cache(Cache::Unpin { name }) => {
            output.confirm(&engine::cache::unpin(host, &name)?, human::pinned)
        }
        Command::Limit {
            disk,
            requests_per_second,
            bytes_per_second,
            max_overlay_bytes,
        } => {
            let changes = Limits {
                requests_per_second,
                bytes_per_second,
                max_overlay_bytes,
            };
            output.loud_if(changes == Limits::default()).confirm(
                &engine::limit::limit(host, &disk, changes)?,
                status::limited,
            );
        }
        // clap would see this conflict only where --json follows the command's name.
        Command::Stats {
            prometheus: true, ..
        } if output.json => {
            return Err(Code::Usage.error("--prometheus and --json are two formats; choose one"));
        }
        Command::Stats {
            disk,
            prometheus: true,
            ..
        } => {
            output.print(&prometheus::text(engine::stats::stats(
                host,
                disk.as_ref(),
                None,
            )?));
        }
        Command::Stats {
            disk,
            watch,
            interval,
            ..
        } => {
            let mut stats = engine::stats::stats(host, disk.as_ref(), None)?;
            while output.answer_heard(&stats, status::stats) && watch {
                std::thread::sleep(interval);
                stats = engine::stats::stats(host, disk.as_ref(), Some(&stats))?;
            }
        }
        Command::Serve(_)
        | Command::Mount(_)
        | Command::Run(_)
        | Command::Attach { .. }
        | Command::Daemon
        | Command::Doctor
        | Command::Recover { .. }
        | Command::Completions { .. }
        | Command::ManPages { .. } => {
            unreachable!("these have entry points of their own")
        }
    }
    Ok(())
}
