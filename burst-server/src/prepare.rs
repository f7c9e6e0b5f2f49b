//! Turns a client's bytes into a prepared model, once for each user and content.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Weak};

use burst_fmq::Deadline;
use burst_protocol::control::{self, Format, Id, Preparation};
use burst_protocol::{Failure, Preference, Status, Support};
use memmap2::{MmapMut, MmapOptions};
use parking_lot::Mutex;

use crate::client::{Client, attached};
use crate::compilation_cache::Entry;
use crate::quota::{Charge, system_refused};
use crate::{Backend, Model, Source};

pub(crate) fn prepare(
    client: &Client,
    id: Id,
    preparation: &Preparation,
    file: Option<OwnedFd>,
) -> Result<Arc<dyn Model>, Failure> {
    let _span = tracing::debug_span!("prepare", id).entered();
    let Preparation { ref device, format, token, preference, deadline } = *preparation;
    let (device, backend) = client.server.backend(device.as_deref())?;
    if Deadline(deadline).has_passed() {
        return Err(Failure::new(Status::MissedDeadlinePersistent, ""));
    }
    let config = &client.server.config;
    let entry = config.cache_dir.as_deref().zip(token).filter(|_| backend.imports_graphs());
    let entry = entry.map(|(directory, token)| Entry::new(directory, client.user, &device, &token));

    let mut reader = Reader::new(client, id);
    let (format, bytes): (_, Box<dyn AsRef<[u8]>>) = match (format, entry) {
        (Some(format), None) => (format, Box::new(reader.copy(attached(file)?)?)),
        (Some(format), Some(entry)) => {
            let bytes = reader.copy(attached(file)?)?;
            let graph =
                control::encode(&reader.lend(format, &bytes, |source| backend.import(source))?);
            reader.external_files.clear();
            if let Err(error) = entry.save(&graph, config.limits.cache_bytes) {
                tracing::warn!(%error, "cannot save to the compilation cache");
            }
            (Format::Graph, Box::new(graph))
        }
        (None, entry) => {
            let miss = || Failure::general("the compilation cache has no entry for this token");
            (Format::Graph, Box::new(entry.and_then(|entry| entry.load()).ok_or_else(miss)?))
        }
    };
    let bytes = (*bytes).as_ref();
    let key = Key { user: client.user, device, preference, format, digest: blake3::hash(bytes) };
    client.server.prepared.share_or_prepare(key, backend, &mut reader, bytes)
}

pub(crate) fn supported_operations(
    client: &Client,
    id: Id,
    device: Option<&str>,
    format: Format,
    file: Option<OwnedFd>,
) -> Result<Vec<Support>, Failure> {
    let (_, backend) = client.server.backend(device)?;
    let mut reader = Reader::new(client, id);
    let bytes = reader.copy(attached(file)?)?;
    reader.lend(format, &bytes, |source| backend.supported_operations(source))
}

/// Copies a model's files, so that the client cannot change them after they are checked.
struct Reader<'a> {
    client: &'a Client,
    id: Id,
    charges: Vec<Charge>,
    external_files: Vec<(String, blake3::Hash)>,
}

impl<'a> Reader<'a> {
    fn new(client: &'a Client, id: Id) -> Self {
        Self { client, id, charges: Vec::new(), external_files: Vec::new() }
    }

    /// In pages of its own: `malloc` would keep a freed model in the arena of each thread that read one.
    fn copy(&mut self, descriptor: OwnedFd) -> Result<MmapMut, Failure> {
        let unreadable = |error| Failure::invalid(format!("the model cannot be read: {error}"));
        let file = File::from(descriptor);
        let metadata = file.metadata().map_err(unreadable)?;
        if !metadata.is_file() {
            return Err(Failure::invalid("the model is not a regular file"));
        }
        self.charges.push(self.client.quotas.model_bytes.charge(metadata.len())?);
        let pages = MmapOptions::new().len(metadata.len() as usize).populate().map_anon();
        let mut bytes = pages.map_err(|_| system_refused("copy the model", "out of memory"))?;
        file.read_exact_at(&mut bytes, 0).map_err(unreadable)?;
        Ok(bytes)
    }

    fn fetch(&mut self, name: &str) -> io::Result<Vec<u8>> {
        let file = self.client.fetch_file(self.id, name).map_err(io::Error::other)?;
        let bytes = self.copy(file).map_err(io::Error::other)?;
        self.external_files.push((name.into(), blake3::hash(&bytes)));
        Ok(bytes.to_vec())
    }

    fn lend<T>(&mut self, format: Format, bytes: &[u8], work: impl FnOnce(Source<'_>) -> T) -> T {
        work(Source { format, bytes, external: &mut |name| self.fetch(name) })
    }

    /// Whether this client's external files are the ones that an earlier preparation read.
    fn has_the_same(&self, files: &[(String, blake3::Hash)]) -> bool {
        let mut probe = Self::new(self.client, self.id);
        files.iter().all(|(name, _)| probe.fetch(name).is_ok()) && probe.external_files == files
    }
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    /// Never shared between users: how fast a preparation is would tell one what the other runs.
    user: u32,
    device: String,
    preference: Preference,
    format: Format,
    digest: blake3::Hash,
}

struct Prepared {
    model: Weak<dyn Model>,
    external_files: Vec<(String, blake3::Hash)>,
}

/// Locked while its model is prepared, so that clients who come together wait for one copy.
type Place = Arc<Mutex<Option<Prepared>>>;

#[derive(Default)]
pub(crate) struct SharedModels(Mutex<HashMap<Key, Place>>);

impl SharedModels {
    pub fn count(&self) -> u64 {
        let mut places = self.0.lock();
        places.retain(|_, place| in_use(place));
        places.len() as u64
    }

    fn share_or_prepare(
        &self,
        key: Key,
        backend: &dyn Backend,
        reader: &mut Reader<'_>,
        bytes: &[u8],
    ) -> Result<Arc<dyn Model>, Failure> {
        let (format, preference) = (key.format, key.preference);
        let place = {
            let mut places = self.0.lock();
            if places.len() == places.capacity() {
                places.retain(|_, place| in_use(place));
            }
            Arc::clone(places.entry(key).or_default())
        };
        // A client that stalls over an external file must not hold up the others for ever.
        let mut place = place.try_lock_for(reader.client.server.config.limits.call_time);
        if let Some(Some(prepared)) = place.as_deref()
            && let Some(model) = prepared.model.upgrade()
            && reader.has_the_same(&prepared.external_files)
        {
            return Ok(model);
        }
        let model = reader.lend(format, bytes, |source| backend.prepare(source, preference))?;
        if let Some(place) = place.as_deref_mut() {
            let external_files = std::mem::take(&mut reader.external_files);
            *place = Some(Prepared { model: Arc::downgrade(&model), external_files });
        }
        Ok(model)
    }
}

fn in_use(place: &Place) -> bool {
    Arc::strong_count(place) > 1
        || place.lock().as_ref().is_some_and(|prepared| prepared.model.strong_count() > 0)
}
