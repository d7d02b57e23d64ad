//! Runs one job for another command, such as an import or a push, or else the fill daemon.

fn main() -> std::process::ExitCode {
    snapblk::snapshotter_main()
}
