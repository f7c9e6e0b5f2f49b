//! The echo exchange between two processes, over Burst and over each of its peers.
//!
//! In every call the client fills the input, the server adds one to each 32-bit word, and the
//! client reads and checks the whole output.

pub mod peers;
pub mod process;
mod work;

pub use peers::{Caller, EchoServer, Peer};
