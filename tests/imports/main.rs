//! Checks that imports point one way between the modules of each crate.
//!
//! Within a folder, each file or subfolder is one node, and the folder's `mod.rs` is another. No node may lead back to
//! itself through what it imports. Cargo already refuses a cycle between crates.

mod source;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use self::source::{Crate, ItemPath};

/// For each node, the nodes of the same folder that it imports.
type Graph = BTreeMap<ItemPath, BTreeSet<ItemPath>>;

#[test]
fn imports_point_one_way() {
    let tests = PathBuf::from(std::env::var_os("CARGO_MANIFEST_DIR").unwrap());
    let mut cyclic = Vec::new();
    for name in ["backend", "cache", "launcher", "snapshotter"] {
        let folder = tests.join("..").join(name).join("src");
        let source = Crate::read(&|module| read_module(&folder, module));
        for import in cyclic_imports(&source) {
            cyclic.push(format!("{name}: {import}"));
        }
    }
    assert!(
        cyclic.is_empty(),
        "these are part of a cycle:\n{}",
        cyclic.join("\n")
    );
}

#[test]
fn a_cycle_is_found_through_a_folder_and_a_re_export() {
    let files = BTreeMap::from([
        ("", "mod a; mod b; mod c; pub use self::b::Thing;"),
        ("a", "mod inner;"),
        ("a::inner", "use crate::Thing; pub fn make() {}"),
        (
            "b",
            "use super::a; pub struct Thing; fn f() { a::inner::make() }",
        ),
        ("c", "use crate::b::Thing;"),
    ]);
    let source = Crate::read(&|module| files[module.join("::").as_str()].to_owned());
    assert_eq!(
        cyclic_imports(&source),
        ["a::inner imports b", "b imports a::inner"]
    );
}

fn read_module(folder: &Path, module: &[String]) -> String {
    let path = folder.join(module.join("/"));
    let file = if module.is_empty() {
        folder.join("lib.rs")
    } else if path.is_dir() {
        path.join("mod.rs")
    } else {
        path.with_extension("rs")
    };
    fs::read_to_string(&file).unwrap_or_else(|error| panic!("{}: {error}", file.display()))
}

fn cyclic_imports(source: &Crate) -> Vec<String> {
    let mut graphs: BTreeMap<ItemPath, Graph> = BTreeMap::new();
    let mut edges = Vec::new();
    for (user, definers) in source.imports() {
        for definer in definers {
            let edge = Edge::between(&user, &definer);
            let graph = graphs.entry(edge.folder.clone()).or_default();
            let imported = graph.entry(edge.from.clone()).or_default();
            imported.insert(edge.to.clone());
            edges.push(edge);
        }
    }
    edges.retain(|edge| leads_to(&graphs[&edge.folder], &edge.to, &edge.from));
    edges.into_iter().map(|edge| edge.description).collect()
}

/// An import, as it looks from the deepest folder that holds both of its modules.
struct Edge {
    folder: ItemPath,
    from: ItemPath,
    to: ItemPath,
    description: String,
}

impl Edge {
    fn between(user: &[String], definer: &[String]) -> Self {
        let depth = user.iter().zip(definer).take_while(|(a, b)| a == b).count();
        Self {
            folder: user[..depth].to_vec(),
            from: user.iter().take(depth + 1).cloned().collect(),
            to: definer.iter().take(depth + 1).cloned().collect(),
            description: format!("{} imports {}", user.join("::"), definer.join("::")),
        }
    }
}

fn leads_to(graph: &Graph, start: &ItemPath, goal: &ItemPath) -> bool {
    let mut seen = BTreeSet::new();
    let mut waiting = vec![start];
    while let Some(node) = waiting.pop() {
        if node == goal {
            return true;
        }
        if seen.insert(node) {
            waiting.extend(graph.get(node).into_iter().flatten());
        }
    }
    false
}
