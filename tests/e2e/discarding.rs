//! A suspendable guest can discard if its Firecracker offers that, and boots either way.

use snapblk_tests::host::number;
use snapblk_tests::{MIB, guest};

use crate::suspending::with_firecracker;

#[test]
#[cfg_attr(
    not(all(has_guest, has_firecracker, has_minio, has_mounts)),
    ignore = "it needs Firecracker, MinIO and root"
)]
fn what_a_suspendable_guest_deletes_is_freed_if_its_firecracker_offers_discard() {
    with_firecracker(|new_host| {
        let firecracker = std::env::var_os("SNAPBLK_TEST_FIRECRACKER").unwrap();
        let is_offered = new_host().shell(&format!(
            "echo '{{\"drives\": [{{\"unknown\": 1}}]}}' >config.json
             {firecracker:?} --no-api --config-file config.json 2>&1 || true"
        ));
        let is_offered = is_offered.contains("`discard`");

        let host = new_host();
        let script = "head -c 8m /dev/urandom >/large; sync; rm /large; sync; fstrim / || true";
        guest::run(
            &host,
            "disk --from base --vmm firecracker --suspendable",
            script,
        );
        let own_bytes = number(&host.ok("du disk")["exclusive_bytes"]);
        assert_eq!(own_bytes < 4 * MIB, is_offered, "{own_bytes}");
    });
}
