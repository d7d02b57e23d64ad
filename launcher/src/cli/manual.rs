//! Man pages and shell completions, made from the same text as `--help`.

use std::io::Write;
use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;
use snapblk_cache::{Context, Result};

use super::args::Cli;

pub fn print_completions(shell: Shell) {
    // The generator panics if a write fails, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "snapblk", &mut script);
    // A reader that has gone, as `head` does, is no failure of the command.
    let _ = std::io::stdout().write_all(&script);
}

pub fn write_pages(folder: &Path) -> Result<()> {
    let doing = || format!("cannot write the man pages to {}", folder.display());
    std::fs::create_dir_all(folder).context(doing)?;
    clap_mangen::generate_to(Cli::command(), folder).context(doing)
}
