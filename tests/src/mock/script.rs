//! Reads any bytes as a sequence of a client's actions, most of them nearly right.

use std::os::fd::{AsFd, OwnedFd};

use arbitrary::{Error, Result, Unstructured};
use burst_fmq::Mapping;
use burst_model::Shape;
use burst_protocol::control::{ClientMessage, Extent, Id, Note, Question, Role};
use burst_protocol::request::{Command, ExecutionId, NO_DEADLINE, Operand, Pool, Request};
use burst_protocol::{Datum, Dims, Direction, Status, frame};

use super::{Peer, Rings, add_one_request, execute, packet, slot};

/// Functions that always end, whatever their inputs are.
const MODELS: [&str; 5] = ["add_one", "add_one_to_any", "add_one_to_rows", "fill", "shout"];
const MEMORY_BYTES: u64 = 4096;

/// Plays the actions on a connection to a test server, and counts the calls that succeeded.
///
/// It panics if a reply is malformed, or if one that is due does not come.
pub fn play(peer: Peer, bytes: &[u8]) -> usize {
    let source = Unstructured::new(bytes);
    let mut player = Player { peer, source, bursts: Vec::new(), successes: 0 };
    for name in MODELS {
        player.peer.open(name);
    }
    for index in 0..2 {
        player.peer.offer(slot(index), memory(), MEMORY_BYTES);
    }
    while !player.source.is_empty() && player.act().is_ok() {}
    player.successes
}

/// Panics unless the server gives the right answer to a well-formed call.
pub fn check_served(peer: &mut Peer) {
    let (mapping, file) = Mapping::create(128).unwrap();
    mapping.write(0, &[5; 16]).unwrap();
    peer.offer(slot(0), file, 128);
    let mut rings = peer.burst("add_one");
    let reply = peer.call(&mut rings, &execute(&add_one_request(slot(0)))).unwrap();
    let mut word = [0; 4];
    mapping.read(64, &mut word).unwrap();
    assert_eq!((reply.status, word), (Status::Success, [6, 5, 5, 5]));
}

struct Player<'a> {
    peer: Peer,
    source: Unstructured<'a>,
    bursts: Vec<Rings>,
    successes: usize,
}

fn memory() -> OwnedFd {
    Mapping::create(MEMORY_BYTES as usize).unwrap().1
}

