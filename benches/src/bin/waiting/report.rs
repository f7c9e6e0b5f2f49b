//! One line of results for each case and peer.

use burst_benches::Peer;
use serde::Serialize;

use crate::load::percentile;

/// What one peer did in one turn.
#[derive(Default)]
pub struct Turn {
    pub latencies: Vec<u64>,
    pub calls: u64,
    pub seconds: f64,
    pub server_cpu_seconds: f64,
    pub client_cpu_seconds: f64,
    /// The calls of the client that made fewest, over the mean.
    pub least_share: Option<f64>,
}

#[derive(Serialize)]
pub struct Row {
    case: String,
    peer: Peer,
    /// The median over the rounds of this peer's p50 over Burst's in the same round.
    p50_over_burst: f64,
    p50_ns: u64,
    p99_ns: u64,
    p999_ns: u64,
    max_ns: u64,
    calls_per_second: f64,
    server_cpu: f64,
    client_cpu: f64,
    least_share: Option<f64>,
}

/// The first peer is the one that the others are compared with.
pub fn summarise(case: &str, mut turns: Vec<(Peer, Vec<Turn>)>) -> Vec<Row> {
    let median = |turn: &mut Turn| {
        if turn.latencies.is_empty() { 0.0 } else { percentile(&mut turn.latencies, 50.0) as f64 }
    };
    let baseline = Vec::from_iter(turns[0].1.iter_mut().map(median));
    let row = |(peer, mut turns): (Peer, Vec<Turn>)| {
        let mut ratios =
            Vec::from_iter(turns.iter_mut().zip(&baseline).map(|(turn, ours)| median(turn) / ours));
        ratios.sort_by(f64::total_cmp);
        let mut all = Vec::from_iter(turns.iter().flat_map(|turn| turn.latencies.iter().copied()));
        let mut at = |percent| if all.is_empty() { 0 } else { percentile(&mut all, percent) };
        let seconds: f64 = turns.iter().map(|turn| turn.seconds).sum();
        let per_second = |amount: fn(&Turn) -> f64| turns.iter().map(amount).sum::<f64>() / seconds;
        Row {
            case: case.into(),
            peer,
            p50_over_burst: ratios[ratios.len() / 2],
            p50_ns: at(50.0),
            p99_ns: at(99.0),
            p999_ns: at(99.9),
            max_ns: at(100.0),
            calls_per_second: per_second(|turn| turn.calls as f64),
            server_cpu: per_second(|turn| turn.server_cpu_seconds),
            client_cpu: per_second(|turn| turn.client_cpu_seconds),
            least_share: turns.iter().filter_map(|turn| turn.least_share).reduce(f64::min),
        }
    };
    turns.into_iter().map(row).collect()
}

pub const HEADING: &str = "case                 peer               ratio    p50 us    p99 us  p99.9 us    max us    calls/s  server  client  least";

impl std::fmt::Display for Row {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{:20} {:16} {:7.2}",
            self.case,
            format!("{:?}", self.peer),
            self.p50_over_burst
        )?;
        for nanos in [self.p50_ns, self.p99_ns, self.p999_ns, self.max_ns] {
            write!(f, " {:9.3}", nanos as f64 / 1e3)?;
        }
        write!(
            f,
            " {:10.0} {:6.2}% {:6.2}%",
            self.calls_per_second,
            self.server_cpu * 100.0,
            self.client_cpu * 100.0
        )?;
        self.least_share.map_or(Ok(()), |share| write!(f, " {share:6.2}"))
    }
}
