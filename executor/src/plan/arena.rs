//! Places buffers in the arena, reusing the space of those that are no longer needed.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

/// Best fit over free blocks that merge with their neighbours. Everything is on cache lines.
#[derive(Debug)]
pub(super) struct Allocator {
    by_start: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
    /// Everything from here on is free.
    top: usize,
    pub peak: usize,
    /// Free blocks that are set aside for the next buffer of the same size and owner.
    reserved: HashMap<(usize, Owner), Vec<usize>>,
    reserves: bool,
}

/// The lane whose own a buffer is, if any.
pub(super) type Owner = Option<usize>;

/// Past this the arena is far out of any cache, and its size matters more than who last wrote a line.
const MOST_RESERVED: usize = 32 << 20;

impl Allocator {
    /// Leaves the bytes before `base` alone.
    ///
    /// With `reserves`, a block is reused only by its like. Threads divide buffers of one size in the
    /// same way, so each then writes lines that are in its own cache and not in another's.
    pub fn new(base: usize, reserves: bool) -> Self {
        let top = base.next_multiple_of(64);
        Self {
            by_start: BTreeMap::new(),
            by_size: BTreeSet::new(),
            top,
            peak: top,
            reserved: HashMap::new(),
            reserves,
        }
    }

    pub fn take(&mut self, bytes: usize, owner: Owner) -> Range<usize> {
        let bytes = bytes.next_multiple_of(64);
        if let Some(start) = self.reserved.get_mut(&(bytes, owner)).and_then(Vec::pop) {
            return start..start + bytes;
        }
        let Some(&(size, start)) = self.by_size.range((bytes, 0)..).next() else {
            self.top += bytes;
            self.peak = self.peak.max(self.top);
            return self.top - bytes..self.top;
        };
        self.remove(start);
        self.insert(start + bytes..start + size);
        start..start + bytes
    }

    pub fn give_back(&mut self, mut block: Range<usize>, owner: Owner) {
        if block.is_empty() {
            return;
        }
        if self.reserves && self.peak < MOST_RESERVED {
            return self.reserved.entry((block.len(), owner)).or_default().push(block.start);
        }
        block.end += self.remove(block.end);
        if let Some((&start, &size)) = self.by_start.range(..block.start).next_back()
            && start + size == block.start
        {
            block.start -= self.remove(start);
        }
        if block.end == self.top { self.top = block.start } else { self.insert(block) }
    }

    fn insert(&mut self, block: Range<usize>) {
        if !block.is_empty() {
            self.by_start.insert(block.start, block.len());
            self.by_size.insert((block.len(), block.start));
        }
    }

    /// Removes any free block that starts here, and returns its size.
    fn remove(&mut self, start: usize) -> usize {
        let size = self.by_start.remove(&start).unwrap_or(0);
        self.by_size.remove(&(size, start));
        size
    }
}
