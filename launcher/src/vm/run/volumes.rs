//! Finds the disks that a `run` attaches as volumes, and makes the copies that a fork needs.

use snapblk_cache::catalog::{Entry, Kind, Volume};
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::{Code, Context, Result};

use crate::engine::host::Host;
use crate::engine::persist;
use crate::engine::volumes::{self, AttachedVolume};
use crate::vm::vmm::VolumeRequest;

/// Refuses the mistakes that can be seen without looking at any disk.
pub fn check_requests(requests: &[VolumeRequest]) -> Result<()> {
    volumes::check_count(requests.len())?;
    for (index, request) in requests.iter().enumerate() {
        if requests[..index]
            .iter()
            .any(|other| other.path == request.path)
        {
            let message = format!("two volumes would be mounted on {}", request.path);
            return Err(Code::Usage.error(message));
        }
    }
    Ok(())
}

/// The volumes of a VM that boots on `vm_disk`.
pub fn for_boot(
    host: &Host,
    vm_disk: &Entry,
    requests: &[VolumeRequest],
    take_over: bool,
) -> Result<Vec<AttachedVolume>> {
    let mut attached = Vec::new();
    for request in requests {
        let disk = find(host, &request.disk, request.read_only, take_over)
            .context(|| cannot_attach(&request.disk))?;
        let path = Some(request.path.clone());
        attached.push(attach(&disk, vm_disk, path, request.read_only));
    }
    check_each_disk_once(vm_disk, &attached)?;
    Ok(attached)
}

/// The volumes of the VM that is resumed on `vm_disk`. A disk that does not exist is created with what
/// the volume held at the suspend. Any other must then pass [`check_unchanged`].
pub fn for_resume(
    host: &Host,
    vm_disk: &Entry,
    requests: &[VolumeRequest],
    take_over: bool,
) -> Result<Vec<AttachedVolume>> {
    let saved_volumes = vm_disk.record.volumes();
    for request in requests {
        if !saved_volumes.iter().any(|saved| is_for(request, saved)) {
            let access = if request.read_only {
                "read-only"
            } else {
                "writable"
            };
            return Err(Code::Usage.error(format!(
                "it was suspended with no {access} volume on {}, and a resume cannot add one",
                request.path
            )));
        }
    }

    let mut attached = Vec::new();
    for (index, saved) in saved_volumes.iter().enumerate() {
        let reference = match requests.iter().find(|request| is_for(request, saved)) {
            Some(request) => request.disk.clone(),
            None => Reference::Name(default_name(vm_disk, index, saved)?),
        };
        let disk = find_or_copy(host, &reference, vm_disk, saved, take_over)
            .context(|| cannot_attach(&reference))?;
        let path = saved.attachment.path.clone();
        attached.push(attach(&disk, vm_disk, path, saved.attachment.read_only));
    }
    check_each_disk_once(vm_disk, &attached)?;
    Ok(attached)
}

/// Refuses to resume a VM on a volume that has changed. Call it once every volume is mounted.
pub fn check_unchanged(host: &Host, attached: &[AttachedVolume], saved: &[Volume]) -> Result<()> {
    if attached.len() != saved.len() {
        return Err(Code::Busy.error("the disk has just been given another VM; try again"));
    }
    for (volume, saved) in attached.iter().zip(saved) {
        if volumes::is_unchanged(host, volume.id, saved)? {
            continue;
        }
        let path = saved.attachment.path.as_deref().unwrap_or_default();
        let suffix = if saved.attachment.read_only {
            ":ro"
        } else {
            ""
        };
        return Err(Code::Usage.error(format!(
            "its volume \"{}\" has changed since the suspend, so the VM's memory no longer matches \
             it. To resume on a copy of what it held then, add --volume NEW-NAME:{}{suffix}",
            volume.attachment.disk,
            path.escape_debug()
        )));
    }
    Ok(())
}

fn is_for(request: &VolumeRequest, saved: &Volume) -> bool {
    let attachment = &saved.attachment;
    attachment.path.as_ref() == Some(&request.path) && attachment.read_only == request.read_only
}

/// The sandbox that was suspended gets its own disk back. A fork gets one that is named after it.
fn default_name(vm_disk: &Entry, index: usize, saved: &Volume) -> Result<Name> {
    if saved.attachment.attached_to == vm_disk.name {
        return Ok(saved.attachment.disk.clone());
    }
    let name = format!("{}.volume-{}", vm_disk.name, index + 1);
    name.parse()
        .context(|| format!("cannot name a copy of its volume \"{name}\"; name one with --volume"))
}

/// A persistent volume catches up. If the VM may write it, this host also becomes the one that runs it.
fn find(host: &Host, reference: &Reference, read_only: bool, take_over: bool) -> Result<Entry> {
    let disk = host.get(reference, Kind::Disk)?;
    if read_only {
        return persist::catch_up(host, disk);
    }
    let disk = persist::announce(host, disk)?;
    persist::take_lease_for_server(host, disk, take_over)
}

fn find_or_copy(
    host: &Host,
    reference: &Reference,
    vm_disk: &Entry,
    saved: &Volume,
    take_over: bool,
) -> Result<Entry> {
    match reference {
        Reference::Name(name) if host.catalog.check_free(name).is_ok() => {
            let disk = volumes::create_copy(host, name, &vm_disk.record, saved)?;
            host.note(format_args!(
                "created {disk}, a copy of the volume {} as it was suspended",
                saved.attachment.disk
            ));
            Ok(disk)
        }
        _ => find(host, reference, saved.attachment.read_only, take_over),
    }
}

fn attach(disk: &Entry, vm_disk: &Entry, path: Option<String>, read_only: bool) -> AttachedVolume {
    let mut volume = AttachedVolume::new(disk, vm_disk);
    volume.attachment.path = path;
    volume.attachment.read_only = read_only;
    volume
}

fn check_each_disk_once(vm_disk: &Entry, attached: &[AttachedVolume]) -> Result<()> {
    let mut seen = vec![vm_disk.record.id];
    for volume in attached {
        if seen.contains(&volume.id) {
            return Err(Code::Usage.error(format!(
                "the VM would have \"{}\" twice; give each volume a disk of its own",
                volume.attachment.disk
            )));
        }
        seen.push(volume.id);
    }
    Ok(())
}

fn cannot_attach(disk: &Reference) -> String {
    format!("cannot attach \"{disk}\" as a volume")
}
