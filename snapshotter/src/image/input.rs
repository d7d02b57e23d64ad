//! Works out what kind of source an import has, and reads as much of it as needs no layer.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use snapblk_cache::host::root::Root;
use snapblk_cache::model::error::if_present;
use snapblk_cache::{Code, Error, Result};

use super::archive::{self, Ending};
use super::container::{ContainerImage, RegistryCredentials, Resolver, Source, holds_saved_images};
use super::decompress::decompress;
use super::detect::{Detected, detect};
use super::folder;
use super::format::Format;
use super::spool::Spooler;
use super::stream::{FileRange, ProgressReader};
use super::tree::Tree;
use crate::progress::Progress;

/// A source that is ready to be put into a layer.
pub enum Input {
    Disk(DiskImage),
    Files(Files),
}

/// What becomes an ext4 filesystem.
pub enum Files {
    /// The files of a folder or a tar.
    Tree(Tree),
    Container(Box<ContainerImage>),
}

impl From<ContainerImage> for Input {
    fn from(image: ContainerImage) -> Self {
        Self::Files(Files::Container(Box::new(image)))
    }
}

/// A file that holds a whole disk.
pub struct DiskImage {
    pub file: File,
    pub length: u64,
    pub format: Format,
}

/// What an open file has turned out to be.
enum Opened {
    Folder(File),
    Disk(DiskImage),
    Tar(Tree),
}

/// Reads the source of one import.
pub struct InputReader<'a> {
    /// A path, or the name of a container image.
    pub source: &'a Path,
    /// The format that the user has given, in which case the file is not examined.
    pub format: Option<Format>,
    pub credentials: Option<&'a RegistryCredentials>,
    pub root: &'a Root,
    pub spooler: &'a Spooler,
    pub progress: &'a Progress,
}

impl InputReader<'_> {
    /// If there is a `stream`, it is read in place of the path, which then only names it.
    pub fn read(&self, stream: Option<File>) -> Result<Input> {
        let resolver = Resolver {
            source: &self.source.to_string_lossy(),
            credentials: self.credentials,
            progress: self.progress,
        };
        if let Some(source) = Source::parse(self.source) {
            return Ok(self.read_container(&resolver, source)?.into());
        }

        let file = match stream {
            Some(stream) => stream,
            None => open(self.source)?,
        };
        match self.examine(file)? {
            Opened::Disk(disk) => Ok(Input::Disk(disk)),
            Opened::Folder(_) if self.format.is_some() => Err(format_is_for_files("a folder")),
            Opened::Folder(top) => {
                let tree = folder::read(top, self.root, self.progress)?;
                if is_oci_layout(&tree) {
                    let folder = self.source.display();
                    return Err(Code::Usage.error(format!(
                        "it is an OCI image layout; import oci:{folder} for the image, or a folder around it for these files"
                    )));
                }
                Ok(Input::Files(Files::Tree(tree)))
            }
            Opened::Tar(tar) if holds_saved_images(&tar) => {
                Ok(resolver.in_saved(tar, None)?.into())
            }
            Opened::Tar(tar) if is_oci_layout(&tar) => {
                Err(Code::Usage
                    .error("it is an OCI archive; unpack it with tar, and import oci:DIR"))
            }
            Opened::Tar(tree) => Ok(Input::Files(Files::Tree(tree))),
        }
    }

    fn read_container(
        &self,
        resolver: &Resolver<'_>,
        source: Source<'_>,
    ) -> Result<ContainerImage> {
        if self.format.is_some() {
            return Err(format_is_for_files("a container image"));
        }
        match source {
            Source::Registry { reference } => resolver.in_registry(reference),
            Source::Layout { folder, tag } => resolver.in_layout(folder, tag),
            Source::Saved { file, tag } => resolver.in_saved(self.read_saved_tar(file)?, tag),
        }
    }

    fn read_saved_tar(&self, path: &Path) -> Result<Tree> {
        match self.examine(open(path)?) {
            Ok(Opened::Tar(tar)) => Ok(tar),
            Err(error) if error.code != Code::Usage || self.spooler.is_over_limit() => Err(error),
            // Any other usage error would advise converting the file to a raw image, which is no help here.
            _ => Err(Code::Usage.error("it is not a tar; make one with \"docker save\"")),
        }
    }

    /// Finds out what a file is. If it is a tar, its entries are read as well.
    fn examine(&self, mut file: File) -> Result<Opened> {
        let file_type = file.metadata()?.file_type();
        if file_type.is_dir() {
            return Ok(Opened::Folder(file));
        }
        if !file_type.is_file() && !file_type.is_block_device() {
            // A pipe is first read to its end, where a VHS has its index and a VHD its signature.
            self.progress.stage("reading", 0);
            let pipe = ProgressReader::new(file, self.progress);
            file = self.spooler.spool(pipe, self.progress)?;
        }

        let length = file.seek(SeekFrom::End(0))?;
        let detected = match self.format {
            Some(format) => Detected::Disk(format),
            None => detect(&file, length)?,
        };
        match detected {
            Detected::Disk(format) => Ok(Opened::Disk(DiskImage {
                file,
                length,
                format,
            })),
            Detected::Tar => Ok(Opened::Tar(self.read_tar(file)?)),
            Detected::CompressedTar => {
                self.progress.stage("decompressing", length);
                let packed = ProgressReader::new(FileRange::new(&file, 0..length), self.progress);
                let tar = self.spooler.spool(decompress(packed)?, self.progress)?;
                Ok(Opened::Tar(self.read_tar(tar)?))
            }
        }
    }

    fn read_tar(&self, tar: File) -> Result<Tree> {
        self.progress.stage("reading the tar", 0);
        let mut tree = Tree::default();
        archive::apply(&mut tree, tar, Ending::MarkerRequired, self.progress)?;
        Ok(tree)
    }
}

fn open(path: &Path) -> Result<File> {
    let file = if_present(File::open(path))?;
    file.ok_or_else(|| Code::NotFound.error("there is no such file or folder"))
}

fn is_oci_layout(files: &Tree) -> bool {
    files.file("oci-layout").is_some() && files.file("index.json").is_some()
}

fn format_is_for_files(what: &str) -> Error {
    Code::Usage.error(format!("it is {what}, and --format is for files"))
}
