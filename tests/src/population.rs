//! Fills a store with many generations, by writing their objects directly.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::host::{Host, files_in};
use crate::minio::{BUCKET, Minio, curl};
use crate::{BLOCK, noise};

const TOMBSTONE: &str = "{\"version\":1,\"requires\":[],\"removed\":true}\n";

/// Writes objects into a folder. Each generation is a sandbox with a shared base and a layer of its own.
pub struct Population {
    folder: PathBuf,
    /// A real manifest, of which the others are variants.
    pub manifest: Value,
}

impl Population {
    /// The folder is a directory store, or is to be uploaded.
    pub fn new(folder: &Path) -> Self {
        let host = Host::default();
        host.import("base", &noise(1, BLOCK));
        host.ok("push base");
        let manifest = fs::read(&files_in(host.root.join("store/names"))[0]);
        let manifest = manifest.expect("it was pushed");
        Self {
            folder: folder.into(),
            manifest: serde_json::from_slice(&manifest).expect("it is JSON"),
        }
    }

    /// Writes a generation's manifest, its pointer, and an empty object for its own layer.
    pub fn add_generation(&self, name: &str, generation: usize) {
        let [snapshot, layer] = [(); 2].map(|()| format!("{:032x}", fastrand::u128(..)));
        let key = format!("layers/{layer}/{snapshot}.vhs");
        self.write(&key, "");
        self.write(&format!("ids/{snapshot}/{name}@{generation}"), "");

        let mut manifest = self.manifest.clone();
        manifest["name"] = name.into();
        manifest["generation"] = generation.into();
        manifest["id"] = snapshot.into();
        let layers = &mut manifest["parts"]["disk"]["layers"];
        let mut own = layers[0].clone();
        own["id"] = layer.into();
        own["key"] = key.into();
        layers.as_array_mut().expect("it is a list").push(own);
        self.write(&slot(name, generation), &format!("{manifest:#}"));
    }

    /// Writes a tombstone under each of these numbers.
    pub fn add_tombstones(&self, name: &str, generations: Range<usize>) {
        for generation in generations {
            self.write(&slot(name, generation), TOMBSTONE);
        }
    }

    /// Moves the objects into the store of [`Minio::host`], as one tar that the server unpacks.
    pub fn upload(&self, minio: &Minio) {
        let host = minio.host();
        let folder = self.folder.display();
        host.shell(&format!(
            "(cd {folder} && find * -type f | tar -cT - --transform s,^,team/,) > objects.tar; rm -r {folder}"
        ));
        let url = format!("http://{}/{BUCKET}/objects.tar", minio.address);
        let header = "X-Amz-Meta-Snowball-Auto-Extract: true";
        curl(&host, &["-H", header, "--upload-file", "objects.tar", &url]);
    }

    fn write(&self, key: &str, contents: &str) {
        let path = self.folder.join(key);
        fs::create_dir_all(path.parent().expect("it is in a folder")).expect("there is room");
        fs::write(path, contents).expect("there is room");
    }
}

/// The key of a generation's manifest or tombstone.
pub fn slot(name: &str, generation: usize) -> String {
    format!("names/{name}@/{:010}.json", 9_999_999_999 - generation)
}
