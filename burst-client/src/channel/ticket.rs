//! A caller's claim on the reply to its call.

use std::sync::Arc;

use burst_fmq::Deadline;
use burst_model::{MAX_RANK, Signature};
use burst_protocol::Status;
use burst_protocol::result::{Fit, MAX_MESSAGE, Reply};
use parking_lot::Mutex;

use crate::memory::Exclusive;
use crate::{Error, Result};

/// The dimensions of a tensor, without allocation.
pub(crate) type FixedDims = arrayvec::ArrayVec<usize, MAX_RANK>;

/// A reply, with the memory of each output that came separately.
#[derive(Default)]
pub(crate) struct Delivery {
    pub reply: Reply,
    pub spills: Vec<(usize, Result<Exclusive>)>,
}

impl Delivery {
    pub(super) fn with_room_for(signature: &Signature) -> Self {
        let (shapes, message) =
            (Vec::with_capacity(signature.outputs.len()), String::with_capacity(MAX_MESSAGE));
        Self { reply: Reply { shapes, message, ..Reply::default() }, spills: Vec::new() }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Sent {
    /// Which of the burst's channels took it.
    pub epoch: u64,
    pub number: u64,
    pub deadline: Deadline,
}

/// Has room for any reply, so that it can be used again and again without allocating.
pub(crate) struct Ticket {
    pub(super) sent: Option<Sent>,
    /// Where another caller that finds our reply first leaves it. Locked only under the burst's lock.
    pub(super) parking: Arc<Mutex<Delivery>>,
    pub delivery: Delivery,
    /// Set with a missed deadline: whether the server may be running that call even now.
    pub may_be_running: bool,
    /// Shared with the last error, and reused once that has been dropped.
    message: Arc<String>,
}

impl Ticket {
    pub fn new(signature: &Signature) -> Self {
        Self {
            sent: None,
            parking: Arc::new(Mutex::new(Delivery::with_room_for(signature))),
            delivery: Delivery::with_room_for(signature),
            may_be_running: false,
            message: Arc::new(String::with_capacity(MAX_MESSAGE)),
        }
    }

    /// The deadline of the call in flight, if there is one.
    #[inline]
    pub fn deadline(&self) -> Option<Deadline> {
        self.sent.map(|sent| sent.deadline)
    }

    /// Stops waiting for the call in flight, and says whether there was one.
    pub fn abandon(&mut self) -> bool {
        self.sent.take().is_some()
    }

    /// The delivered reply's status as a result.
    #[inline]
    pub fn outcome(&mut self) -> Result<()> {
        match self.delivery.reply.status {
            Status::Success if self.delivery.spills.is_empty() => Ok(()),
            _ => self.unusual_outcome(),
        }
    }

    #[cold]
    fn unusual_outcome(&mut self) -> Result<()> {
        let Delivery { reply, spills } = &mut self.delivery;
        Err(match reply.status {
            Status::Success => match spills.iter().position(|(_, memory)| memory.is_err()) {
                Some(failed) => return spills.swap_remove(failed).1.map(drop),
                None => return Ok(()),
            },
            Status::OutputInsufficientSize => {
                Error::OutputTooSmall { shapes: reply.shapes.clone() }
            }
            status => Error::of_bare_status(status)
                .filter(|_| reply.message.is_empty())
                .unwrap_or_else(|| {
                    reply.message.clone_into(Arc::make_mut(&mut self.message));
                    Error::Failed { status, message: Arc::clone(&self.message) }
                }),
        })
    }

    /// The dimensions and byte length of an output of a successful call, checked against the model.
    #[inline]
    pub fn shape(&self, signature: &Signature, index: usize) -> Result<(FixedDims, usize)> {
        output_shape(&self.delivery.reply.shapes, signature, index)
    }

    /// The memory in which an output came, if its own was too small.
    #[inline]
    pub fn spill(&self, index: usize) -> Option<&Exclusive> {
        self.delivery.spills.iter().find(|(output, _)| *output == index)?.1.as_ref().ok()
    }

    #[inline]
    pub fn take_spill(&mut self, index: usize) -> Option<Exclusive> {
        let position = self.delivery.spills.iter().position(|(output, _)| *output == index)?;
        self.delivery.spills.swap_remove(position).1.ok()
    }
}

/// A reply has no shapes where the signature fixes them all.
#[inline]
pub(crate) fn output_shape(
    reported: &[burst_protocol::result::OutputShape],
    signature: &Signature,
    index: usize,
) -> Result<(FixedDims, usize)> {
    let check = || {
        let spec = signature.outputs.get(index)?;
        let dims = match reported {
            [] => spec.shape.dims()?,
            _ => reported.get(index).filter(|shape| shape.fit != Fit::TooSmall)?.dims.as_deref()?,
        };
        let mut fixed = FixedDims::new();
        dims.iter().try_for_each(|dim| fixed.try_push((*dim)?).ok())?;
        let len = spec.dtype.byte_len(&fixed).filter(|_| spec.shape.accepts(&fixed))?;
        Some((fixed, len))
    };
    check().ok_or_else(|| Error::protocol(format!("it gave no valid shape for output {index}")))
}
