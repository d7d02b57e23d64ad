//! The jobs that fio runs in a guest, and their results.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use snapblk_tests::host::Host;

/// Each is a title, and fio's options.
pub const JOBS: [(&str, &str); 3] = [
    (
        "4 KiB random read, depth 64",
        "--rw=randread --bs=4k --iodepth=64",
    ),
    (
        "4 KiB random write, depth 64",
        "--rw=randwrite --bs=4k --iodepth=64",
    ),
    (
        "1 MiB sequential write, depth 8",
        "--rw=write --bs=1M --iodepth=8",
    ),
];

/// The line of a script that runs one job on a file of this size in a folder.
pub fn line(job: &str, folder: &str, mib: usize, seconds: usize) -> String {
    format!(
        "fio --name=job --directory={folder} --size={mib}M --direct=1 --ioengine=libaio --time_based \
         --runtime={seconds} --output-format=json {job}\n"
    )
}

/// The requests a second of each job that a script has run.
pub fn speeds(output: &str) -> Vec<f64> {
    let speed = |result: Value| {
        let of_way = |way: &str| {
            result["jobs"][0][way]["iops"]
                .as_f64()
                .expect("fio reports it")
        };
        of_way("read") + of_way("write")
    };
    let results = serde_json::Deserializer::from_str(output).into_iter();
    results
        .map(|result| speed(result.expect("fio prints JSON")))
        .collect()
}

/// Returns the flag of `run` that has Firecracker serve an image by itself, as the guest's second drive.
pub fn firecracker_drive(host: &Host, image: &Path) -> &'static str {
    let drive = json!({
        "drive_id": "raw", "path_on_host": image, "is_root_device": false, "is_read_only": false,
        "cache_type": "Writeback",
    });
    fs::write(
        host.path("vm.json"),
        json!({ "drives": [drive] }).to_string(),
    )
    .expect("there is room");
    "--vm-config vm.json"
}
