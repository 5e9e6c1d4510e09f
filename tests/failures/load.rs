//! Requests at a set rate, whatever their answers take.

use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tower_quota::{Charge, Decision, Limiter, RedisBackend, RedisBuilder};

use crate::support::{Port, Relay, Server, until};

/// The tests in which the deadline plays a part run this many times slower than their case: the deadline
/// and the distance are multiplied, and the rate divided. The simulator and `scripts/bench` run the cases as
/// they are.
pub(crate) const SLOWER: u32 = 5;
pub(crate) const SLOW_DEADLINE: Duration = Duration::from_millis(200 * SLOWER as u64);

/// A server behind a relay.
pub(crate) struct Distant {
    pub(crate) server: Server,
    pub(crate) relay: Relay,
}

impl Distant {
    pub(crate) fn at(round_trip: Duration) -> Self {
        let server = Server::start();
        let relay = Relay::start(Port::free(), server.port.number);
        relay.set_round_trip(round_trip);
        Self { server, relay }
    }

    pub(crate) fn backend(&self) -> RedisBuilder {
        RedisBackend::builder(self.relay.port.url())
    }

    pub(crate) async fn slow_limiter(&self) -> Limiter {
        Limiter::new(self.backend().deadline(SLOW_DEADLINE).connect().await.unwrap())
    }
}

/// The decisions, in the order that they were asked for.
pub(crate) async fn offer(
    limiter: &Limiter,
    per_second: u32,
    time: Duration,
    request: impl Fn(u32) -> Vec<Charge>,
) -> Vec<Decision> {
    let (started, mut requests) = (Instant::now(), JoinSet::new());
    for number in 0..(f64::from(per_second) * time.as_secs_f64()) as u32 {
        sleep_until(started + Duration::from_secs(number.into()) / per_second).await;
        let (limiter, charges) = (limiter.clone(), request(number));
        requests.spawn(async move { (number, limiter.check_all(charges).await) });
    }
    let mut decisions = requests.join_all().await;
    decisions.sort_by_key(|(number, _)| *number);
    decisions.into_iter().map(|(_, decision)| decision).collect()
}

/// Waits for a second in which the backend decides every request. A busy machine can spoil any one second.
pub(crate) async fn until_it_decides_all(
    limiter: &Limiter,
    per_second: u32,
    request: impl Fn(u32) -> Vec<Charge>,
) {
    let mut first = 0;
    until("the backend decides every request", async || {
        first += per_second;
        let decisions =
            offer(limiter, per_second, Duration::from_secs(1), |it| request(first + it));
        fallbacks(&decisions.await) == 0
    })
    .await;
}

pub(crate) fn fallbacks(decisions: &[Decision]) -> usize {
    decisions.iter().filter(|decision| decision.is_fallback()).count()
}
