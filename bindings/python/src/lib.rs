//! The native half of the `burst` Python module.

mod array;
mod binding;
mod call;
mod error;
mod function;
mod lane;
mod link;
mod ports;
mod private_server;
mod server;
mod session;
mod thread_state;
mod wait;

use pyo3::prelude::*;

// Some locks here are only ever held together with the GIL, so that `fork` finds them free.
#[pymodule(gil_used = true)]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        binding::Binding,
        private_server::PrivateServer,
        server::Server,
        session::{Pending, Session},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Runs the `burst` command, which starts itself again as `executable` with `leading_args`.
    #[pyfunction]
    fn main(executable: OsString, leading_args: Vec<String>, args: Vec<OsString>) -> u8 {
        let leading_args = Vec::from_iter(leading_args.iter().map(String::as_str));
        burst_cli::Program::new(executable, &leading_args).main(args)
    }
}
