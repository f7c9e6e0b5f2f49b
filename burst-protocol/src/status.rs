//! How a request ended.

use burst_model::RunError;
use serde::{Deserialize, Serialize};

/// The outcome of a request. Codes 0 to 8 are those of Android's NNAPI drivers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[repr(u16)]
pub enum Status {
    /// It worked.
    #[default]
    Success = 0,
    /// The device is offline or busy.
    DeviceUnavailable = 1,
    /// Anything that has no code of its own.
    GeneralFailure = 2,
    /// An output buffer is too small; the shapes say what is needed.
    OutputInsufficientSize = 3,
    /// The caller's input is wrong.
    InvalidArgument = 4,
    /// The deadline passed during the work; a retry may succeed.
    MissedDeadlineTransient = 5,
    /// The deadline had passed before the work began.
    MissedDeadlinePersistent = 6,
    /// A limit is reached for now.
    ResourceExhaustedTransient = 7,
    /// The request is above a limit, and always will be.
    ResourceExhaustedPersistent = 8,
    /// The server has gone. Never sent: the client finds out for itself.
    DeadObject = 9,
    /// A call on a model with state was abandoned or aborted, and the state has not been reset since.
    StateLost = 10,
}

impl Status {
    /// The status with this code, if a server may send it.
    pub fn from_wire(code: u16) -> Option<Self> {
        Some(match code {
            0 => Self::Success,
            1 => Self::DeviceUnavailable,
            2 => Self::GeneralFailure,
            3 => Self::OutputInsufficientSize,
            4 => Self::InvalidArgument,
            5 => Self::MissedDeadlineTransient,
            6 => Self::MissedDeadlinePersistent,
            7 => Self::ResourceExhaustedTransient,
            8 => Self::ResourceExhaustedPersistent,
            10 => Self::StateLost,
            _ => return None,
        })
    }
}

/// A refusal or failure: a code for programs and a reason for people.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// The kind of failure.
    pub status: Status,
    /// What caused it.
    pub message: String,
}

impl Failure {
    /// A failure with any status.
    #[cold]
    pub fn new(status: Status, message: impl ToString) -> Self {
        Self { status, message: message.to_string() }
    }

    /// A [`Status::InvalidArgument`].
    pub fn invalid(message: impl ToString) -> Self {
        Self::new(Status::InvalidArgument, message)
    }

    /// A [`Status::GeneralFailure`].
    pub fn general(message: impl ToString) -> Self {
        Self::new(Status::GeneralFailure, message)
    }
}

impl From<RunError> for Failure {
    fn from(error: RunError) -> Self {
        let status = match error {
            RunError::OutputTooSmall => Status::OutputInsufficientSize,
            RunError::InvalidArgument(_) => Status::InvalidArgument,
            // No text marks the caller's own deadline, and keeps that reply free of allocation.
            RunError::DeadlineMissed => return Self::new(Status::MissedDeadlineTransient, ""),
            RunError::LoopTimeout => Status::MissedDeadlineTransient,
            RunError::Exhausted(_) => Status::ResourceExhaustedPersistent,
            RunError::Failed(_) => Status::GeneralFailure,
        };
        Self::new(status, error)
    }
}
