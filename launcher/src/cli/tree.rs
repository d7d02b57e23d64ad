//! Lineage as a tree, in which only a fork indents: a thousand checkpoints in a row stay in one column.

use std::collections::{HashMap, HashSet};

use snapblk_cache::catalog::Record;

/// The position of each record in the order of drawing, with the lines that go before its name.
pub fn draw(records: &[&Record]) -> Vec<(usize, String)> {
    let mut by_age: Vec<usize> = (0..records.len()).collect();
    by_age.sort_by_key(|&at| &records[at].created);
    let mut children = HashMap::<_, Vec<usize>>::new();
    let listed: HashSet<_> = records.iter().map(|record| record.id).collect();
    by_age.iter().for_each(|&at| {
        children
            .entry(records[at].parent.filter(|id| listed.contains(id)))
            .or_default()
            .push(at)
    });

    let (mut drawn, mut seen) = (Vec::new(), HashSet::new());
    // Records whose parents form a loop, which only a damaged store can give, have no root to hang from.
    for root in children
        .remove(&None)
        .unwrap_or_default()
        .into_iter()
        .chain(by_age)
    {
        let mut pending = vec![(root, String::new(), String::new())];
        while let Some((at, before, below)) = pending.pop() {
            if !seen.insert(at) {
                continue;
            }
            drawn.push((at, before));
            // The youngest goes on in the same column, and the others branch off it.
            let mut next = children.remove(&Some(records[at].id)).unwrap_or_default();
            pending.extend(
                next.pop()
                    .map(|youngest| (youngest, format!("{below}└ "), below.clone())),
            );
            pending.extend(
                next.iter()
                    .rev()
                    .map(|&other| (other, format!("{below}├ "), format!("{below}│ "))),
            );
        }
    }
    drawn
}
