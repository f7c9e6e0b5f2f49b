//! `burst model`: changes what a running server serves.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use burst_client::Device;

use crate::serve::name_and_path;
use crate::terminal::say;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Serve a file by name, replacing any model of that name; calls in progress finish on the old one
    Add {
        /// A TFLite or ONNX file; NAME defaults to its stem
        #[arg(value_name = "[NAME=]MODEL")]
        model: OsString,
        /// The device to prepare it on [default: the server's]
        #[arg(long, value_name = "NAME")]
        device: Option<String>,
        /// Where the server listens
        #[arg(long, value_name = "PATH")]
        socket: PathBuf,
    },
    /// Stop serving a name; clients that have it open keep it
    Remove {
        name: String,
        /// Where the server listens
        #[arg(long, value_name = "PATH")]
        socket: PathBuf,
    },
}

pub fn main(action: &Action) -> Result<()> {
    match action {
        Action::Add { model, device, socket } => {
            let ((name, path), server) = (name_and_path(model), Device::connect(socket)?);
            let device =
                device.as_deref().map_or_else(|| Ok(server.clone()), |name| server.select(name))?;
            server.add_model(&name, &device.prepare_file(path)?)?;
            say!("serving {name:?}")
        }
        Action::Remove { name, socket } => {
            Device::connect(socket)?.remove_model(name)?;
            say!("not serving {name:?}")
        }
    }
}
