//! A bounded map from what decided a plan to the plan.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Plan, Program};

#[derive(Debug)]
pub(crate) struct PlanCache {
    /// Each plan with the time of its last use.
    plans: HashMap<Box<[u8]>, (Arc<Plan>, u64)>,
    clock: u64,
    capacity: usize,
    bytes: usize,
    byte_limit: usize,
}

impl PlanCache {
    pub fn new(program: &Program) -> Self {
        // One run may pass through a plan for each exit, and all of those must fit at once.
        let capacity = 64 + 2 * program.possible_exits();
        Self {
            plans: HashMap::new(),
            clock: 0,
            capacity,
            bytes: 0,
            byte_limit: program.memory_limit,
        }
    }

    /// An empty cache with the same bounds.
    pub fn another(&self) -> Self {
        Self { plans: HashMap::new(), clock: 0, bytes: 0, ..*self }
    }

    pub fn get(&mut self, key: &[u8]) -> Option<Arc<Plan>> {
        let (plan, used) = self.plans.get_mut(key)?;
        self.clock += 1;
        *used = self.clock;
        Some(plan.clone())
    }

    pub fn insert(&mut self, key: &[u8], plan: Arc<Plan>) {
        let size = |key: &[u8], plan: &Plan| key.len() + plan.bytes - plan.arena_bytes;
        while self.plans.len() >= self.capacity
            || (self.bytes > self.byte_limit && !self.plans.is_empty())
        {
            let mut times: Vec<u64> = self.plans.values().map(|(_, used)| *used).collect();
            let middle = times.len() / 2;
            let median = *times.select_nth_unstable(middle).1;
            self.plans.retain(|_, (_, used)| *used > median);
            self.bytes = self.plans.iter().map(|(key, (plan, _))| size(key, plan)).sum();
        }
        (self.bytes, self.clock) = (self.bytes + size(key, &plan), self.clock + 1);
        self.plans.insert(key.into(), (plan, self.clock));
    }
}
