//! How the engine tells its caller what happens while a command runs.

/// Receives whatever is neither a command's result nor its error.
pub trait Reporter: Send + Sync {
    /// Reports something that the user may like to know.
    fn note(&self, text: &str);

    /// Reports something that the user must know, even one who has asked for quiet.
    fn warn(&self, text: &str);

    /// Reports that a stage of a long job has begun. `total_bytes` is zero if it is not known.
    fn start_stage(&self, name: String, total_bytes: u64) -> Box<dyn Stage>;

    /// Like [`Self::start_stage`], for a stage that counts objects.
    fn start_count(&self, name: String, total: u64) -> Box<dyn Stage>;
}

/// One stage of a long job, such as an upload. Dropping it ends the stage.
pub trait Stage {
    fn set_done(&self, amount: u64);
}

/// The reporter of work that nobody watches, such as that of a server's threads. It drops notes
/// and progress, and sends warnings to the log.
pub struct Silent;

impl Reporter for Silent {
    fn note(&self, _text: &str) {}

    fn warn(&self, text: &str) {
        tracing::warn!("{text}");
    }

    fn start_stage(&self, _name: String, _total_bytes: u64) -> Box<dyn Stage> {
        Box::new(Self)
    }

    fn start_count(&self, _name: String, _total: u64) -> Box<dyn Stage> {
        Box::new(Self)
    }
}

impl Stage for Silent {
    fn set_done(&self, _amount: u64) {}
}
