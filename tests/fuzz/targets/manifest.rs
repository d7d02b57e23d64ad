//! Manifests: as raw bytes, and as a sound one with some of its values replaced.

#![no_main]

use snapblk_fuzz::fill;
use snapblk_snapshotter::fuzzing::manifest;

const HEAD: &str = r#"{"version":<1>,"requires":[<>],"name":"<team/web>","generation":<1>,
    "id":"<ae9b69f83905f998a76ce588bb366b1c>","created":"<2026-12-25>T<12:59:25>.<840>Z","parent":<null>,
    "writer":<null>,"labels":{"<user>":"<>"},"expires":"<2027-01-01>T00:00:00Z","image":<null>,
    "parts":{"disk":{"size_bytes":<2147483648>,"layers":["#;
const LAYER: &str = r#"{"id":"<ID>","key":"<layers>/<ID>/<ID>.vhs",
    "data_bytes":<4096>,"index_offset":<98134519>,"index_bytes":<46312>,"index_hash":"<00>"}"#;
const SHARED_LAYERS: &str = r#"],"shared_layers":{"donors":<1>,"image":<3>,"inherited":<3>}}}}"#;
const MEMORY: &str = r#"]},"<memory>":{"size_bytes":<536870912>,"layers":["#;
const STATE: &str = r#"]},"<vm_state>":{"size_bytes":<5001>,"layers":["#;
const VM: &str =
    r#"]}},"<vm>":{"vmm":<null>,"cpu":"<>","guest_protocol":<1>,"disk_size_bytes":<512>}}"#;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&count, values)) = input.split_first() else {
        return;
    };
    manifest(values);
    let layers: Vec<_> = (0..count)
        .map(|layer| LAYER.replace("ID", &format!("{layer:032x}")))
        .collect();
    let accepted = manifest(&fill(&[HEAD, &layers.join(","), "]}}}"].concat(), values));
    assert!(
        !values.is_empty() || accepted == (count < 128),
        "the template is out of date"
    );
    let of_image = HEAD.replace("[<>]", r#"["<references>"]"#);
    let shared = manifest(&fill(
        &[&of_image, &layers.join(","), SHARED_LAYERS].concat(),
        values,
    ));
    assert!(
        !values.is_empty() || shared == (3..128).contains(&count),
        "the template of an image is out of date"
    );
    let (state, memory) = (LAYER.replace("ID", &"f".repeat(32)), layers.join(","));
    let with_vm = manifest(&fill(
        &[HEAD, MEMORY, &memory, STATE, &state, VM].concat(),
        values,
    ));
    assert!(
        !values.is_empty() || with_vm == accepted,
        "the template of a VM is out of date"
    );
});
