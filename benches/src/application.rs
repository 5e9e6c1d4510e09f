//! One axum application under wrk, with our layer and with tower_governor's. Both send headers.

use crate::http::Server;
use crate::sibling;
use crate::table::{self, Unit};

const ROUNDS: usize = 31;

fn rate(server: &Server) -> f64 {
    let run = server.wrk("/", 1);
    assert_eq!(run.refused, 0.0);
    run.per_second
}

/// Both rates of the round whose ratio is the median. The servers differ by less than the machine's
/// speed drifts in a minute, so only neighbouring runs can be compared.
fn median_round(ours: &Server, peer: &Server) -> (f64, f64) {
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
    let [ours, theirs, bare] =
        ["ours", "theirs", "bare"].map(|layer| Server::start(sibling("memory_server").arg(layer)));
    table::comparison();
    for (name, peer, target) in [("tower_governor", theirs, 1.0), ("no layer", bare, 0.0)] {
        let (ours, peers) = median_round(&ours, &peer);
        table::row("axum under wrk", Unit::PerSecond, ours, (name, peers), target);
    }
}
