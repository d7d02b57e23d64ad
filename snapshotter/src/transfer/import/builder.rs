//! Grows a filesystem one step at a time: by writing a new layer, or by repeating the listing of an existing one.

use snapblk_cache::Result;
use snapblk_cache::layer::Layer;
use snapblk_cache::model::block::{self, Block, Extent};
use snapblk_cache::model::extents::{BlockReference, Extents};
use snapblk_cache::model::id::{ImportKey, LayerId};
use snapblk_cache::model::limits::MAX_REFERENCES;

use super::donors::{self, Donor, MAX_DONORS, NewFile, Unread};
use super::layers::NewLayer;
use super::listing::{self, ListedFile, Listing, Run};
use crate::image::contents::Contents;
use crate::image::entry_log::EntryLog;
use crate::image::ext4::{FileWriter, Filesystem};
use crate::image::tree::Tree;
use crate::progress::Progress;

use crate::transfer::work::Work;

/// The block groups of the largest disk.
const MAX_GROUPS: usize = 1 << 16;

pub struct Builder {
    pub filesystem: Filesystem,
    /// One for each step so far.
    pub listings: Vec<Listing>,
    /// In disk order.
    pub references: Vec<BlockReference>,
    /// The layers that neither this host nor the store had.
    pub new_layers: Vec<LayerId>,
}

impl Builder {
    pub fn new(filesystem: Filesystem) -> Self {
        Self {
            filesystem,
            listings: Vec::new(),
            references: Vec::new(),
            new_layers: Vec::new(),
        }
    }

    /// The layers of the steps, bottom first. Of two that are the same, the upper hides the lower.
    pub fn step_layers(&self) -> Vec<LayerId> {
        let mut layers = Vec::new();
        for listing in &self.listings {
            layers.retain(|&id| id != listing.layer);
            layers.push(listing.layer);
        }
        layers
    }

    /// The layers that references lead to, and that are not those of steps.
    pub fn donors(&self) -> Vec<LayerId> {
        let steps = self.step_layers();
        let mut donors = Vec::new();
        for &id in self.listings.iter().flat_map(|listing| &listing.donors) {
            if !steps.contains(&id) && !donors.contains(&id) {
                donors.push(id);
            }
        }
        donors
    }

    /// Repeats a step, and reads none of its data. Fails unless that gives the very blocks that its layer has.
    pub fn repeat(&mut self, work: &Work<'_>, tree: &mut Tree, listing: Listing) -> Result<()> {
        check_donors(work, &listing)?;
        for tar in &listing.tars {
            tar.replay(tree)?;
        }
        let mut files = listing.files.iter();
        self.filesystem.update(tree, |contents, file| {
            let listed = files.next().ok_or_else(listing::damaged)?;
            let end = listed.runs.last().map_or(Block(0), |Run(last)| last.end);
            if end > Block::at_or_after(contents.size_bytes) {
                return Err(listing::damaged());
            }
            reserve(file, &listed.runs)?;
            match listed.donor {
                Some(index) => refer(
                    &mut self.references,
                    file,
                    listing.donors[index],
                    &listed.stored,
                ),
                None => file.note_written(),
            }
            if self.references.len() > MAX_REFERENCES {
                return Err(listing::damaged());
            }
            Ok(())
        })?;

        let written = Extents::of_unsorted(&self.filesystem.end_layer()?, &[]);
        let is_as_listed = if written.all().is_empty() {
            self.listings
                .last()
                .is_some_and(|previous| previous.layer == listing.layer)
        } else {
            written == Layer::open(work.catalog.root(), listing.layer)?.extents()?
        };
        if !is_as_listed || files.next().is_some() {
            return Err(listing::damaged());
        }
        self.keep(work, listing)?;
        if self.donors().len() > MAX_DONORS {
            return Err(listing::damaged());
        }
        Ok(())
    }

    /// Writes what has changed in `tree` as a new step. Without a key, the step is named after its layer.
    pub fn build(
        &mut self,
        work: &mut Work<'_>,
        tree: &Tree,
        key: Option<ImportKey>,
        tars: Vec<EntryLog>,
    ) -> Result<()> {
        let mut new_files = Vec::new();
        for contents in self.filesystem.new_files(tree) {
            new_files.push(NewFile {
                fingerprint: contents.fingerprint()?,
                data_bytes: contents.data_bytes(),
                contents,
            });
            work.progress.check_not_interrupted()?;
        }
        let in_stack = [self.donors(), self.step_layers()].concat();
        let donors = donors::choose(
            work,
            &new_files,
            &in_stack,
            MAX_DONORS - self.donors().len(),
        )?;

        let layer = NewLayer::begin(work)?;
        self.filesystem.begin_layer(layer.data.try_clone()?);
        work.progress.stage(
            "building ext4",
            new_files.iter().map(|file| file.data_bytes).sum(),
        );
        let mut placer = Placer {
            donors: &donors,
            references: &mut self.references,
            used_donors: Vec::new(),
            files: Vec::new(),
            progress: work.progress,
        };
        let mut fingerprints = new_files.iter().map(|file| file.fingerprint);
        self.filesystem.update(tree, |contents, file| {
            let fingerprint = fingerprints.next().expect("these are the new files");
            placer.place(fingerprint, contents, file)
        })?;
        let Placer {
            used_donors, files, ..
        } = placer;

        let written = self.filesystem.end_layer()?;
        let id = match self.listings.last() {
            Some(previous) if written.is_empty() => previous.layer,
            _ => self.install(work, layer, &Extents::of_unsorted(&written, &[]))?,
        };
        let key = key.unwrap_or(ImportKey::from_bytes(id.to_bytes()));
        self.keep(
            work,
            Listing {
                key,
                layer: id,
                donors: used_donors,
                tars,
                files,
            },
        )
    }

