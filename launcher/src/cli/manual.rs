//! Man pages and shell completions, made from the same text as `--help`.

use std::io::Write;
use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;
use snapblk_cache::{Context, Result};

use super::args::Cli;

pub fn print_completions(shell: Shell) {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "snapblk", &mut script);
    let _ = std::io::stdout().write_all(&script);
}

pub fn write_pages(folder: &Path) -> Result<()> {
    let write = || {
        std::fs::create_dir_all(folder)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), folder))
    };
    write().context(|| format!("cannot write the man pages to {}", folder.display()))
}
