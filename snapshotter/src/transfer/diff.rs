//! `diff`: compares two stacks, and fetches only the frames in which they may differ.

use snapblk_cache::Result;
use snapblk_cache::layer::diff;
use snapblk_cache::model::id::LayerId;

use super::fetch;
use super::work::Work;

/// Fetches the blocks that a comparison of two stacks must read.
pub fn fetch_differing(work: &mut Work<'_>, old: &[LayerId], new: &[LayerId]) -> Result<()> {
    let old_stack = fetch::open_stack(work, old, Some(&[]))?;
    let new_stack = fetch::open_stack(work, new, Some(&[]))?;
    let candidates = diff::candidates(&old_stack, &new_stack);
    for layers in [old, new] {
        fetch::open_stack(work, layers, Some(&candidates))?;
    }
    Ok(())
}
