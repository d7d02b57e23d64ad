//! Shows the engine's notes, warnings and progress on standard error.

use std::sync::LazyLock;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use crate::engine::reporter::{Reporter, Silent, Stage};

// With its longest name, each of these fits into 80 columns.
const BAR: &str =
    "{msg} {wide_bar} {binary_bytes} of {binary_total_bytes}, {binary_bytes_per_sec}, {eta} left";
const SPINNER: &str = "{msg} {spinner} {elapsed}";
const COUNT_BAR: &str = "{msg} {wide_bar} {human_pos} of {human_len}, {eta} left";
const COUNT_SPINNER: &str = "{msg} {spinner} {human_pos}, {elapsed}";
const REDRAW_INTERVAL: Duration = Duration::from_millis(100);

/// Where the bars are drawn. It is hidden if standard error is not a terminal.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Clears the progress, and shows no more of it.
pub fn hide_progress() {
    // A bar that cannot be cleared only looks untidy.
    let _ = BARS.clear();
    BARS.set_draw_target(ProgressDrawTarget::hidden());
}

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

    fn start_stage(&self, name: String, total_bytes: u64) -> Box<dyn Stage> {
        let template = if total_bytes > 0 { BAR } else { SPINNER };
        self.show(template, name, total_bytes)
    }

    fn start_count(&self, name: String, total: u64) -> Box<dyn Stage> {
        let template = if total > 0 { COUNT_BAR } else { COUNT_SPINNER };
        self.show(template, name, total)
    }
}

impl Terminal {
    /// Shows a bar or a spinner, which clears itself when dropped.
    fn show(&self, template: &str, name: String, total: u64) -> Box<dyn Stage> {
        if self.quiet || BARS.is_hidden() {
            return Box::new(Silent);
        }
        let style = ProgressStyle::with_template(template).expect("the templates are valid");
        let bar = BARS
            .add(ProgressBar::new(total))
            .with_style(style)
            .with_message(name)
            .with_finish(ProgressFinish::AndClear);
        bar.enable_steady_tick(REDRAW_INTERVAL);
        Box::new(bar)
    }
}

impl Stage for ProgressBar {
    fn set_done(&self, amount: u64) {
        self.set_position(amount);
    }
}
