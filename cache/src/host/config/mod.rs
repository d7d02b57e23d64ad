//! `snapblk.toml`, the settings of a root. Flags and the environment override them.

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
use crate::host::root::Root;
use crate::host::store_url;
use crate::model::error::if_present;
use crate::{Code, Context, Result};

const MAX_FILE_BYTES: u64 = 1 << 20;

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
    /// An HTTP range cache in front of the store.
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
    /// How much space the layers may take.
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
pub struct Serve {
    /// The default for `--io-deadline`.
    #[serde(deserialize_with = "values::duration")]
    pub io_deadline: Option<Duration>,
    /// The default for `--poll`.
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
    /// What earlier boots read, and then the rest.
    #[default]
    All,
}

impl Config {
    /// The root's settings, or the defaults if it has no file.
    pub fn load(root: &Root) -> Result<Self> {
        Self::read(root).context(|| format!("cannot use {}", root.config().display()))
    }

    fn read(root: &Root) -> Result<Self> {
        let Some(file) = if_present(File::open(root.config()))? else {
            return Ok(Self::default());
        };
        let text = read_text(file)?;

        let mut config = Self::parse(&text)?;
        for store in config.stores.values_mut() {
            store.url = store_url::parse(&store.url, root.path())?;
        }
        config.check_stores()?;
        Ok(config)
    }

    fn parse(text: &str) -> Result<Self> {
        toml::from_str(text).map_err(|error| mistakes::explain(text, &error))
    }

    /// Refuses two entries that give one URL different settings. Settings are looked up by URL, so
    /// those of one entry would never apply.
    fn check_stores(&self) -> Result<()> {
        let mut name_by_url = BTreeMap::new();
        for (name, store) in &self.stores {
            let url = &store.url;
            if let Some(&other) = name_by_url.get(url)
                && self.stores.get(other) != Some(store)
            {
                return Err(Code::Usage.error(format!(
                    "the stores {other:?} and {name:?} are both {url}, with different settings; \
                     give each its own prefix"
                )));
            }
            name_by_url.insert(url, name);
        }
        Ok(())
    }

    /// The settings of the store at a URL. Of the entries that contain the URL, the one with the
    /// longest URL applies.
    pub fn settings_of(&self, url: &str) -> StoreSettings {
        let containing = self.stores.values().filter(|store| store.contains(url));
        let innermost = containing.max_by_key(|store| store.url.len());
        innermost.cloned().unwrap_or_default()
    }

    /// The URL of the store that a user has typed: a name in `stores`, a URL, or a directory
    /// relative to `base`.
    pub fn store_url(&self, typed: &str, base: &Path) -> Result<String> {
        if let Some(named) = self.stores.get(typed) {
            return Ok(named.url.clone());
        }

        // Without this check, a misspelled name would be taken for a new directory.
        let similar = self
            .stores
            .keys()
            .find(|name| mistakes::is_typo_of(typed, name));
        if let Some(name) = similar
            && !typed.contains('/')
            && !base.join(typed).is_dir()
        {
            return Err(Code::Usage.error(format!(
                "there is no store named {typed:?}; did you mean {name:?}? \
                 For a new directory, write \"./{typed}\""
            )));
        }
        store_url::parse(typed, base)
    }
}

impl StoreSettings {
    /// Whether `url` is this entry's URL, or lies below it.
    fn contains(&self, url: &str) -> bool {
        match url.strip_prefix(&self.url) {
            Some(rest) => rest.is_empty() || rest.starts_with('/'),
            None => false,
        }
    }
}

fn read_text(file: File) -> Result<String> {
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(Code::Usage.error("it is longer than 1 MiB"));
    }
    String::from_utf8(bytes).map_err(|_| Code::Usage.error("it is not UTF-8; save it as that"))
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
