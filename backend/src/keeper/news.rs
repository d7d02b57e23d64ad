//! Turns what becomes of a keeper's workers into events for the code that runs it.

use super::attachment::Attachment;
use super::factory::WorkerFactory;
use crate::owner::ServerEvent;

/// What has been told so far.
#[derive(Default)]
pub struct WorkerNews {
    is_stalled: bool,
    restarts: u64,
}

impl WorkerNews {
    /// Tells what has changed since the last call.
    pub fn tell<C>(
        &mut self,
        attachment: Option<&mut Attachment<C>>,
        workers: &WorkerFactory,
        tell: &mut impl FnMut(ServerEvent),
    ) {
        let Some(attachment) = attachment else {
            // The requests that were held have gone with their guest.
            self.is_stalled = false;
            return;
        };

        if attachment.worker.is_some() && self.restarts != workers.restarts() {
            self.restarts = workers.restarts();
            tell(ServerEvent::WorkerReplaced);
        }
        if self.is_stalled != attachment.stalled.is_some() {
            self.is_stalled = attachment.stalled.is_some();
            tell(match &attachment.stalled {
                Some(reason) => ServerEvent::Stalled(reason.clone()),
                None => ServerEvent::Recovered,
            });
        }
        attachment.untold.drain(..).for_each(tell);
    }
}