    /// Seals a layer of the image, and returns the ID under which this host then has it.
    pub fn install(
        &mut self,
        work: &mut Work<'_>,
        layer: NewLayer,
        extents: &Extents,
    ) -> Result<LayerId> {
        let installed = layer.install(work, extents)?;
        if installed.is_new {
            self.new_layers.push(installed.id);
        }
        Ok(installed.id)
    }

    /// Puts a listing beside its layer, where later steps and later imports find it.
    fn keep(&mut self, work: &Work<'_>, listing: Listing) -> Result<()> {
        if let Some(bytes) = listing.encode()? {
            Layer::open(work.catalog.root(), listing.layer)?.write_listing(listing.key, &bytes)?;
        }
        self.listings.push(listing);
        Ok(())
    }
}

/// Fails unless each of a listing's donors has data wherever the listing says.
fn check_donors(work: &Work<'_>, listing: &Listing) -> Result<()> {
    for (index, &id) in listing.donors.iter().enumerate() {
        let extents = Layer::open(work.catalog.root(), id)?.extents()?;
        let files = listing
            .files
            .iter()
            .filter(|file| file.donor == Some(index));
        let mut runs = files.flat_map(|file| &file.stored);
        if !runs.all(|&Run(extent)| extents.has_data(extent)) {
            return Err(listing::damaged());
        }
    }
    Ok(())
}

/// Places the files of a new step.
struct Placer<'a> {
    donors: &'a [Donor],
    references: &'a mut Vec<BlockReference>,
    used_donors: Vec<LayerId>,
    files: Vec<ListedFile>,
    progress: &'a Progress,
}

impl Placer<'_> {
    fn place(
        &mut self,
        fingerprint: u64,
        contents: &Contents,
        file: &mut FileWriter<'_>,
    ) -> Result<()> {
        let listed = match self.share(fingerprint, contents, file)? {
            Some(listed) => listed,
            None => self.copy(fingerprint, contents, file)?,
        };
        self.files.push(listed);
        Ok(())
    }

    fn share(
        &mut self,
        fingerprint: u64,
        contents: &Contents,
        file: &mut FileWriter<'_>,
    ) -> Result<Option<ListedFile>> {
        for donor in self.donors {
            let Some(found) = donor.find(fingerprint, contents)? else {
                continue;
            };
            // A reference ends where a run does, in the file or in the donor, and at a group's tables.
            let most_needed = found.runs.len() + found.stored.len() + MAX_GROUPS;
            if self.references.len() + most_needed > MAX_REFERENCES {
                break;
            }
            reserve(file, &found.runs)?;
            refer(self.references, file, donor.id(), &found.stored);
            self.progress.advance(contents.data_bytes())?;

            if !self.used_donors.contains(&donor.id()) {
                self.used_donors.push(donor.id());
            }
            return Ok(Some(ListedFile {
                fingerprint,
                runs: found.runs,
                donor: self.used_donors.iter().position(|&id| id == donor.id()),
                stored: found.stored,
            }));
        }
        Ok(None)
    }

    fn copy(
        &self,
        fingerprint: u64,
        contents: &Contents,
        file: &mut FileWriter<'_>,
    ) -> Result<ListedFile> {
        file.copy(contents, self.progress)?;
        let mut runs = Vec::new();
        let mut stored = Vec::new();
        for run in file.runs() {
            block::append(&mut runs, Extent::new(run.file_start, run.on_disk.blocks()));
            block::append(&mut stored, run.on_disk);
        }
        Ok(ListedFile {
            fingerprint,
            runs: runs.into_iter().map(Run).collect(),
            donor: None,
            stored: stored.into_iter().map(Run).collect(),
        })
    }
}

fn reserve(file: &mut FileWriter<'_>, runs: &[Run]) -> Result<()> {
    for &Run(blocks) in runs {
        file.reserve(blocks)?;
    }
    Ok(())
}

/// Makes the blocks that a file has reserved refer to those of a donor, which are as many.
fn refer(
    references: &mut Vec<BlockReference>,
    file: &FileWriter<'_>,
    donor: LayerId,
    stored: &[Run],
) {
    let mut unread = Unread::new(stored);
    for run in file.runs() {
        let mut rest = run.on_disk;
        while !rest.is_empty()
            && let Some(in_donor) = unread.take(rest.blocks())
        {
            let extent = Extent::new(rest.start, in_donor.blocks());
            references.push(BlockReference {
                extent,
                donor,
                donor_start: in_donor.start,
            });
            rest.start = extent.end;
        }
    }
}
