//! `run`: pairs a backend with a VM, runs one command in it, and leaves nothing behind.

mod backend;
mod relay;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::time::SystemTime;

use snapblk_cache::catalog::{Entry, Image, Kind};
use snapblk_cache::name::Reference;
use snapblk_cache::{Code, Context, Result};

use self::backend::Backend;
use self::relay::Relay;
use super::create::{self, Recipe};
use crate::guest::protocol::Start;
use crate::host::Host;
use crate::vmm::{Machine, Vm};

/// Returns the command's exit status. `serve_arguments` are the user's, for the backend.
pub fn run(
    host: &Host,
    disk: &Reference,
    recipe: &Recipe,
    machine: &Machine,
    serve_arguments: &[String],
    command: Vec<OsString>,
) -> Result<u8> {
    let may_create = recipe.from.is_some() || recipe.persist.is_some();
    if !may_create {
        host.get(disk, Kind::Disk)
            .context(|| format!("cannot run \"{disk}\" without --from or --persist"))?;
    }
    let vm = Vm::prepare(host, machine)?;
    let disk = find_or_create(host, disk, may_create.then_some(recipe))?;
    // From here on, a signal is an event like any other, and what was started gets stopped in order.
    let relay = Relay::new()?;
    let backend = Backend::start(host, &disk, &vm, serve_arguments)?;
    // The backend may have caught it up with a later generation.
    let Image { env, workdir, entrypoint, cmd, .. } =
        host.catalog.reload(disk.record.id)?.details.image.unwrap_or_default();
    host.note(vm.description());
    let has_terminal = std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
    let start = Start {
        command: if command.is_empty() {
            entrypoint.into_iter().chain(cmd).map(Into::into).collect()
        } else {
            command
        },
        env,
        workdir,
        hostname: disk.name.as_str().replace(['/', '_'], "-"),
        terminal: has_terminal.then(|| std::env::var("TERM").unwrap_or_else(|_| "vt100".into())),
        now: SystemTime::now(),
    };
    let status = relay.run(&vm, &start);
    backend.stop().and(status)
}

fn find_or_create(host: &Host, disk: &Reference, recipe: Option<&Recipe>) -> Result<Entry> {
    if let (Reference::Name(name), Some(recipe)) = (disk, recipe) {
        match create::create(host, name, recipe) {
            Err(error) if error.code == Code::Exists && host.catalog.check_free(name).is_err() => {}
            created => return created,
        }
    }
    let disk = host.get(disk, Kind::Disk)?;
    if recipe.is_some_and(|recipe| recipe.persist.is_some())
        && host.catalog.persistence(disk.record.id)?.is_none()
    {
        let remedy = format!("leave --persist out, or run \"snapblk push {disk}\" and remove the disk first");
        return Err(Code::Usage.error(format!("\"{disk}\" exists and is not persistent; {remedy}")));
    }
    Ok(disk)
}
