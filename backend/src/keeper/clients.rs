//! Answers the commands that connect to a keeper.

use snapblk_cache::{Code, Result};

use super::Keeper;
use crate::control::{self, Request};

impl Keeper {
    pub(super) fn answer_client(&mut self) {
        let Ok((stream, _)) = self.control.listener.accept() else { return };
        let Some((client, request)) = control::hear(stream) else { return };
        match request {
            Request::Status => _ = client.send(&Result::Ok(self.status())),
            Request::Readings => {
                _ = client.send(&Result::Ok((self.status(), self.meters().read(self.started.elapsed()))))
            }
            Request::IsUnwritten => _ = client.send(&self.layers.is_unwritten()),
            Request::Reload => {
                self.reloading.push(client);
                self.reload();
            }
            Request::KeepVacant if self.attachment.is_some() => {
                let _ = client
                    .send(&Result::<()>::Err(Code::Busy.error("a VMM is attached to it; stop the VM first")));
            }
            Request::KeepVacant => self.vacancy = client.send(&Result::Ok(())).is_ok().then_some(client),
        }
    }

    pub(super) fn reload(&mut self) {
        let reloaded =
            self.layers.reload(&self.catalog, self.disk).and_then(|()| self.catalog.limits(self.disk));
        let reloaded = reloaded.map(|limits| self.limits = limits);
        self.is_stale = reloaded.is_err();
        match reloaded {
            Ok(()) if self.attachment.is_some() => self.send_stack(),
            reloaded => {
                let sealed = reloaded.and_then(|()| self.layers.seal_swapped_out(false).map(drop));
                self.answer_reloads(&sealed);
            }
        }
    }

    pub(super) fn answer_reloads(&mut self, result: &Result<()>) {
        if let (Err(error), true) = (result, self.reloading.is_empty()) {
            tracing::error!("{error}");
        }
        self.reloading.drain(..).for_each(|client| _ = client.send(result));
    }
}
