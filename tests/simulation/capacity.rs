//! How much of a backend's capacity is used, when it is overloaded or far away.

use std::time::Duration;

use futures_util::future::join_all;

use super::history::{Backend, History, LEDGER, MS, Micros, SECOND};
use super::recorder::{self, now, sleep_until};
use super::replica::limit_name;
use super::script::Script;
use super::world;
use crate::{Charge, Decision, Limit, Limiter};

/// The fake backend takes as long for each check, whether or not their keys differ.
const KEY: u32 = 0;
const PIPELINED: Backend = Backend::Pipelined { partitions: 1 };

/// One replica and its backend, with no faults.
struct Site {
    backend: Backend,
    round_trip: Micros,
    check_time: Micros,
    deadline: Micros,
}

impl Site {
    fn run(self, test: impl AsyncFnOnce(Limiter, Limit)) {
        let mut setup = Script::new(0).setup;
        (setup.backend, setup.round_trip) = (self.backend, self.round_trip);
        (setup.check_time, setup.deadline) = (self.check_time, self.deadline);
        (setup.replicas, setup.has_lambda, setup.queue_length) = (1, false, 8_192);
        setup.faults.clear();
        world::in_virtual_time(async {
            recorder::begin(History::new(setup.clone()));
            let (_server, mut limiters) = world::start(&setup, |_, it, _| it.build());
            let roomy = "1000000/day fixed-window".parse().unwrap();
            test(limiters.remove(0), Limit::new(limit_name(LEDGER), roomy).unwrap()).await;
        });
        recorder::end();
    }
}

/// Evenly spaced requests.
async fn offer(limiter: &Limiter, limit: &Limit, per_second: u64, seconds: u64) -> Vec<Decision> {
    let (began, mut requests) = (now(), Vec::new());
    for number in 0..per_second * seconds {
        sleep_until(began + number * SECOND / per_second).await;
        let (limiter, limit) = (limiter.clone(), limit.clone());
        requests.push(tokio::spawn(async move { limiter.check(&limit, KEY).await }));
    }
    join_all(requests).await.into_iter().map(Result::unwrap).collect()
}

fn decided(decisions: &[Decision]) -> u64 {
    decisions.iter().filter(|decision| !decision.is_fallback()).count() as u64
}

#[test]
fn under_twice_its_capacity_a_backend_decides_most_of_what_it_can_and_is_charged_for_little_else() {
    const CAPACITY: u64 = 500;
    let site = Site {
        backend: PIPELINED,
        round_trip: MS,
        check_time: SECOND / CAPACITY,
        deadline: SECOND,
    };
    site.run(async |limiter, limit| {
        let decisions = offer(&limiter, &limit, 2 * CAPACITY, 5).await;
        let in_last_three_seconds = decided(&decisions[4 * CAPACITY as usize..]);
        assert!(in_last_three_seconds >= 3 * CAPACITY * 8 / 10, "{in_last_three_seconds}");
        assert!(limiter.health().is_overloaded() && !limiter.health().is_degraded());

        sleep_until(now() + 5 * SECOND).await;
        let charged = limiter.usage(&limit, KEY).await.unwrap().used();
        assert!(charged <= decided(&decisions) * 21 / 20, "{charged} charged");
    });
}

/// A first batch of the usual size would outlast the deadline. The traffic begins with a burst, before
/// anything has shown how slow the store is.
#[test]
fn at_five_times_its_capacity_a_slow_store_decides_most_of_what_it_can() {
    const CAPACITY: u64 = 200;
    for burst in [0, 8, 40, 200, 1_000] {
        let check_time = SECOND / CAPACITY;
        let site = Site { backend: Backend::Serial, round_trip: MS, check_time, deadline: SECOND };
        site.run(async |limiter, limit| {
            limiter.usage(&limit, KEY).await.unwrap();
            let first = limiter.check_each(vec![Charge::new(&limit, KEY); burst]);
            let (_, decisions) = tokio::join!(first, offer(&limiter, &limit, 5 * CAPACITY, 7));
            let in_last_four_seconds = decided(&decisions[15 * CAPACITY as usize..]);
            assert!(
                in_last_four_seconds >= 4 * CAPACITY * 8 / 10,
                "{in_last_four_seconds}, {burst}"
            );
            assert!(limiter.health().is_overloaded() && !limiter.health().is_degraded());
        });
    }
}

#[test]
fn a_distant_backend_decides_everything_within_the_default_deadline() {
    for (backend, millis, per_second) in
        [(PIPELINED, 20, 4_000), (PIPELINED, 150, 100), (Backend::Serial, 60, 1_000)]
    {
        let site = Site { backend, round_trip: millis * MS, check_time: 10, deadline: 200 * MS };
        site.run(async |limiter, limit| {
            until_it_is_connected(&limiter, &limit).await;
            assert_eq!(
                decided(&offer(&limiter, &limit, per_second, 1).await),
                per_second,
                "{millis} ms"
            );
        });
    }
}

async fn until_it_is_connected(limiter: &Limiter, limit: &Limit) {
    while limiter.usage(limit, KEY).await.is_err() {
        sleep_until(now() + 100 * MS).await;
    }
}

/// The first batch is answered too late, and so are the small ones behind it.
#[test]
fn a_crowd_of_waiters_gets_through_a_slow_backend_at_most_of_its_speed() {
    const CROWD: u64 = 2_000;
    for (backend, check_time) in
        [Backend::Serial, PIPELINED].map(|it| [(it, MS), (it, 2 * MS)]).concat()
    {
        let site = Site { backend, round_trip: MS, check_time, deadline: 200 * MS };
        site.run(async |limiter, limit| {
            until_it_is_connected(&limiter, &limit).await;
            let began = now();
            let acquire = |_| limiter.acquire([Charge::new(&limit, KEY)], Duration::from_secs(60));
            let admissions = join_all((0..CROWD).map(acquire)).await;
            let percent = 100 * CROWD * check_time / (now() - began);
            assert!(admissions.into_iter().all(|it| !it.unwrap().decision().is_fallback()));
            assert!(percent >= 60, "{backend:?} at {check_time}: {percent}% of its speed");
            limiter.flush().await.unwrap();
            assert_eq!(limiter.usage(&limit, KEY).await.unwrap().used(), CROWD);
            assert_eq!(limiter.health().lost_settlements(), 0);
        });
    }
}

#[test]
fn nothing_is_shed_once_a_burst_has_ended() {
    let site = Site { backend: PIPELINED, round_trip: MS, check_time: 2 * MS, deadline: SECOND };
    site.run(async |limiter, limit| {
        assert!(decided(&offer(&limiter, &limit, 1_500, 2).await) < 3_000);
        assert_eq!(decided(&offer(&limiter, &limit, 50, 2).await), 100);
    });
}

#[test]
fn one_caller_with_many_charges_fills_the_distance() {
    let site =
        Site { backend: PIPELINED, round_trip: 500 * MS, check_time: 0, deadline: 30 * SECOND };
    site.run(async |limiter, limit| {
        limiter.usage(&limit, KEY).await.unwrap();
        let began = now();
        let decisions = limiter.check_each(vec![Charge::new(&limit, KEY); 4_000]).await;
        assert_eq!(decided(&decisions), 4_000);
        let took = Duration::from_micros(now() - began);
        assert!(took < Duration::from_secs(2), "{took:?} is four round trips or more");
    });
}
