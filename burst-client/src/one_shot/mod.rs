//! Calls whose arguments are given anew each time. Every path lowers and finishes them alike.

mod fenced;
mod outputs;
mod pending;
mod request;
mod workspace;

use burst_protocol::request::Command;
pub use fenced::{Fenced, FencedOutputs, Fences};
pub use outputs::Outputs;
pub use pending::Pending;
pub(crate) use request::InPlace;
pub use request::{Input, Output, Request};
pub(crate) use workspace::Workspace;

use crate::burst::Line;
use crate::channel::TO_THE_END;
use crate::{Burst, Result};

/// Workspaces beyond this many are dropped, with their staging memory, once their call is over.
const MAX_IDLE_WORKSPACES: usize = 32;

/// Holds the burst from the request to the reply.
#[inline]
pub(crate) fn execute(burst: &Burst, mut request: Request<'_>) -> Result<Outputs> {
    let line = &mut *burst.lock_live(request.deadline)?;
    let mut workspace = send(burst, line, &mut request)?;
    burst.claim(&mut line.channel, &mut workspace.ticket, TO_THE_END)?;
    let outputs = workspace.finish(burst, &mut request);
    recycle(line, workspace);
    outputs
}

/// The workspace belongs to the call from here on: if no reply comes, it is never used again.
#[inline]
fn send(burst: &Burst, line: &mut Line, request: &mut Request<'_>) -> Result<Box<Workspace>> {
    let deadline = burst.admit(request.deadline)?;
    let mut workspace = take_workspace(burst, line);
    let sent = workspace.lower(burst, &line.channel, request).and_then(|()| {
        let Workspace { wire, ticket, .. } = &mut *workspace;
        line.channel.send(|deadline| Command::Execute { deadline }, wire, deadline, ticket)
    });
    if let Err(error) = sent {
        recycle(line, workspace);
        return Err(error);
    }
    request.lend_buffers();
    Ok(workspace)
}

#[inline]
fn take_workspace(burst: &Burst, line: &mut Line) -> Box<Workspace> {
    line.workspaces.pop().unwrap_or_else(|| Box::new(Workspace::new(burst.signature())))
}

#[inline]
fn recycle(line: &mut Line, mut workspace: Box<Workspace>) {
    workspace.holds.clear();
    if line.workspaces.len() < MAX_IDLE_WORKSPACES {
        line.workspaces.push(workspace);
    }
}
