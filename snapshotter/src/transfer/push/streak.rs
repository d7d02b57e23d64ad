//! Streaks: pushes of one disk that follow each other closely, and so need not find out again what the last one knew.
//!
//! A streak starts with a full push, whose hold then stays. Each *follow-up* relies on three things:
//!
//! - The objects of the last generation were checked under that hold, which has covered them ever since.
//! - Its number follows the last one's. If another host has pushed, or has taken the lease, that number is used up.
//! - The list after its manifest shows the last generation just below. No other store could show that.
//!
//! Whenever one of these is in doubt, the follow-up gives way to a full push.

use serde::{Deserialize, Serialize};
use snapblk_cache::Result;
use snapblk_cache::model::id::HoldId;

use super::request::{Push, Pushed};
use super::{admission, full, presence, publication, succession, upload};
use crate::parallel;
use crate::repository::manifest::Manifest;
use crate::repository::names::{self, GenerationRef, Newest};
use crate::store::Store;
use crate::transfer::work::Work;
use crate::transfer::{hints, hold, identity, remove};

/// What one push of a streak tells the next. The command keeps it, with the lock of its hold.
#[derive(Debug, Serialize, Deserialize)]
pub struct Streak {
    hold: HoldId,
    last: Manifest,
    /// If the name keeps only some generations, their numbers, newest first.
    kept: Vec<u64>,
}

/// Pushes in full, and starts a streak if it can. The lock of its hold then comes with the result.
#[derive(Debug, Serialize, Deserialize)]
pub struct StartStreak(pub Push);

/// Pushes the next snapshot of a streak. It gives `None` if that needs a full push.
#[derive(Debug, Serialize, Deserialize)]
pub struct FollowUp {
    /// The push.
    pub push: Push,
    /// What the last one has given.
    pub streak: Streak,
}

pub fn start(work: &mut Work<'_>, request: &Push) -> Result<(Pushed, Option<Streak>)> {
    let store = &*work.store()?;
    let (finished, hold) = full::push_and_hold(work, store, request)?;
    let Some(hold) = hold else {
        return Ok((finished.pushed, None));
    };

    // A follow-up does not list before it writes, so only the store keeps it from replacing another host's manifest.
    let can_follow = || -> Result<bool> {
        Ok(hold.store_honours_conditions(store)?
            && admission::is_standing(&work.catalog, store, request)?)
    };
    let Some(kept) = finished.kept.filter(|_| can_follow().unwrap_or(false)) else {
        hold.release(&work.catalog, store);
        return Ok((finished.pushed, None));
    };

    work.pass_to_command(hold.lock())?;
    let streak = Streak {
        hold: hold.id(),
        last: finished.manifest,
        kept,
    };
    Ok((finished.pushed, Some(streak)))
}

pub fn follow_up(work: &mut Work<'_>, request: FollowUp) -> Result<Option<(Pushed, Streak)>> {
    let store = &*work.store()?;
    let FollowUp { push, mut streak } = request;
    let snapshot = &push.snapshot.record;
    let newest = Newest {
        last_generation: streak.last.generation,
        manifest: Some(streak.last.clone()),
    };
    let is_sequel = push.name == streak.last.name
        && snapshot.fingerprint() != streak.last.entry().record.fingerprint()
        && succession::check(&work.catalog, store, &push, &newest).is_ok();
    if !is_sequel {
        return Ok(None);
    }

    work.lock_layers(snapshot)?;
    identity::confirm_if_directory(&work.catalog, store)?;
    hold::rewrite(&work.catalog, store, streak.hold, &snapshot.all_layers())?;
    let presence = presence::check_new_layers(&work.catalog, store, snapshot, &streak.last)?;
    if presence.iter().any(|layer| !layer.damaged.is_empty()) {
        return Ok(None);
    }
    let uploaded = upload::upload_missing(work, store, snapshot, presence)?;

    let manifest = publication::next_manifest(&push, &newest, &uploaded.objects)?;
    if !publication::create(work, store, &push, &manifest)? {
        return Ok(None);
    }
    if !names::is_newest_above_live(store, &manifest)? {
        publication::withdraw_if_reused(store, &manifest)?;
        return Ok(None);
    }

    let root = work.catalog.root();
    let (pointer_written, ()) = parallel::join(
        || names::write_pointer(store, &manifest),
        || hints::put(root, store, snapshot),
    );
    pointer_written?;
    identity::confirm_if_directory(&work.catalog, store)?;
    let pushed = publication::record(work, store, &push, &manifest, uploaded.totals)?;

    streak.last = manifest;
    if let Some(keep) = push.keep
        && let Err(error) = remove_surplus(work, store, &mut streak, keep)
    {
        tracing::warn!("older generations stay until the next push: {error}");
    }
    Ok(Some((pushed, streak)))
}

fn remove_surplus(
    work: &mut Work<'_>,
    store: &dyn Store,
    streak: &mut Streak,
    keep: u64,
) -> Result<()> {
    let keep = usize::try_from(keep).unwrap_or(usize::MAX);
    streak.kept.insert(0, streak.last.generation);
    let surplus: Vec<GenerationRef> = streak
        .kept
        .iter()
        .skip(keep)
        .map(|&number| GenerationRef::new(&streak.last.name, number))
        .collect();
    remove::remove_generations(work, store, &surplus)?;
    streak.kept.truncate(keep);
    Ok(())
}
