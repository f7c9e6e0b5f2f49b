//! A model file that this process parses itself, rather than handing it to a server.

use std::fs::File;
use std::io::{self, Read};
use std::num::NonZeroUsize;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use burst_executor::{Model, Options};
use rustix::fs::{self, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

/// Without `NONBLOCK`, opening a FIFO would wait for a writer.
const FOR_READING: OFlags = OFlags::RDONLY.union(OFlags::CLOEXEC).union(OFlags::NONBLOCK);

/// Fetches a file that a model names.
pub type External<'a> = &'a mut dyn FnMut(&str) -> io::Result<Vec<u8>>;

pub struct ModelFile {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
}

impl ModelFile {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = read_all(fs::open(path, FOR_READING, Mode::empty()));
        Ok(Self { bytes: bytes.with_context(|| format!("{path:?}"))?, path: path.into() })
    }

    /// Where its external files may be.
    pub fn folder(&self) -> PathBuf {
        folder_of(&self.path)
    }

    /// Plans the model for this process.
    pub fn prepare(&self, threads: NonZeroUsize) -> Result<Model> {
        self.parse(|bytes, external| {
            let graph = burst_importers::import(bytes, external)?;
            anyhow::Ok(Model::prepare(graph, &Options { threads, ..Options::default() })?)
        })
    }

    /// Lends the bytes and the external files to a parser, and names the file if that fails.
    pub fn parse<T, E: Into<anyhow::Error>>(
        &self,
        parser: impl FnOnce(&[u8], External<'_>) -> Result<T, E>,
    ) -> Result<T> {
        let mut external = |name: &str| {
            let folder = fs::open(self.folder(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            match fs::openat2(folder, name, FOR_READING, Mode::empty(), ResolveFlags::BENEATH) {
                Err(Errno::XDEV) => Err(io::Error::other("it is outside the model's folder")),
                opened => read_all(opened),
            }
        };
        let parsed = parser(&self.bytes, &mut external);
        parsed.map_err(|error| error.into().context(format!("{:?}", self.path)))
    }
}

/// The directory that holds `path`.
pub fn folder_of(path: &Path) -> PathBuf {
    Path::new(".").join(path.parent().unwrap_or(path))
}

fn read_all(file: rustix::io::Result<OwnedFd>) -> io::Result<Vec<u8>> {
    let (mut file, mut bytes) = (File::from(file?), Vec::new());
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}
