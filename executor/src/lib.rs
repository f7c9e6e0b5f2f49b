//! Plans a [`burst_model`] graph and runs it on the CPU.

pub mod reference;
