//! Makes sound input and then spoils it as the fuzzer says, so that a run gets past the first checks.

mod allocator;
pub mod archive;
pub mod container;
pub mod e2fsprogs;
pub mod entry;

/// For a target that is too slow for the fuzzer to build long inputs byte by byte. The first byte asks for noise to
/// follow the rest.
pub fn with_noise(input: &[u8]) -> Vec<u8> {
    let Some((&count, input)) = input.split_first() else {
        return Vec::new();
    };
    let mut noise = vec![0; usize::from(count) * 8];
    blake3::Hasher::new()
        .update(input)
        .finalize_xof()
        .fill(&mut noise);
    [input, &noise].concat()
}

/// Overwrites bytes, four of `edits` to each: two for the place, one for the value, and one for a length.
pub fn spoil(bytes: &mut [u8], edits: &[u8]) {
    for &[low, high, value, length] in edits.as_chunks().0 {
        let at = usize::from(u16::from_le_bytes([low, high])) % bytes.len().max(1);
        bytes[at..]
            .iter_mut()
            .take(usize::from(length % 8) + 1)
            .for_each(|byte| *byte = value);
    }
}

/// Fills each `<default>` of the template with the next line of `input`, unless that is empty.
pub fn fill(template: &str, input: &[u8]) -> Vec<u8> {
    let mut lines = input.split(|&byte| byte == b'\n');
    let parts = template.split(['<', '>']).enumerate().map(|(at, part)| {
        let line = if at % 2 == 1 { lines.next() } else { None };
        line.filter(|line| !line.is_empty())
            .unwrap_or(part.as_bytes())
    });
    parts.collect::<Vec<_>>().concat()
}
