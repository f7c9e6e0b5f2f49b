//! The choice of how to wait.

use std::str::FromStr;
use std::time::Duration;

/// How a thread waits for its peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WaitPolicy {
    /// Learn when the peer tends to act, sleep until just before that, then poll, within a budget.
    #[default]
    Adaptive,
    /// Poll for this long, then sleep.
    Window(Duration),
    /// Never poll: the least power, and a wake-up on every call.
    Sleep,
    /// Never sleep: the least latency, and a whole core.
    Poll,
}

/// Text that names no [`WaitPolicy`].
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not one of adaptive, sleep, poll, window or window:MICROSECONDS")]
pub struct ParsePolicyError(String);

impl FromStr for WaitPolicy {
    type Err = ParsePolicyError;

    fn from_str(text: &str) -> Result<Self, ParsePolicyError> {
        match text {
            "adaptive" => Ok(Self::Adaptive),
            "sleep" => Ok(Self::Sleep),
            "poll" => Ok(Self::Poll),
            // Android's window.
            "window" => Ok(Self::Window(Duration::from_micros(50))),
            _ => text
                .strip_prefix("window:")
                .and_then(|micros| micros.parse().ok())
                .map(|micros| Self::Window(Duration::from_micros(micros)))
                .ok_or_else(|| ParsePolicyError(text.into())),
        }
    }
}
