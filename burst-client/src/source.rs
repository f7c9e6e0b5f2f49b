//! A model's bytes, on their way to the server. The client never parses them.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use burst_model::{Graph, nnapi};
use burst_protocol::control::{self, Format};
use rustix::fs::{self, MemfdFlags, Mode, OFlags, ResolveFlags};

use crate::{Error, Result};

/// Without `NONBLOCK`, opening a FIFO would wait for a writer.
const FOR_READING: OFlags = OFlags::RDONLY.union(OFlags::CLOEXEC).union(OFlags::NONBLOCK);

/// A model in any form that a server can prepare. Clones share the bytes.
#[derive(Clone, Debug)]
pub struct ModelSource {
    pub(crate) format: Format,
    file: Arc<OwnedFd>,
    path: Option<PathBuf>,
}

impl ModelSource {
    /// A TFLite or ONNX file. Data that it keeps in other files is looked for beneath its folder.
    pub fn file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = fs::open(path, FOR_READING, Mode::empty())
            .map_err(|errno| Error::Model { path: path.into(), cause: Box::new(errno.into()) })?;
        Ok(Self { format: Format::File, file: file.into(), path: Some(path.into()) })
    }

    /// The contents of a TFLite or ONNX file.
    pub fn bytes(bytes: &[u8]) -> Result<Self> {
        Self::in_memory(Format::File, bytes)
    }

    /// A graph, such as `burst_model::ModelBuilder` makes.
    pub fn graph(graph: &Graph) -> Result<Self> {
        Self::in_memory(Format::Graph, &control::encode(graph))
    }

    /// Operands and operations by index, as NNAPI has them.
    pub fn operands(model: &nnapi::Model) -> Result<Self> {
        Self::in_memory(Format::Operands, &control::encode(model))
    }

    fn in_memory(format: Format, bytes: &[u8]) -> Result<Self> {
        let mut file = File::from(fs::memfd_create("burst-model", MemfdFlags::CLOEXEC)?);
        file.write_all(bytes)?;
        Ok(Self { format, file: Arc::new(file.into()), path: None })
    }

    /// Opens a file in which the model keeps data, if that lies beneath the model's folder.
    pub fn open_external(&self, name: &str) -> io::Result<OwnedFd> {
        let folder = self.path.as_deref().and_then(Path::parent);
        let folder = folder
            .ok_or_else(|| io::Error::other("the model was given as bytes, so it has no folder"))?;
        let folder =
            fs::open(Path::new(".").join(folder), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        // The kernel refuses any path or link that leaves the folder.
        fs::openat2(folder, name, FOR_READING, Mode::empty(), ResolveFlags::BENEATH).map_err(
            |errno| match errno {
                rustix::io::Errno::XDEV => io::Error::other("it is outside the model's folder"),
                errno => errno.into(),
            },
        )
    }

    /// Adds the file's name to the server's refusal of it.
    pub(crate) fn blame(&self, error: Error) -> Error {
        match (&self.path, error) {
            (Some(path), cause @ Error::Failed { .. }) => {
                Error::Model { path: path.clone(), cause: cause.into() }
            }
            (_, error) => error,
        }
    }
}

impl AsFd for ModelSource {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
