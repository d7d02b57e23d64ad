//! A layer's extent list, and an overlay's live and durable block maps.

#![no_main]

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};
use snapblk_cache::layer::overlay::{Overlay, OverlayFiles};
use snapblk_cache::layer::stack_map::StackMap;
use snapblk_cache::model::block::{Block, Extent};
use snapblk_cache::model::extents::{Content, Extents};
use snapblk_cache::model::format;
use snapblk_cache::model::limits::MAX_BLOCKS;
use snapblk_fuzz as _;

libfuzzer_sys::fuzz_target!(|input: &[u8]| match input {
    [0, entries @ ..] => extent_list(entries),
    [size, edits @ ..] => _ = overlay(Block(MAX_BLOCKS >> (size % 32)), edits),
    [] => {}
});

fn extent_list(entries: &[u8]) {
    let _ = Extents::from_file(entries);
    let mut file = [&format::EXTENTS.preamble(), entries].concat();
    file.extend(blake3::hash(&file).as_bytes());
    let Ok(extents) = Extents::from_file(&file) else {
        return;
    };
    assert_eq!(
        Extents::from_file(&extents.to_file().unwrap()).unwrap(),
        extents
    );
    let map = StackMap::new(std::slice::from_ref(&extents));
    for &(extent, content) in extents.all() {
        assert!(extent.end <= Block(MAX_BLOCKS));
        assert_eq!(map.source(extent).0.is_some(), content == Content::Data);
    }
}

/// Each eight bytes of `edits` overwrite or resize one of the files. Then a new writer takes over.
fn overlay(end: Block, edits: &[u8]) -> snapblk_cache::Result<()> {
    let files = [(); 3].map(|()| File::from(memfd_create("layer", MemfdFlags::CLOEXEC).unwrap()));
    let open = || OverlayFiles::new(files.each_ref().map(|file| file.try_clone().unwrap()));
    open().format(end).unwrap();
    for edit in edits.as_chunks::<8>().0.iter().take(16) {
        let file = &files[usize::from(edit[0] % 3)];
        let offset = (u64::from(edit[1]) << 12 | u64::from(edit[2])) << (edit[3] % 16);
        if edit[0] >= 0xf0 {
            file.set_len(offset)
        } else {
            file.write_all_at(&edit[4..], offset)
        }
        .unwrap();
    }
    let _ = open().check();
    open().recover()?;
    let mut overlay = Overlay::attach(open())?;
    let last = Extent::new(Block(end.0 - 1), 1);
    overlay.set(last, Content::Zero)?;
    overlay.flush()?;
    let extents = open().blocks()?.extents();
    assert!(
        extents
            .of(Content::Zero)
            .any(|extent| extent.contains(last.start)),
        "a write is lost"
    );
    assert_eq!(Extents::from_file(&extents.to_file()?).unwrap(), extents);
    Ok(())
}
