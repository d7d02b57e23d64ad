//! Reads a crate's source, and finds what each module imports from the crate's other modules.

use std::collections::{BTreeMap, BTreeSet};

use syn::visit::{self, Visit};

/// The names that lead from the crate's root to a module or an item.
pub type ItemPath = Vec<String>;

/// Gives the text of the module's file.
pub type ReadModule<'a> = &'a dyn Fn(&[String]) -> String;

/// The modules of one crate, without those that only tests compile.
#[derive(Default)]
pub struct Crate {
    modules: BTreeMap<ItemPath, Module>,
}

#[derive(Default)]
struct Module {
    /// The path, as it is written, behind each name that a `use` brings in.
    aliases: BTreeMap<String, ItemPath>,
    /// The paths in the module's code and private `use` lines, as they are written.
    mentions: BTreeSet<ItemPath>,
}

impl Crate {
    pub fn read(read_module: ReadModule) -> Self {
        let mut source = Self::default();
        source.read_file(Vec::new(), read_module);
        source
    }

    fn read_file(&mut self, path: ItemPath, read_module: ReadModule) {
        let file = syn::parse_file(&read_module(&path)).unwrap();
        let mut reader = FileReader::default();
        reader.visit_file(&file);

        for child in reader.children {
            self.read_file([&path[..], &[child]].concat(), read_module);
        }
        self.modules.insert(path, reader.module);
    }

    /// Each module, with the other modules that define what it uses.
    pub fn imports(&self) -> BTreeMap<ItemPath, BTreeSet<ItemPath>> {
        let mut imports = BTreeMap::new();
        for (path, module) in &self.modules {
            let mut definers = BTreeSet::new();
            for mention in &module.mentions {
                definers.extend(self.definer(path, mention));
            }
            definers.remove(path);
            imports.insert(path.clone(), definers);
        }
        imports
    }

    /// The module that defines the item which `user` calls `written`, following re-exports.
    /// There is none for an item of another crate, or for a path that names a module.
    fn definer(&self, user: &[String], written: &[String]) -> Option<ItemPath> {
        let mut at = user.to_vec();
        for (index, name) in written.iter().enumerate() {
            let child = [&at[..], std::slice::from_ref(name)].concat();
            let is_last = index + 1 == written.len();
            let alias = self.modules[&at].aliases.get(name);
            match name.as_str() {
                "crate" => at.clear(),
                "super" => at.truncate(at.len().saturating_sub(1)),
                "self" => {}
                // A function may be re-exported under the name of its own module.
                _ if self.modules.contains_key(&child) && !(is_last && alias.is_some()) => {
                    at = child;
                }
                _ => {
                    return match alias {
                        // A path that starts with its own alias, such as `use tar::tar`, is another crate's.
                        Some(target) if target[0] == *name && !is_last => None,
                        Some(target) if target.len() == 1 && target[0] == *name => None,
                        Some(target) => {
                            self.definer(&at, &[target, &written[index + 1..]].concat())
                        }
                        None if index == 0 => None,
                        None => Some(at),
                    };
                }
            }
        }
        None
    }
}

#[derive(Default)]
struct FileReader {
    module: Module,
    children: Vec<String>,
}

impl FileReader {
    fn read_use(&mut self, mut path: ItemPath, tree: &syn::UseTree, is_private: bool) {
        let (name, alias) = match tree {
            syn::UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.read_use(path, &step.tree, is_private);
            }
            syn::UseTree::Group(group) => {
                for tree in &group.items {
                    self.read_use(path.clone(), tree, is_private);
                }
                return;
            }
            syn::UseTree::Name(leaf) => (leaf.ident.to_string(), None),
            syn::UseTree::Rename(leaf) => (leaf.ident.to_string(), Some(leaf.rename.to_string())),
            syn::UseTree::Glob(_) => ("*".to_owned(), None),
        };
        if name != "self" {
            path.push(name);
        }
        // A re-export only offers an item to others, so it makes no dependency of its own.
        if is_private {
            self.module.mentions.insert(path.clone());
        }
        let alias = alias.unwrap_or_else(|| path[path.len() - 1].clone());
        self.module.aliases.insert(alias, path);
    }
}

impl Visit<'_> for FileReader {
    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        if is_only_for_tests(&item.attrs) {
            return;
        }
        if item.content.is_none() {
            self.children.push(item.ident.to_string());
        }
        visit::visit_item_mod(self, item);
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        if !is_only_for_tests(&item.attrs) {
            let is_private = matches!(item.vis, syn::Visibility::Inherited);
            self.read_use(Vec::new(), &item.tree, is_private);
        }
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        let names = path.segments.iter().map(|part| part.ident.to_string());
        let written: ItemPath = names.collect();
        if written.len() > 1 || written[0].starts_with(char::is_uppercase) {
            self.module.mentions.insert(written);
        }
        visit::visit_path(self, path);
    }
}

fn is_only_for_tests(attributes: &[syn::Attribute]) -> bool {
    attributes.iter().any(|attribute| match &attribute.meta {
        syn::Meta::List(list) => list.path.is_ident("cfg") && list.tokens.to_string() == "test",
        _ => false,
    })
}
