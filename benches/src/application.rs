//! One axum application under wrk, with our layer and with tower_governor's. Both send headers.

use crate::http::Server;
use crate::sibling;
use crate::table::{self, Unit, medians};

/// The three differ by less than one round differs from the next.
const ROUNDS: usize = 31;

pub fn run() {
    let servers =
        ["ours", "theirs", "bare"].map(|layer| Server::start(sibling("memory_server").arg(layer)));
    let rate = |index: usize| {
        let run = servers[index].wrk("/", 1);
        assert_eq!(run.refused, 0.0);
        run.per_second
    };
    let [ours, theirs, bare] = medians(ROUNDS, [&mut || rate(0), &mut || rate(1), &mut || rate(2)]);
    table::comparison();
    table::row("axum under wrk", Unit::PerSecond, ours, ("tower_governor", theirs), 1.0);
    table::row("axum under wrk", Unit::PerSecond, ours, ("no layer", bare), 0.0);
}
