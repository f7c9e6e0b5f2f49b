//! What a device says about itself, and what a client may ask of a preparation.

use burst_model::DataType;
use serde::{Deserialize, Serialize};

/// Names an entry of the compilation cache. Keeping tokens distinct is the client's job.
pub type CacheToken = [u8; 32];

/// What matters most in running a model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Preference {
    /// Energy: neither end ever polls.
    LowPower,
    /// The latency of each call.
    #[default]
    FastSingleAnswer,
    /// Throughput over many calls.
    SustainedSpeed,
}

/// Ranks the models of one user against each other when cores are short.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Priority {
    Low,
    #[default]
    Medium,
    High,
}

/// Whether an argument is read or written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Direction {
    Input,
    Output,
}

/// The kind of hardware behind a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum DeviceType {
    #[default]
    Other,
    Cpu,
    Gpu,
    Accelerator,
}

/// Whether a device can take work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum DeviceState {
    #[default]
    Available,
    Busy,
    Offline,
    Unknown,
}

/// Cost relative to the CPU; lower is better.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Performance {
    pub time: f32,
    pub power: f32,
}

impl Default for Performance {
    fn default() -> Self {
        Self { time: 1.0, power: 1.0 }
    }
}

/// How a device compares with the CPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Capabilities {
    /// For each element type that it handles.
    pub types: Vec<(DataType, Performance)>,
    /// For f32 computed with f16's range and precision.
    pub relaxed_float: Performance,
    /// For the `If` operation itself.
    pub branch: Performance,
    /// For the `While` operation itself.
    pub repeat: Performance,
}

/// One backend of a server.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceInfo {
    /// Unique within the server.
    pub name: String,
    /// The backend's own version.
    pub version: String,
    /// The NNAPI feature level whose operations it runs, or zero.
    pub feature_level: u32,
    /// The kind of hardware.
    pub device_type: DeviceType,
    /// Whether it can take work now.
    pub state: DeviceState,
    /// How it compares with the CPU.
    pub capabilities: Capabilities,
    /// The extensions whose hints it understands.
    pub extensions: Vec<String>,
    /// Files that the server keeps for each cache token. Zero means that tokens are ignored.
    pub cache_files: u32,
}

/// Whether a device can run one operation of a model's main graph.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Support {
    /// The operation, as the model's format names it.
    pub operation: String,
    /// Why it cannot; `None` if it can.
    pub refusal: Option<String>,
}
