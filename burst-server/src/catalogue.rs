//! The models that are served by name, and how their clients follow a replacement.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use burst_model::{RunError, Signature};
use burst_protocol::{Failure, ServedModel};
use parking_lot::{Mutex, RwLock};

use crate::{Batched, Invocation, Model, Runner};

#[derive(Default)]
pub(crate) struct Catalogue {
    entries: RwLock<BTreeMap<String, Arc<Entry>>>,
    last_generation: AtomicU64,
}

/// A name's model. One without state can be exchanged for another of the same signature.
struct Entry {
    signature: Signature,
    generation: AtomicU64,
    model: Mutex<Arc<dyn Model>>,
    /// Spares other models' calls the lock.
    is_batched: AtomicBool,
}

impl Catalogue {
    pub fn add(&self, name: String, model: Arc<dyn Model>) {
        let mut entries = self.entries.write();
        let (generation, signature) =
            (self.last_generation.fetch_add(1, Relaxed) + 1, model.signature());
        match entries
            .get(&name)
            .filter(|entry| entry.signature == *signature && !signature.stateful)
        {
            Some(entry) => {
                entry.is_batched.store(model.batched().is_some(), Relaxed);
                *entry.model.lock() = model;
                entry.generation.store(generation, Release);
            }
            None => {
                let entry = Entry {
                    signature: signature.clone(),
                    generation: generation.into(),
                    is_batched: model.batched().is_some().into(),
                    model: Mutex::new(model),
                };
                entries.insert(name, Arc::new(entry));
            }
        }
    }

    pub fn remove(&self, name: &str) -> Result<(), Failure> {
        let removed = self.entries.write().remove(name);
        removed.map(drop).ok_or_else(|| self.missing(name))
    }

    pub fn open(&self, name: &str) -> Result<Arc<dyn Model>, Failure> {
        let entry = self.entries.read().get(name).cloned();
        Ok(Arc::new(entry.ok_or_else(|| self.missing(name))?))
    }

    pub fn list(&self) -> Vec<ServedModel> {
        let describe = |(name, entry): (&String, &Arc<Entry>)| ServedModel {
            name: name.clone(),
            signature: entry.signature.clone(),
            generation: entry.generation.load(Relaxed),
        };
        self.entries.read().iter().map(describe).collect()
    }

    fn missing(&self, name: &str) -> Failure {
        let entries = self.entries.read();
        let names = Vec::from_iter(entries.keys());
        Failure::invalid(format!("the server has no model named {name:?}; it serves {names:?}"))
    }
}

impl Model for Arc<Entry> {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn runner(&self) -> Result<Box<dyn Runner>, Failure> {
        Ok(Box::new(Follower::new(self)?))
    }

    fn batched(&self) -> Option<Batched> {
        self.is_batched.load(Relaxed).then(|| self.model.lock().batched())?
    }
}

/// Moves to a name's new model between two calls.
struct Follower {
    entry: Arc<Entry>,
    generation: u64,
    runner: Box<dyn Runner>,
    /// A runner may rely on its model outliving it.
    _model: Arc<dyn Model>,
}

impl Follower {
    fn new(entry: &Arc<Entry>) -> Result<Self, Failure> {
        // In this order, the model is never older than the generation says.
        let generation = entry.generation.load(Acquire);
        let model = Arc::clone(&entry.model.lock());
        Ok(Self { entry: Arc::clone(entry), generation, runner: model.runner()?, _model: model })
    }
}

impl Runner for Follower {
    fn run(&mut self, call: &Invocation<'_>) -> Result<(), RunError> {
        if self.generation != self.entry.generation.load(Relaxed) {
            *self = Self::new(&self.entry).map_err(|failure| RunError::Failed(failure.message))?;
        }
        self.runner.run(call)
    }

    fn plan(&mut self, call: &Invocation<'_>) -> Result<(), RunError> {
        self.runner.plan(call)
    }

    fn reset(&mut self) {
        self.runner.reset();
    }

    fn warm(&mut self) {
        self.runner.warm();
    }
}
