//! The real `burst` program, on files and servers that each test makes.

mod bench;
mod inspect;
mod models;
mod onnx_runtime;
mod operating;
mod run;
mod serve;
mod shell;
mod usage;
