//! Draws which record was made from which. Only a fork indents, so a thousand checkpoints in a row
//! stay in one column.

use std::collections::{HashMap, HashSet};

use snapblk_cache::catalog::Record;
use snapblk_cache::model::id::RecordId;

/// One line of the tree.
pub struct Row {
    /// The record's position in the list that was drawn.
    pub index: usize,
    /// What goes before the record's name.
    pub branches: String,
}

/// A row that is still to be drawn.
struct Pending {
    row: Row,
    /// What goes before the branches of the record's children.
    indent: String,
}

pub fn draw(records: &[&Record]) -> Vec<Row> {
    let mut by_age: Vec<usize> = (0..records.len()).collect();
    by_age.sort_by_key(|&index| &records[index].created);

    let listed: HashSet<RecordId> = records.iter().map(|record| record.id).collect();
    let mut roots = Vec::new();
    let mut children: HashMap<RecordId, Vec<usize>> = HashMap::new();
    for &index in &by_age {
        match records[index].parent {
            Some(parent) if listed.contains(&parent) => {
                children.entry(parent).or_default().push(index);
            }
            _ => roots.push(index),
        }
    }

    let mut rows = Vec::new();
    let mut drawn = HashSet::new();
    // A damaged store can give records whose parents form a loop, and which no root leads to. So
    // after the roots, every record is tried as one.
    for root in roots.into_iter().chain(by_age) {
        let mut stack = vec![pending(root, String::new(), String::new())];
        while let Some(Pending { row, indent }) = stack.pop() {
            let is_new = drawn.insert(row.index);
            if !is_new {
                continue;
            }
            let own_children = children.remove(&records[row.index].id).unwrap_or_default();
            push_children(&mut stack, &own_children, &indent);
            rows.push(row);
        }
    }
    rows
}

/// The youngest child is drawn last, and goes on in its parent's column. The others branch off.
fn push_children(stack: &mut Vec<Pending>, children: &[usize], indent: &str) {
    let Some((&youngest, older)) = children.split_last() else {
        return;
    };
    stack.push(pending(youngest, format!("{indent}└ "), indent.into()));
    for &child in older.iter().rev() {
        stack.push(pending(child, format!("{indent}├ "), format!("{indent}│ ")));
    }
}

fn pending(index: usize, branches: String, indent: String) -> Pending {
    Pending {
        row: Row { index, branches },
        indent,
    }
}
