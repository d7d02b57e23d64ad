//! Tars in the PAX format: a sound one must give exactly its files, and then its records are spoiled.

#![no_main]

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use snapblk_fuzz::archive::{Archive, Format, check_sound, pax_record, unpack};
use snapblk_fuzz::entry::{Entry, distinct_entries};

const KEYS: [&str; 10] = [
    "path",
    "linkpath",
    "size",
    "uid",
    "gid",
    "mtime",
    "GNU.sparse.name",
    "GNU.sparse.realsize",
    "GNU.sparse.size",
    "SCHILY.xattr.user.a",
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    run(&mut Unstructured::new(input)).expect("input that runs out reads as zeroes");
});

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    // Taken first, so that a change to the entries does not change the damage.
    let mut damage = Unstructured::new(input.bytes(input.len() / 3)?);
    let (entries, expected) = distinct_entries(input, Format::Pax)?;
    let comment = pax_record(b"comment", input.arbitrary()?);
    let sound = write(&entries, input.choose_index(entries.len())?, &comment);
    check_sound(&sound, &expected, input)?;

    let mut records = Vec::new();
    for _ in 0..damage.int_in_range(0..=3)? {
        records.extend(pax_record(
            damage.choose(&KEYS)?.as_bytes(),
            &value(&mut damage)?,
        ));
    }
    let mut spoiled = write(&entries, damage.choose_index(entries.len())?, &records);
    for _ in 0..damage.int_in_range(0..=4)? {
        spoiled.spoil_extension(&mut damage)?;
    }
    unpack(&spoiled.bytes);
    Ok(())
}

/// The entry at `chosen` gets `records` after its own, and a global header in front.
fn write(entries: &[Entry], chosen: usize, records: &[u8]) -> Archive {
    let mut archive = Archive::default();
    for (at, entry) in entries.iter().enumerate() {
        if at == chosen {
            archive.add_extension(b'g', records);
            archive.add_pax(entry, records);
        } else {
            archive.add_pax(entry, &[]);
        }
    }
    archive.add_end_marker();
    archive
}

/// Any bytes, or a number near a power of two, which is where types and limits end.
fn value(input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
    if input.arbitrary()? {
        return Ok(input.arbitrary::<&[u8]>()?.to_vec());
    }
    let sign = *input.choose(&["", "-", "+"])?;
    let number = (1u128 << input.int_in_range(0..=127)?) + input.int_in_range(0..=2)? - 1;
    let fraction = *input.choose(&["", ".", ".5", ".9999999999"])?;
    Ok(format!("{sign}{number}{fraction}").into())
}
