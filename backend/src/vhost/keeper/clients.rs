//! Answers the commands that connect to a keeper.

use snapblk_cache::{Code, Result};

use super::Keeper;
use crate::owner::control::{self, Request};

impl Keeper {
    pub(super) fn answer_client(&mut self) {
        let Ok((stream, _)) = self.control.listener.accept() else {
            return;
        };
        let Some((client, request)) = control::hear(stream) else {
            return;
        };
        match request {
            Request::Status => _ = client.send(&Result::Ok(self.status())),
            Request::Readings => {
                _ = client.send(&Result::Ok((
                    self.status(),
                    self.meters().read(self.started.elapsed()),
                )))
            }
            Request::IsUnwritten => _ = client.send(&self.layers.is_unwritten()),
            Request::Reload => {
                self.reloading.push(client);
                self.reload();
            }
            Request::KeepVacant if self.attachment.is_some() => {
                let _ = client.send(&Result::<()>::Err(
                    Code::Busy.error("a VMM is attached to it; stop the VM first"),
                ));
            }
            Request::KeepVacant => {
                self.vacancy = client.send(&Result::Ok(())).is_ok().then_some(client)
            }
        }
    }

    pub(super) fn reload(&mut self) {
        match self.turn_to_record() {
            Ok(()) => self.load_and_seal(),
            failed => self.answer_reloads(&failed),
        }
    }

    /// After an error, the old stack and the old limits stand.
    pub(super) fn turn_to_record(&mut self) -> Result<()> {
        self.is_stale = true;
        let limits = self.catalog.limits(self.disk)?;
        self.layers.reload(&self.catalog, self.disk)?;
        self.limits = limits;
        self.is_stale = false;
        Ok(())
    }

    /// Seals the overlays below the top one: at once, or when the worker has confirmed that it has left them.
    pub(super) fn load_and_seal(&mut self) {
        if self.worker().is_some() {
            self.send_stack();
        } else {
            let sealed = self.layers.seal_without_writer();
            self.answer_reloads(&sealed);
        }
    }

    /// Goes on from the worker's answer to the current load.
    pub(super) fn finish_load(&mut self, loaded: Result<()>) {
        if loaded.is_err() {
            self.layers.postpone_seal();
            return self.answer_reloads(&loaded);
        }
        if let Some(attachment) = &mut self.attachment {
            attachment.session.set_size(self.layers.size_bytes());
        }
        match self.layers.seal_confirmed() {
            Ok(has_sealed_any) => {
                self.answer_reloads(&Ok(()));
                if has_sealed_any {
                    self.send_stack();
                }
            }
            Err(error) => self.answer_reloads(&Err(error)),
        }
    }

    pub(super) fn answer_reloads(&mut self, result: &Result<()>) {
        if let (Err(error), true) = (result, self.reloading.is_empty()) {
            tracing::error!("{error}");
        }
        self.reloading
            .drain(..)
            .for_each(|client| _ = client.send(result));
    }
}
