//! Turns what `run.sh` has found on this machine into `cfg` flags, so that a test that cannot run is
//! reported as ignored, with its reason.

fn main() {
    for (variable, flag) in [
        ("SNAPBLK_TEST_MINIO", "has_minio"),
        ("SNAPBLK_TEST_SEAWEED", "has_seaweed"),
        ("SNAPBLK_TEST_GUEST", "has_guest"),
        ("SNAPBLK_TEST_FIRECRACKER", "has_firecracker"),
        ("SNAPBLK_TEST_JAILER", "has_jailer"),
        ("SNAPBLK_TEST_RELEASE", "has_release"),
        ("SNAPBLK_TEST_MOUNTS", "has_mounts"),
    ] {
        println!("cargo::rerun-if-env-changed={variable}");
        println!("cargo::rustc-check-cfg=cfg({flag})");
        if std::env::var_os(variable).is_some_and(|value| !value.is_empty()) {
            println!("cargo::rustc-cfg={flag}");
        }
    }
}
