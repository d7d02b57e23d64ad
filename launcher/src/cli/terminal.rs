//! Shows the engine's notes, warnings and progress on standard error.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::engine::reporter::{Reporter, Silent, Stage};

const BAR: &str =
    "{msg} {bar:30} {binary_bytes} of {binary_total_bytes}, {binary_bytes_per_sec}, {eta} left";
const SPINNER: &str = "{msg} {spinner} {elapsed}";
const REDRAW_INTERVAL: Duration = Duration::from_millis(100);

pub struct Terminal {
    /// Whether to show only warnings.
    pub quiet: bool,
}

impl Reporter for Terminal {
    fn note(&self, text: &str) {
        if !self.quiet {
            eprintln!("snapblk: {text}");
        }
    }

    fn warn(&self, text: &str) {
        eprintln!("snapblk: warning: {text}");
    }

    /// Shows a bar, or a spinner if the total is not known. Either clears itself when dropped.
    fn start_stage(&self, name: String, total_bytes: u64) -> Box<dyn Stage> {
        if self.quiet {
            return Box::new(Silent);
        }
        let bar = ProgressBar::new(total_bytes);
        // A bar hides itself if standard error is not a terminal.
        if bar.is_hidden() {
            return Box::new(Silent);
        }

        let template = if total_bytes > 0 { BAR } else { SPINNER };
        let style = ProgressStyle::with_template(template).expect("the templates are valid");
        let bar = bar
            .with_style(style)
            .with_message(name)
            .with_finish(ProgressFinish::AndClear);
        bar.enable_steady_tick(REDRAW_INTERVAL);
        Box::new(bar)
    }
}

impl Stage for ProgressBar {
    fn set_done_bytes(&self, bytes: u64) {
        self.set_position(bytes);
    }
}
