//! Describes arguments for a packet, for one-shot and reusable executions alike.

use burst_model::TensorError;
use burst_protocol::Dims;
use burst_protocol::request::{Operand, Pool};

use crate::channel::Channel;
use crate::one_shot::InPlace;
use crate::{Buffer, Burst, Hold, Result};

/// The room first given to an output of unknown size.
pub(crate) const FIRST_CAPACITY: usize = 4096;

/// Arguments that share a memory are usually neighbours. Listing a pool twice is harmless.
const POOLS_SEARCHED: usize = 8;

/// Collects a request's pools, and the holds that keep their slots.
pub(crate) struct Pools<'a> {
    burst: &'a Burst,
    channel: &'a Channel,
    pools: &'a mut Vec<Pool>,
    holds: &'a mut Vec<Hold>,
}

impl<'a> Pools<'a> {
    #[inline]
    pub fn new(
        burst: &'a Burst,
        channel: &'a Channel,
        pools: &'a mut Vec<Pool>,
        holds: &'a mut Vec<Hold>,
    ) -> Self {
        pools.clear();
        Self { burst, channel, pools, holds }
    }

    #[inline]
    pub fn index(&mut self, pool: Pool) -> u32 {
        let recent = self.pools.len().saturating_sub(POOLS_SEARCHED)..self.pools.len();
        recent.into_iter().find(|&index| self.pools[index] == pool).unwrap_or_else(|| {
            self.pools.push(pool);
            self.pools.len() - 1
        }) as u32
    }

    #[inline]
    pub fn buffer(&mut self, buffer: &Buffer) -> u32 {
        self.index(Pool::Slot(buffer.slot_in(self.burst.cache())))
    }

    pub fn in_place(&mut self, place: InPlace<'_>, dims: Option<&[usize]>) -> Result<Operand> {
        let operand = Operand { dims: wire_dims(dims)?, ..Operand::default() };
        Ok(match place {
            InPlace::Omitted => Operand { omitted: true, ..operand },
            InPlace::Driver(buffer) => {
                let token = buffer.token_on(&self.channel.remote.connection)?;
                Operand { pool: self.index(Pool::Driver(token)), ..operand }
            }
            InPlace::Memory { memory, offset, len } => {
                let hold = self.burst.cache().hold(memory);
                let pool = self.index(Pool::Slot(hold.slot()));
                self.holds.push(hold);
                Operand { pool, offset: offset as u64, len: len as u64, ..operand }
            }
        })
    }
}

#[inline]
pub(crate) fn wire_dims(dims: Option<&[usize]>) -> Result<Option<Dims>> {
    match dims {
        Some(dims) if dims.len() > burst_model::MAX_RANK => {
            Err(TensorError::Rank(dims.len()).into())
        }
        dims => Ok(dims.map(|dims| dims.iter().copied().map(Some).collect())),
    }
}
