//! A layer's extent list, a stack with references, and an overlay's live and durable block maps.

#![no_main]

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};
use snapblk_cache::Code;
use snapblk_cache::layer::overlay::{Overlay, OverlayFiles};
use snapblk_cache::layer::stack_map::StackMap;
use snapblk_cache::model::block::{Block, Extent};
use snapblk_cache::model::extents::{Content, Extents, ListKind};
use snapblk_cache::model::format;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::limits::MAX_BLOCKS;
use snapblk_fuzz as _;

libfuzzer_sys::fuzz_target!(|input: &[u8]| match input {
    [0, entries @ ..] => extent_list(entries),
    [1, entries @ ..] => stack_with_references(entries),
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
    let map = StackMap::of_layer(&extents);
    for &(extent, content) in extents.all() {
        assert!(extent.end <= Block(MAX_BLOCKS));
        assert_eq!(map.source(extent).0.is_some(), content == Content::Data);
    }
}

/// A donor, a layer of references, and a layer above them. Each four bytes of `input` make one reference.
fn stack_with_references(input: &[u8]) {
    let _ = Extents::decode_entries(ListKind::References, input);
    let id_of = |position: u8| LayerId::from_bytes([position; 16]);
    let blocks = |start, count| Extent::new(Block(start), count);
    let donor = Extents::of_unsorted(&[blocks(0, 100), blocks(120, 100)], &[blocks(100, 10)]);
    let top = Extents::of_unsorted(&[blocks(40, 30)], &[blocks(90, 5)]);

    let mut entries = Vec::new();
    let mut end = 0;
    for &[gap, count, donor_start, position] in input.as_chunks().0.iter().take(16) {
        let start = end + u32::from(gap % 8);
        end = start + u32::from(count % 32);
        entries.extend(
            [start, end - start, donor_start.into()]
                .map(u32::to_le_bytes)
                .as_flattened(),
        );
        entries.extend(id_of(position % 4).to_bytes());
    }
    let Ok(references) = Extents::decode_entries(ListKind::References, &entries) else {
        return;
    };
    assert_eq!(
        Extents::from_file(&references.to_file().unwrap()).unwrap(),
        references
    );

    let layers = [
        (id_of(0), &donor),
        (id_of(1), &references),
        (id_of(2), &top),
    ];
    let has_data = |position: u8, block| {
        let layer = layers.get(usize::from(position));
        layer.is_some_and(|(_, extents)| {
            extents
                .of(Content::Data)
                .any(|extent| extent.contains(block))
        })
    };
    let mut expected = BTreeMap::new();
    for reference in references.references() {
        for offset in 0..reference.extent.blocks() {
            let place = (
                reference.donor.to_bytes()[0],
                reference.donor_start + offset,
            );
            expected.insert(reference.extent.start + offset, place);
        }
    }
    let is_sound = expected
        .values()
        .all(|&(position, block)| has_data(position, block));
    let map = match StackMap::new(&layers) {
        Ok(map) => map,
        Err(error) => return assert!(!is_sound && error.code == Code::Corrupt, "{error:?}"),
    };
    assert!(is_sound, "a reference leads to no data");

    for block in (0..end.max(100)).map(Block) {
        let expected = match top.all().iter().find(|(extent, _)| extent.contains(block)) {
            Some((_, Content::Data)) => Some((2, block)),
            Some((_, Content::Zero)) => None,
            None => expected.get(&block).copied(),
        };
        let (place, _) = map.source(Extent::new(block, 1));
        assert_eq!(place.map(|place| (place.position, place.start)), expected);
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
