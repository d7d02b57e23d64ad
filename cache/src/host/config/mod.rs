//! `snapblk.toml`: the settings of a root. Flags and the environment beat them.

mod budget;
mod mistakes;
mod values;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::budget::Budget;
use self::mistakes::suggest;
use crate::host::root::Root;
use crate::host::store_url;
use crate::model::error::if_present;
use crate::{Code, Context, Result};

const MAX_BYTES: u64 = 1 << 20;

/// The whole file.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The store to use: one of `stores`, a URL, or a directory.
    pub store: Option<String>,
    /// Stores, by name.
    pub stores: BTreeMap<String, StoreSettings>,
    /// The `[cache]` table.
    pub cache: Cache,
    /// The `[serve]` table.
    pub serve: Serve,
}

/// How to use one store.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StoreSettings {
    /// `s3://bucket/prefix`, or a directory.
    pub url: String,
    /// The S3 endpoint.
    pub endpoint: Option<String>,
    /// The AWS region.
    pub region: Option<String>,
    /// The AWS profile.
    pub profile: Option<String>,
    /// An HTTP range cache in front of it.
    pub mirror: Option<String>,
    /// The server-side encryption of every object, such as `AES256` or `aws:kms`.
    pub sse: Option<String>,
    /// The key for `aws:kms`.
    pub sse_kms_key_id: Option<String>,
    /// The storage class of layers.
    pub storage_class: Option<String>,
    /// Push even if the store ignores conditional writes.
    #[serde(default)]
    pub allow_overwrites: bool,
}

/// How the cache is filled and emptied.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cache {
    /// The budget.
    #[serde(deserialize_with = "values::budget")]
    pub max_bytes: Budget,
    /// What to fetch before a guest asks for it.
    pub prefetch: Prefetch,
    /// The most bytes a second that prefetching may download, for all disks together.
    #[serde(deserialize_with = "values::size")]
    pub prefetch_bytes_per_second: Option<u64>,
}

/// Defaults for the flags of `serve`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[expect(missing_docs, reason = "the fields are the flags")]
pub struct Serve {
    #[serde(deserialize_with = "values::duration")]
    pub io_deadline: Option<Duration>,
    #[serde(deserialize_with = "values::duration")]
    pub poll: Option<Duration>,
}

/// What is fetched before a guest asks for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Prefetch {
    /// Nothing.
    None,
    /// What earlier boots read.
    Hints,
    /// That, and then the rest.
    #[default]
    All,
}

