//! Decides what an `export` writes, from its flags and the name of its target.

use std::ffi::OsStr;
use std::path::Path;

use snapblk_cache::catalog::Part;
use snapblk_snapshotter::jobs::{FilesFormat, Format, ImageSource};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExportFormat {
    Blocks(Format),
    Files(FilesFormat),
}

impl ExportFormat {
    pub const NAMED: [(&str, Self); 3] = [
        ("raw", Self::Blocks(Format::Raw)),
        ("vhs", Self::Blocks(Format::Vhs)),
        ("tar", Self::Files(FilesFormat::Tar)),
    ];

    /// The format of an `export` that has no `--format`.
    pub fn default_for(target: &OsStr, part: Part, has_since: bool) -> Self {
        let path = Path::new(target);
        let ends_in = |wanted| {
            path.extension()
                .is_some_and(|ending| ending.eq_ignore_ascii_case(wanted))
        };
        if part != Part::Disk {
            Self::Blocks(Format::Raw)
        } else if let Some(ImageSource::Layout { .. }) = ImageSource::parse(path) {
            Self::Files(FilesFormat::Image)
        } else if ends_in("tar") || (target == "-" && has_since) {
            Self::Files(FilesFormat::Tar)
        } else if ends_in("vhs") || target == "-" {
            Self::Blocks(Format::Vhs)
        } else {
            Self::Blocks(Format::Raw)
        }
    }
}
