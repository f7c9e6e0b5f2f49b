//! Orders the rows of neighbouring steps so that what one writes is still in cache when the next reads it.
//!
//! Steps that pass a large tensor row by row form a *chain*. They take turns on bands of a few rows, and
//! the tensor between them shrinks to a ring of the rows in flight. This is what fuses a depthwise
//! layer with the pointwise one after it, or a run of element-wise steps, with no kernel of its own.
//!
//! Each thread gets a *lane*: a share of the chain's final rows, and rings of its own.

use std::ops::Range;

use super::layout::BufferId;
use super::{Action, Foreign, Reach, Recipe, Split};

/// Two or three smaller tensors stay in a second-level cache of 512 KiB whole.
const LEAST_CHAINED_BYTES: usize = 256 << 10;
/// With threads a chain also saves waiting for each other after every step.
const LEAST_SHARED_BYTES: usize = 4 << 10;
/// The most that a chain may add to a lane's work, by computing rows that the next lane does too.
const MOST_OVERLAP: f64 = 0.1;
/// About how much a step of a chain writes at a time. On Zen 5, bands that fit the first-level cache
/// lose more in starting up than they gain: 8 KiB was 5% slower.
const BAND_BYTES: usize = 32 << 10;
const MAX_CHAIN: usize = 24;
/// Less work than this is not worth the microsecond or so that handing it out costs.
const LEAST_LANE_NANOS: f64 = 2_000.0;
pub(super) const CHECKPOINT_NANOS: f64 = 1e6;

/// One operand of a step.
#[derive(Clone, Copy, Debug)]
pub(super) struct Access {
    pub buffer: BufferId,
    pub offset: usize,
    pub reach: Reach,
}

#[derive(Debug)]
pub(super) struct Unit {
    pub recipe: Recipe,
    /// The outputs, then the inputs.
    pub accesses: Vec<Access>,
    pub outputs: usize,
    pub input: Option<(Foreign, usize)>,
    /// Whether it writes an output or a state, which must wait until everything else has succeeded.
    pub is_final: bool,
    /// A rough guess at its time.
    pub nanos: f64,
}

/// What the scheduler needs to know about a buffer.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Traffic {
    pub bytes: usize,
    pub writers: usize,
    pub readers: usize,
    /// Whether it is a temporary that no later plan reads.
    pub transient: bool,
}

/// Some rows of one step of a group.
#[derive(Clone, Debug)]
pub(super) struct Band {
    pub member: usize,
    pub rows: Range<usize>,
    pub share: (usize, usize),
}

/// A chain, or a step on its own.
#[derive(Debug)]
pub(super) struct Group {
    pub units: Range<usize>,
    /// For each member whose output is a ring, its rows.
    pub rings: Vec<Option<usize>>,
    pub lanes: Vec<Vec<Band>>,
}

pub(super) fn schedule(units: &[Unit], traffic: &[Traffic], threads: usize) -> Vec<Group> {
    let (mut groups, mut first) = (Vec::new(), 0);
    while first < units.len() {
        let members = &units[first..][..chain_len(&units[first..], traffic, threads)];
        let nanos: f64 = members.iter().map(|unit| unit.nanos).sum();
        // Once the data is spread over the cores, gathering it on one costs more than a hand-over.
        let spread = groups.last().is_some_and(|group: &Group| group.lanes.len() > 1);
        let lanes = threads
            .min((nanos / LEAST_LANE_NANOS * if spread { 6.0 } else { 1.0 }) as usize)
            .max(1);
        let (rings, lanes) = match members {
            [unit] => (vec![None], alone(unit, lanes)),
            _ => Chain::new(members).bands(lanes),
        };
        groups.push(Group { units: first..first + members.len(), rings, lanes });
        first += members.len();
    }
    groups
}

fn part(rows: usize, index: usize, parts: usize) -> Range<usize> {
    rows * index / parts..rows * (index + 1) / parts
}