impl Config {
    /// The root's settings, or the defaults if it has no file.
    pub fn load(root: &Root) -> Result<Self> {
        let load = || {
            let Some(file) = if_present(File::open(root.config()))? else {
                return Ok(Self::default());
            };
            let mut bytes = Vec::new();
            if file.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
                return Err(Code::Usage.error("it is longer than 1 MiB"));
            }
            let text = String::from_utf8(bytes)
                .map_err(|_| Code::Usage.error("it is not UTF-8; save it as that"))?;
            let mut config = Self::parse(&text)?;
            for store in config.stores.values_mut() {
                store.url = store_url::parse(&store.url, root.path())?;
            }
            config.check_stores().map(|()| config)
        };
        load().context(|| format!("cannot use {}", root.config().display()))
    }

    fn parse(text: &str) -> Result<Self> {
        toml::from_str(text).map_err(|error| {
            let before = text
                .as_bytes()
                .get(..error.span().map_or(0, |span| span.start))
                .unwrap_or_default();
            let line = before.iter().filter(|&&byte| byte == b'\n').count() + 1;
            Code::Usage.error(format!("line {line}: {}", suggest(error.message())))
        })
    }

    /// A store is known by its URL, so a second entry's settings would never apply.
    fn check_stores(&self) -> Result<()> {
        let mut names = BTreeMap::new();
        for (name, store) in &self.stores {
            if let Some(other) = names
                .insert(&store.url, name)
                .filter(|&other| self.stores[other] != *store)
            {
                let url = &store.url;
                return Err(Code::Usage.error(format!(
                    "the stores {other:?} and {name:?} are both {url}, with different settings; give each its own prefix"
                )));
            }
        }
        Ok(())
    }

    /// The settings of the store at a URL: those of the longest entry that it lies in.
    pub fn settings_of(&self, url: &str) -> StoreSettings {
        let contains = |store: &&StoreSettings| {
            url.strip_prefix(store.url.as_str())
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        self.stores
            .values()
            .filter(contains)
            .max_by_key(|store| store.url.len())
            .cloned()
            .unwrap_or_default()
    }

    /// The URL of the store that a user has typed: a name in `stores`, a URL, or a directory relative to `base`.
    pub fn store_url(&self, typed: &str, base: &Path) -> Result<String> {
        if let Some(named) = self.stores.get(typed) {
            return Ok(named.url.clone());
        }
        let is_alike = |name: &&String| {
            strsim::damerau_levenshtein(&name.to_lowercase(), &typed.to_lowercase()) <= 1
        };
        match self.stores.keys().find(is_alike) {
            Some(name) if !typed.contains('/') && !base.join(typed).is_dir() => Err(Code::Usage.error(format!(
                "there is no store named {typed:?}; did you mean {name:?}? For a new directory, write \"./{typed}\""
            ))),
            _ => store_url::parse(typed, base),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn line_endings_a_byte_order_mark_and_spacing_change_nothing() {
        let clean = Config::parse("store = \"a\"\n[cache]\nmax_bytes = \"1G\"\n").unwrap();
        assert_eq!(clean.cache.max_bytes, Budget::Bytes(1 << 30));
        let typed = "\u{feff}store='a'  \r\n\r\n\t[ cache ]\r\n  max_bytes\t=\t1073741824";
        assert_eq!(Config::parse(typed).unwrap(), clean);
    }

    #[test]
    fn two_entries_for_one_store_must_agree() {
        let check = |more| {
            Config::parse(&format!(
                "[stores.a]\nurl = 'x'\n[stores.b]\nurl = 'x'\n{more}"
            ))?
            .check_stores()
        };
        check("").unwrap();
        assert!(
            check("region = 'r'")
                .unwrap_err()
                .message
                .contains("\"a\" and \"b\"")
        );
    }

    #[test]
    fn a_store_gets_the_settings_of_the_longest_entry_that_it_lies_in() {
        let text = "[stores.a]\nurl = 's3://b/p'\nsse = 'outer'\n[stores.b]\nurl = 's3://b/p/q'\nsse = 'inner'";
        let config = Config::parse(text).unwrap();
        for (url, sse) in [
            ("s3://b/p", Some("outer")),
            ("s3://b/p/tenant", Some("outer")),
            ("s3://b/p/q/tenant", Some("inner")),
            ("s3://b/p/qq", Some("outer")),
            ("s3://b/pp", None),
            ("s3://b", None),
        ] {
            assert_eq!(config.settings_of(url).sse.as_deref(), sse, "{url}");
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line_and_an_unknown_key_with_the_nearest_right_one() {
        for (text, message) in [
            (
                "\n[cache]\nmax-byte = 1",
                "line 3: unknown key \"max-byte\"; did you mean \"max_bytes\"?",
            ),
            (
                "[chache]",
                "line 1: unknown key \"chache\"; did you mean \"cache\"?",
            ),
            (
                "[stores.a]\r\nurl = 'x'\r\nRegion = 'y'",
                "line 3: unknown key \"Region\"; did you mean \"region\"?",
            ),
            (
                "[cache]\nmax_bytes = '120%'",
                "line 2: write a whole share from 0% to 100%",
            ),
        ] {
            assert_eq!(Config::parse(text).unwrap_err().message, message);
        }
    }
}
