//! A one-shot call in flight.

use std::pin::Pin;
use std::task::{Context, Poll};

use burst_fmq::Deadline;

use super::{Request, Workspace, recycle, send};
use crate::channel::TO_THE_END;
use crate::model::Lease;
use crate::{Burst, Error, Outputs, Result};

/// A call that has been sent. Poll it, wait for it or await it; dropping it abandons the call.
#[must_use]
pub struct Pending<'a> {
    request: Request<'a>,
    /// `None` once the call has ended.
    workspace: Option<Box<Workspace>>,
    lease: Lease,
}

impl<'a> Pending<'a> {
    pub(crate) fn start(lease: Lease, mut request: Request<'a>) -> Result<Self> {
        let workspace =
            send(lease.burst(), &mut *lease.burst().lock_live(request.deadline)?, &mut request)?;
        Ok(Self { request, workspace: Some(workspace), lease })
    }

    pub(crate) fn start_all(
        burst: &Burst,
        requests: Vec<Request<'a>>,
    ) -> Result<Vec<Result<Self>>> {
        let line = &mut *burst.lock_live(requests.iter().filter_map(|it| it.deadline).min())?;
        line.channel.mute();
        let sent = Vec::from_iter(requests.into_iter().map(|mut request| {
            let workspace = Some(send(burst, line, &mut request)?);
            Ok(Self { request, workspace, lease: Lease::of(burst) })
        }));
        line.channel.unmute();
        Ok(sent)
    }

    /// The results, if the reply has come. It never blocks, and may be tried again after [`Error::Busy`].
    pub fn try_finish(&mut self) -> Result<Option<Outputs>> {
        self.claim(None)?.then(|| self.finish()).transpose()
    }

    /// Waits for the results, until the call's deadline. It may be tried again after [`Error::Busy`].
    pub fn wait(&mut self) -> Result<Outputs> {
        self.claim(TO_THE_END)?;
        self.finish()
    }

    fn claim(&mut self, patience: Option<Deadline>) -> Result<bool> {
        let (burst, workspace) =
            (self.lease.burst(), self.workspace.as_mut().ok_or(Error::NoResult)?);
        burst.claim(&mut burst.lock()?.channel, &mut workspace.ticket, patience)
    }

    fn finish(&mut self) -> Result<Outputs> {
        let mut workspace = self.workspace.take().ok_or(Error::NoResult)?;
        let outputs = workspace.finish(self.lease.burst(), &mut self.request);
        if let Ok(mut line) = self.lease.burst().lock() {
            recycle(&mut line, workspace);
        }
        outputs
    }
}

impl Future for Pending<'_> {
    type Output = Result<Outputs>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<Outputs>> {
        let this = self.get_mut();
        let workspace = this.workspace.as_mut().ok_or(Error::NoResult)?;
        this.lease
            .burst()
            .poll_claim(&mut workspace.ticket, context)
            .map(|claimed| claimed.and_then(|()| this.finish()))
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        if self.workspace.as_ref().is_some_and(|workspace| workspace.ticket.deadline().is_some()) {
            self.lease.burst().note_abandoned_call();
        }
    }
}

impl std::fmt::Debug for Pending<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Pending").field(&self.request).finish()
    }
}