/// Cuts a step into lanes, and those into bands short enough to check for a deadline between.
fn alone(unit: &Unit, lanes: usize) -> Vec<Vec<Band>> {
    let Recipe { rows, split, least_band, .. } = unit.recipe;
    let (row_lanes, column_lanes) = match split {
        Split::Rows if !unit.is_final => (lanes.min(rows), 1),
        Split::Columns => (1, lanes),
        _ => (1, 1),
    };
    let lane = |index: usize| {
        let all = part(rows, index % row_lanes, row_lanes);
        let wanted = (unit.nanos / (row_lanes * column_lanes) as f64 / CHECKPOINT_NANOS) as usize;
        let count = wanted.min(all.len() / least_band.min(96)).max(1);
        let band = |band| {
            let Range { start, end } = part(all.len(), band, count);
            Band {
                member: 0,
                rows: all.start + start..all.start + end,
                share: (index % column_lanes, column_lanes),
            }
        };
        (0..count).map(band).collect()
    };
    (0..row_lanes * column_lanes).map(lane).collect()
}

/// How many of the first units form a chain. Each tensor that is read inside it is read nowhere else.
fn chain_len(units: &[Unit], traffic: &[Traffic], threads: usize) -> usize {
    let least_bytes = if threads == 1 { LEAST_CHAINED_BYTES } else { LEAST_SHARED_BYTES };
    let mut unread = [0; MAX_CHAIN];
    let (mut len, mut input, mut overlap) = (1, None, 0.0);
    for (position, unit) in units.iter().enumerate().take(MAX_CHAIN) {
        let Recipe { action, split, rows, .. } = &unit.recipe;
        let splits = *split == Split::Rows || (*split == Split::Columns && threads == 1);
        let by_rows =
            matches!((action, unit.accesses[0].reach), (Action::Kernel(_), Reach::Rows(_)))
                && splits
                && *rows > 1;
        input = input.or(unit.input);
        if !by_rows || unit.is_final || unit.input.is_some_and(|own| Some(own) != input) {
            break;
        }
        let mut linked = false;
        for access in &unit.accesses[1..] {
            let Some(writer) = units[..position]
                .iter()
                .position(|other| other.accesses[0].buffer == access.buffer)
            else {
                continue;
            };
            let traffic = traffic[access.buffer.0];
            let rows = units[writer].recipe.rows;
            if let Reach::Window(_, slide) = access.reach {
                overlap += (slide.covered(1).saturating_sub(slide.stride) * (threads - 1)) as f64
                    / rows as f64;
            }
            let banded =
                threads > 1 || rows > units[writer].recipe.least_band.max(unit.recipe.least_band);
            if !can_ring(&units[writer], traffic, unit, access)
                || traffic.bytes < least_bytes
                || !banded
                || overlap > MOST_OVERLAP
            {
                return len;
            }
            unread[writer] = if unread[writer] == 0 { traffic.readers } else { unread[writer] } - 1;
            linked = true;
        }
        if linked && unread.iter().all(|&readers| readers == 0) {
            len = position + 1;
        }
    }
    len
}

fn can_ring(writer: &Unit, traffic: Traffic, reader: &Unit, access: &Access) -> bool {
    let (stride, rows) = (writer.accesses[0].reach.stride(), writer.recipe.rows);
    let whole = traffic.transient && traffic.writers == 1 && stride * rows == traffic.bytes;
    let follows = match access.reach {
        Reach::Rows(own) => own == stride && reader.recipe.rows == rows,
        Reach::Window(own, _) => own == stride && access.offset == 0,
        Reach::AnyRow(_) | Reach::Whole => false,
    };
    whole && follows
}

struct Chain<'a> {
    members: &'a [Unit],
    /// Each read of one member's output by another: writer, reader and reach.
    links: Vec<(usize, usize, Reach)>,
    /// The most rows of each member's output that are ever in flight.
    in_flight: Vec<usize>,
    /// The rows that each member has yet to compute in the current lane.
    remaining: Vec<Range<usize>>,
}

impl<'a> Chain<'a> {
    fn new(members: &'a [Unit]) -> Self {
        let mut links = Vec::new();
        for (reader, unit) in members.iter().enumerate() {
            for access in &unit.accesses[1..] {
                let writer = members[..reader]
                    .iter()
                    .position(|other| other.accesses[0].buffer == access.buffer);
                links.extend(writer.map(|writer| (writer, reader, access.reach)));
            }
        }
        Self { members, links, in_flight: vec![0; members.len()], remaining: Vec::new() }
    }

