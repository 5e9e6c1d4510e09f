//! One axum application under wrk, with our layer and with tower_governor's. Both send headers.

use crate::http::Server;
use crate::sibling;
use crate::table::{self, Unit};

const ROUNDS: usize = 31;

/// So large that nothing is denied.
const AMPLE_BURST: u32 = 100_000_000;

fn rate(server: &Server, burst: u32) -> f64 {
    let run = server.wrk("/", 1);
    // A spent bucket refills by one a minute.
    assert!(if burst == AMPLE_BURST {
        run.refused == 0.0
    } else {
        run.requests - run.refused <= 2.0
    });
    run.per_second
}

/// Both rates of the round whose ratio is the median. The servers differ by less than the machine's
/// speed drifts in a minute, so only neighbouring runs can be compared.
fn median_round(ours: &Server, peer: &Server, burst: u32) -> (f64, f64) {
    let rate = |server| rate(server, burst);
    let round = |number: usize| {
        if number.is_multiple_of(2) {
            return (rate(ours), rate(peer));
        }
        let peers = rate(peer);
        (rate(ours), peers)
    };
    let mut rounds: Vec<_> = (0..=ROUNDS).map(round).skip(1).collect();
    rounds.sort_by(|one, other| (one.0 / one.1).total_cmp(&(other.0 / other.1)));
    rounds[ROUNDS / 2]
}

pub fn run() {
    table::comparison();
    for (work, burst, peer, name, target) in [
        ("axum under wrk", AMPLE_BURST, "theirs", "tower_governor", 1.0),
        ("axum under wrk", AMPLE_BURST, "bare", "no layer", 0.0),
        ("axum under wrk, a flood", 1, "theirs", "tower_governor", 1.1),
    ] {
        let start =
            |layer: &str| Server::start(sibling("memory_server").args([layer, &burst.to_string()]));
        let (ours, peers) = median_round(&start("ours"), &start(peer), burst);
        table::row(work, Unit::PerSecond, ours, (name, peers), target);
    }
}
