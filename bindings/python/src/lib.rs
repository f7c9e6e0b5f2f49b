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
    use std::collections::BTreeMap;
    use std::ffi::OsString;

    use burst_importers::OnnxOutline;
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

    type Metadata = (String, String, String, String, String, i64, BTreeMap<String, String>);

    /// The fields of a `ModelMetadata`, if the bytes are ONNX.
    #[pyfunction]
    fn onnx_metadata(bytes: &[u8]) -> Option<Metadata> {
        let OnnxOutline { producer_name, domain, model_version, doc_string, graph, metadata_props } =
            OnnxOutline::read(bytes)?;
        // ONNX Runtime's value for a model without a version.
        let version = model_version.unwrap_or(i64::MAX);
        Some((
            producer_name,
            graph.name,
            domain,
            doc_string,
            graph.doc_string,
            version,
            metadata_props,
        ))
    }

    /// Runs the `burst` command, which starts itself again as `executable` with `leading_args`.
    #[pyfunction]
    fn main(executable: OsString, leading_args: Vec<String>, args: Vec<OsString>) -> u8 {
        let leading_args = Vec::from_iter(leading_args.iter().map(String::as_str));
        burst_cli::Program::new(executable, &leading_args).main(args)
    }
}