    fn is_ring(&self, member: usize) -> bool {
        self.links.iter().any(|&(writer, ..)| writer == member)
    }

    fn band_rows(&self, member: usize) -> usize {
        let unit = &self.members[member];
        (BAND_BYTES / unit.accesses[0].reach.stride().max(1)).max(unit.recipe.least_band).max(1)
    }

    /// The rows of a member's output that its readers still need.
    fn needed(&self, member: usize) -> Option<Range<usize>> {
        let readers = self
            .links
            .iter()
            .filter(|&&(writer, reader, _)| writer == member && !self.remaining[reader].is_empty());
        readers
            .map(|&(_, reader, reach)| reach.rows(self.remaining[reader].clone()))
            .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
    }

    fn bands(mut self, lanes: usize) -> (Vec<Option<usize>>, Vec<Vec<Band>>) {
        let count = self.members.len();
        let lanes: Vec<Vec<Band>> = (0..lanes).map(|lane| self.lane(lane, lanes)).collect();
        let ring = |member: usize| {
            let rows = self.in_flight[member].max(1).next_multiple_of(self.band_rows(member));
            self.is_ring(member).then(|| rows.min(self.members[member].recipe.rows))
        };
        let rings: Vec<Option<usize>> = (0..count).map(ring).collect();
        let lanes = lanes
            .into_iter()
            .map(|lane| lane.into_iter().flat_map(|band| self.unwrapped(band, &rings)).collect());
        (rings.clone(), lanes.collect())
    }

    fn lane(&mut self, lane: usize, lanes: usize) -> Vec<Band> {
        self.remaining = vec![0..0; self.members.len()];
        for (member, unit) in self.members.iter().enumerate().rev() {
            self.remaining[member] = match self.is_ring(member) {
                true => self.needed(member).unwrap_or(0..0),
                false => part(unit.recipe.rows, lane, lanes),
            };
        }
        let (ends, mut bands): (Vec<usize>, _) =
            ((0..self.members.len()).filter(|&member| !self.is_ring(member)).collect(), Vec::new());
        loop {
            let progress = |member: &usize| {
                (self.remaining[*member].start << 20) / self.members[*member].recipe.rows
            };
            let unfinished =
                ends.iter().copied().filter(|&member| !self.remaining[member].is_empty());
            let Some(member) = unfinished.min_by_key(progress) else { return bands };
            self.pull(member, &mut bands);
        }
    }

    /// Computes a member's next band, after whatever that reads.
    fn pull(&mut self, member: usize, bands: &mut Vec<Band>) {
        let (Range { start, end }, size) = (self.remaining[member].clone(), self.band_rows(member));
        let rows = start..end.min((start / size + 1) * size);
        for index in 0..self.links.len() {
            let (writer, reader, reach) = self.links[index];
            while reader == member && self.remaining[writer].start < reach.rows(rows.clone()).end {
                self.pull(writer, bands);
            }
        }
        let oldest = self.needed(member).map_or(start, |needed| needed.start.min(start));
        self.in_flight[member] = self.in_flight[member].max(rows.end - oldest);
        self.remaining[member].start = rows.end;
        bands.push(Band { member, rows, share: (0, 1) });
    }

    /// Cuts a band wherever an operand that it takes row for row wraps around.
    fn unwrapped(&self, band: Band, rings: &[Option<usize>]) -> Vec<Band> {
        let read = self.links.iter().filter(|&&(_, reader, reach)| {
            reader == band.member && matches!(reach, Reach::Rows(_))
        });
        let sizes: Vec<usize> = read
            .map(|&(writer, ..)| writer)
            .chain([band.member])
            .filter_map(|member| rings[member])
            .collect();
        let (mut pieces, mut start) = (Vec::new(), band.rows.start);
        while start < band.rows.end {
            let end =
                sizes.iter().map(|size| (start / size + 1) * size).fold(band.rows.end, usize::min);
            pieces.push(Band { rows: start..end, ..band.clone() });
            start = end;
        }
        pieces
    }
}
