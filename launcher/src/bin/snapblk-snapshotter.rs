//! Runs one import, export, push or pull for the command line.

fn main() -> std::process::ExitCode {
    snapblk::snapshotter_main()
}
