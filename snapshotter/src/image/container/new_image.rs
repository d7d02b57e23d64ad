//! Adds an image to a folder in the OCI image layout.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use oci_spec::image::{ANNOTATION_REF_NAME, Arch, MediaType};
use serde_json::{Value, json};
use sha2::{Digest as _, Sha256};
use snapblk_cache::catalog::Image;
use snapblk_cache::host::medium;
use snapblk_cache::model::error::if_present;
use snapblk_cache::{Code, Context, Result};
use tempfile::NamedTempFile;

use super::digest::Digest;
use super::manifest;
use crate::file_access::{NEW_FILE_MODE, copy_owner_and_mode};
use crate::free_space::MarginWriter;

const BUFFER_BYTES: usize = 1 << 20;

/// An image whose layers are being written. It is in the layout only once [`Self::finish`] has tagged it.
pub struct NewImage {
    folder: PathBuf,
    /// The descriptor of each layer, and the digest of its tar.
    layers: Vec<Value>,
    diff_ids: Vec<String>,
}

impl NewImage {
    /// The folder must be a layout, be empty, or not exist.
    pub fn begin(folder: &Path) -> Result<Self> {
        let marker = folder.join("oci-layout");
        if !marker.try_exists()? {
            fs::create_dir_all(folder)?;
            // Another export may have begun the layout since.
            if fs::read_dir(folder)?.next().is_some() && !marker.try_exists()? {
                return Err(Code::Usage.error(
                    "the folder has other files, and is no OCI image layout; name a new or an empty one",
                ));
            }
            let mut file = File::create(marker)?;
            file.write_all(br#"{"imageLayoutVersion":"1.0.0"}"#)?;
            medium::sync(&file)?;
        }
        let image = Self {
            folder: folder.into(),
            layers: Vec::new(),
            diff_ids: Vec::new(),
        };
        fs::create_dir_all(image.blobs())?;
        // A layout is not valid without an index, even if this export fails.
        if !image.index_path().try_exists()? {
            image.edit_index(|_| {})?;
        }
        Ok(image)
    }

    /// Adds the tar that `write` gives as the next layer.
    pub fn add_layer<T>(&mut self, write: impl FnOnce(&mut dyn Write) -> Result<T>) -> Result<T> {
        let temporary = self.temporary_file()?;
        let file = temporary.as_file().try_clone()?;
        let blob = Hashing::new(MarginWriter::new(&file)?);
        let compressed = GzEncoder::new(
            BufWriter::with_capacity(BUFFER_BYTES, blob),
            Compression::fast(),
        );
        let mut tar = BufWriter::with_capacity(BUFFER_BYTES, Hashing::new(compressed));
        let result = write(&mut tar)?;

        let Hashing { output, hasher } = tar.into_inner().map_err(io::Error::from)?;
        let blob = output.finish()?.into_inner().map_err(io::Error::from)?;
        let digest = Digest::from_hasher(blob.hasher);
        self.diff_ids.push(Digest::from_hasher(hasher).to_string());
        let descriptor = self.keep_blob(temporary, &digest, &MediaType::ImageLayerGzip)?;
        self.layers.push(descriptor);
        Ok(result)
    }

    /// Writes the configuration and the manifest, and moves the tag to this image.
    pub fn finish(self, tag: &str, settings: Option<&Image>) -> Result<()> {
        let configuration = json!({
            "architecture": Arch::default(),
            "os": "linux",
            "config": settings.map_or(json!({}), run_settings),
            "rootfs": { "type": "layers", "diff_ids": self.diff_ids },
        });
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MediaType::ImageManifest,
            "config": self.add_json(&configuration, &MediaType::ImageConfig)?,
            "layers": self.layers,
        });
        let mut descriptor = self.add_json(&manifest, &MediaType::ImageManifest)?;
        descriptor["annotations"] = json!({ ANNOTATION_REF_NAME: tag });
        for folder in self.blobs().ancestors().take(2) {
            medium::sync_folder(folder)?;
        }
        self.edit_index(|entries| {
            entries.retain(|entry| entry["annotations"][ANNOTATION_REF_NAME] != tag);
            entries.push(descriptor);
        })
        .context(|| "index.json")
    }

    fn edit_index(&self, edit: impl FnOnce(&mut Vec<Value>)) -> Result<()> {
        // Exports into one layout take turns here, so that none loses another's tag.
        let lock = File::open(&self.folder)?;
        lock.lock()?;

        let path = self.index_path();
        let mut temporary = self.temporary_file()?;
        let mut index: Value = match if_present(File::open(&path))? {
            Some(file) => {
                copy_owner_and_mode(&file.metadata()?, temporary.as_file())?;
                manifest::read_and_parse(file)?
            }
            None => json!({ "schemaVersion": 2, "mediaType": MediaType::ImageIndex }),
        };
        let Some(fields) = index.as_object_mut() else {
            return Err(Code::Corrupt.error("it is no index; name another folder"));
        };
        let mut entries = match fields.remove("manifests") {
            Some(Value::Array(entries)) => entries,
            _ => Vec::new(),
        };
        edit(&mut entries);
        fields.insert("manifests".into(), entries.into());

        temporary.write_all(index.to_string().as_bytes())?;
        persist(temporary, &path)?;
        Ok(medium::sync_folder(&self.folder)?)
    }

    fn add_json(&self, value: &Value, media_type: &MediaType) -> Result<Value> {
        let text = value.to_string();
        let mut temporary = self.temporary_file()?;
        temporary.write_all(text.as_bytes())?;
        self.keep_blob(temporary, &Digest::of(text.as_bytes()), media_type)
    }

    /// Returns the blob's descriptor.
    fn keep_blob(
        &self,
        blob: NamedTempFile,
        digest: &Digest,
        media_type: &MediaType,
    ) -> Result<Value> {
        let size = blob.as_file().metadata()?.len();
        persist(blob, &self.blobs().join(digest.hex()))?;
        Ok(json!({ "mediaType": media_type, "digest": digest.to_string(), "size": size }))
    }

    fn temporary_file(&self) -> io::Result<NamedTempFile> {
        tempfile::Builder::new()
            .prefix(".snapblk-")
            .permissions(Permissions::from_mode(NEW_FILE_MODE))
            .tempfile_in(&self.folder)
    }

    fn index_path(&self) -> PathBuf {
        self.folder.join("index.json")
    }

    fn blobs(&self) -> PathBuf {
        self.folder.join("blobs/sha256")
    }
}

fn persist(temporary: NamedTempFile, path: &Path) -> Result<()> {
    medium::sync(temporary.as_file())?;
    temporary.persist(path).map_err(|failed| failed.error)?;
    Ok(())
}

/// The `config` of an image's configuration, without the settings that are not set.
fn run_settings(image: &Image) -> Value {
    let settings = [
        ("Env", json!(image.env)),
        ("WorkingDir", json!(image.workdir)),
        ("Entrypoint", json!(image.entrypoint)),
        ("Cmd", json!(image.cmd)),
        ("User", json!(image.user)),
        ("StopSignal", json!(image.stop_signal)),
    ];
    let is_set = |(_, value): &(&str, Value)| ![json!(null), json!(""), json!([])].contains(value);
    settings.into_iter().filter(is_set).collect()
}

/// Hashes what is written through it.
struct Hashing<W> {
    output: W,
    hasher: Sha256,
}

impl<W> Hashing<W> {
    fn new(output: W) -> Self {
        Self {
            output,
            hasher: Sha256::new(),
        }
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.output.write(bytes)?;
        self.hasher.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}