impl Player<'_> {
    /// An error means that the script or the connection is over.
    fn act(&mut self) -> Result<()> {
        match self.source.int_in_range(0..=15)? {
            _ if self.bursts.is_empty() => self.open_burst(),
            0 if self.bursts.len() < 4 => self.open_burst(),
            1 => self.offer(),
            2 => self.note(),
            3 => self.use_driver_buffer(),
            4 => self.vandalise(),
            _ => self.call(),
        }
    }

    /// Usually one of the likely values.
    fn number(&mut self, likely: &[u64]) -> Result<u64> {
        match self.source.int_in_range(0..=31)? {
            31 => self.source.arbitrary(),
            choice => Ok(likely[choice % likely.len()]),
        }
    }

    fn id(&mut self) -> Result<Id> {
        self.number(&[1, 2, 3, 4, 5, 6, 7, 8, 9])
    }

    fn extent(&mut self) -> Result<Extent> {
        let (offset, len) = (self.number(&[0, 0, 1])?, self.number(&[16, MEMORY_BYTES, 0])?);
        Ok(Extent { offset, len, writable: self.source.ratio(3, 4)? })
    }

    fn dims(&mut self) -> Result<Option<Dims>> {
        let mut dims = Dims::new();
        let Some(rank) = self.source.int_in_range(0..=7usize)?.checked_sub(4) else {
            return Ok(None);
        };
        for _ in 0..rank {
            dims.push(Some(self.number(&[4, 2, 16, 1, 0, 7])? as usize).filter(|&dim| dim != 7));
        }
        Ok(Some(dims))
    }

    fn ask(&mut self, question: Question) -> Result<()> {
        self.peer.ask(question, &[memory().as_fd()]).map(drop).ok_or(Error::NotEnoughData)
    }

    fn open_burst(&mut self) -> Result<()> {
        let sizes = [64, *self.source.choose(&[64, 8, 1])?];
        let model = self.id()?;
        self.bursts.extend(self.peer.open_burst(model, sizes).ok_or(Error::NotEnoughData)?);
        Ok(())
    }

    fn offer(&mut self) -> Result<()> {
        let (index, extent) = (self.source.int_in_range(0..=2)?, self.extent()?);
        let files = (0..self.source.int_in_range(0..=2)?).map(|_| memory()).collect();
        self.peer.memories.insert(slot(index), (files, extent));
        Ok(())
    }

    fn note(&mut self) -> Result<()> {
        let (id, index) = (self.id()?, self.source.int_in_range(0..=2)?);
        let message = match self.source.int_in_range(0..=3)? {
            0 => ClientMessage::Note(id, Note::Free(slot(index))),
            1 => ClientMessage::Note(id, Note::Forget(ExecutionId::MIN.saturating_add(index))),
            2 => ClientMessage::Note(id, Note::Memory(slot(index), Some(self.extent()?))),
            _ => ClientMessage::Release(id),
        };
        self.peer.send(&message, &[memory().as_fd()]);
        Ok(())
    }

    fn use_driver_buffer(&mut self) -> Result<()> {
        let shape = self.dims()?.map_or(Shape::UNKNOWN, Shape::from_iter);
        let (id, extent) = (self.id()?, self.extent()?);
        let role = |direction| Role { model: id, direction, index: 0, likelihood: 1.0 };
        let question = match self.source.int_in_range(0..=2)? {
            0 => {
                let roles = vec![role(Direction::Input), role(Direction::Output)];
                Question::Allocate { shape, roles }
            }
            1 => Question::CopyIn { buffer: id, extent, shape },
            _ => Question::CopyOut { buffer: id, extent },
        };
        self.ask(question)
    }

    /// After this nothing is due on the burst, so it is let go.
    fn vandalise(&mut self) -> Result<()> {
        let mut rings = self.bursts.swap_remove(self.source.choose_index(self.bursts.len())?);
        for _ in 0..self.source.int_in_range(1..=4)? {
            let word = self.number(&[0, 1, 2, 64, 65, u64::MAX])?;
            let ring = self.source.choose(&rings.raw)?;
            let _ = ring.write(self.source.int_in_range(0..=63)? * 8, &word.to_ne_bytes());
        }
        let _ = rings.outgoing.write(&self.packet()?);
        let _ = rings.outgoing.write(&[Datum::detour(1)]);
        Ok(())
    }

    fn operands(&mut self, offsets: &[u64]) -> Result<Vec<Operand>> {
        let count = *self.source.choose(&[1, 1, 1, 1, 2, 2, 0])?;
        let mut operand = || {
            Ok(match self.source.int_in_range(0..=9)? {
                8 => Operand { omitted: true, ..Operand::default() },
                9 => Operand { pool: 2, dims: self.dims()?, ..Operand::default() },
                kind => Operand {
                    omitted: false,
                    may_spill: kind == 7,
                    pool: self.number(&[0, 1])? as u32,
                    offset: self.number(offsets)?,
                    len: self.number(&[16, 16, 16, 4, 1, 0])?,
                    dims: self.dims()?,
                },
            })
        };
        (0..count).map(|_| operand()).collect()
    }

    fn packet(&mut self) -> Result<Vec<Datum>> {
        let mut pools = vec![Pool::Slot(slot(0)), Pool::Slot(slot(self.number(&[1, 2])? as u32))];
        if self.source.ratio(1, 4)? {
            pools.push(Pool::Driver(self.id()?));
        }
        let (inputs, outputs) = (self.operands(&[0, 1, 16])?, self.operands(&[64, 129, 8, 4080])?);
        let measure = self.source.arbitrary()?;
        let request = Request { inputs, outputs, pools, measure, ..Request::default() };
        let execution = ExecutionId::MIN.saturating_add(self.source.int_in_range(0..=2)?);
        let deadline = self.number(&[NO_DEADLINE])?;
        let command = match self.source.int_in_range(0..=8)? {
            0..4 => Command::Execute { deadline },
            4 | 5 => Command::Define { execution, deadline },
            6 => Command::Run { execution, deadline },
            7 => Command::Repeat { deadline },
            _ => Command::Reset,
        };
        let mut packet = packet(command, &request);
        if self.source.int_in_range(0..=7)? == 7 {
            let position = self.source.choose_index(packet.len())?;
            packet[position].flags ^= self.source.arbitrary::<u16>()?;
            packet[position].second ^= self.number(&[0, 1, 1 << 16])?;
            frame(&mut packet);
        }
        Ok(packet)
    }

    fn call(&mut self) -> Result<()> {
        let (index, mut packet) = (self.source.choose_index(self.bursts.len())?, self.packet()?);
        let rings = &mut self.bursts[index];
        if self.source.int_in_range(0..=7)? == 7 {
            let note = Note::Packet(Datum::to_bytes(&packet).into());
            self.peer.send(&ClientMessage::Note(rings.id, note), &[]);
            packet = vec![Datum::detour(1)];
        }
        match self.peer.call(rings, &packet) {
            Some(reply) => self.successes += usize::from(reply.status == Status::Success),
            None => drop(self.bursts.swap_remove(index)),
        }
        Ok(())
    }
}
