//! Packed weights, shared by all the plans of a model for as long as one of them needs them.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use burst_kernels::{Block, Filter};
use burst_model::Tensor;

use super::draft::flip_signed;

#[derive(Debug, Default)]
pub(crate) struct Weights {
    blocks: Shelf<(), Block>,
    filters: Shelf<Vec<usize>, Filter>,
}

impl Weights {
    /// A constant in the form in which kernels read tensors.
    pub fn block(&self, tensor: &Arc<Tensor>) -> Arc<Block> {
        self.blocks.get(&[tensor], (), || {
            let mut block = Block::of(tensor.bytes());
            flip_signed(tensor.dtype(), block.values_mut());
            block
        })
    }

    pub fn filter(
        &self,
        tensors: &[&Arc<Tensor>],
        form: Vec<usize>,
        pack: impl FnOnce() -> Filter,
    ) -> Arc<Filter> {
        self.filters.get(tensors, form, pack)
    }
}

/// Things made from tensors, found by the tensors' addresses.
#[derive(Debug)]
struct Shelf<K, V>(Mutex<Entries<K, V>>);

/// An entry holds its tensors weakly: that frees their elements but keeps their addresses from reuse.
type Entries<K, V> = HashMap<(Vec<usize>, K), (Vec<Weak<Tensor>>, Weak<V>)>;

impl<K, V> Default for Shelf<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V> Shelf<K, V> {
    fn get(&self, tensors: &[&Arc<Tensor>], form: K, make: impl FnOnce() -> V) -> Arc<V> {
        let key = (tensors.iter().map(|tensor| Arc::as_ptr(tensor).addr()).collect(), form);
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(found) = entries.get(&key).and_then(|(_, value)| value.upgrade()) {
            return found;
        }
        if entries.len() == entries.capacity() {
            entries.retain(|_, (_, value)| value.strong_count() > 0);
            let live = entries.len();
            entries.reserve(live);
        }
        let value = Arc::new(make());
        entries.insert(
            key,
            (tensors.iter().copied().map(Arc::downgrade).collect(), Arc::downgrade(&value)),
        );
        value
    }
}
