//! Random arrivals on one key that prefetches: how many are admitted, and how many wait for the backend.

use std::cell::Cell;
use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;

use super::history::{Backend, History, MS, Micros, SECOND, Setup};
use super::recorder::{self, sleep_until};
use super::replica::limit_name;
use super::script::Script;
use super::world;
use crate::{Limit, Limiter};

const LASTS: Micros = 5 * SECOND;
const ALGORITHMS: [&str; 4] = ["token-bucket", "fixed-window", "aligned-window", "sliding-window"];

#[derive(Clone, Copy, Debug)]
struct Tally {
    offered: usize,
    admitted: usize,
    /// Of those after the first second, the share that was admitted in no time.
    at_once: f64,
    writes: usize,
}

/// Offers each replica its requests a second.
fn offer(quota: &str, lifetime: Micros, round_trip: Micros, rates: &[f64]) -> Tally {
    let setup = Setup {
        backend: Backend::Pipelined { partitions: 1 },
        replicas: rates.len(),
        start: 1_900_000_000 * SECOND,
        round_trip,
        check_time: 0,
        queue_length: 8_192,
        faults: Vec::new(),
        ..Script::new(0).setup
    };
    let limit = Limit::new(limit_name(1), quota.parse().unwrap()).unwrap();
    let limit = &limit.prefetch(Duration::from_micros(lifetime));
    let (mut random, mut arrivals) = (fastrand::Rng::with_seed(1), Vec::new());
    for (replica, rate) in rates.iter().enumerate() {
        let count = (rate * (LASTS / SECOND) as f64) as usize;
        arrivals.extend((0..count).map(|_| (random.u64(..LASTS / MS - 10) * MS, replica)));
    }
    let (admitted, at_once) = (Cell::new(0), Cell::new(0));
    world::in_virtual_time(async {
        recorder::begin(History::new(setup.clone()));
        let (_, limiters): (_, Vec<Limiter>) = world::start(&setup, |_, it, _| it.build());
        let request = async |&(at, replica): &(Micros, usize)| {
            sleep_until(at).await;
            let mut check = pin!(limiters[replica].check(limit, 0_u32));
            let (decision, is_at_once) = match (&mut check).now_or_never() {
                Some(decision) => (decision, at >= SECOND),
                None => (check.await, false),
            };
            assert!(!decision.is_fallback());
            admitted.set(admitted.get() + usize::from(decision.is_admitted()));
            at_once.set(at_once.get() + usize::from(decision.is_admitted() && is_at_once));
        };
        tokio::task::unconstrained(join_all(arrivals.iter().map(request))).await;
    });
    let later = arrivals.iter().filter(|(at, _)| *at >= SECOND).count();
    let tally = Tally {
        offered: arrivals.len(),
        admitted: admitted.get(),
        at_once: at_once.get() as f64 / later as f64,
        writes: recorder::end().readings.len(),
    };
    println!("{quota}, lots of {lifetime} µs, {round_trip} µs away, {rates:.0?}: {tally:?}");
    tally
}

fn skewed(in_all: f64) -> [f64; 3] {
    [100.0, 10.0, 1.0].map(|part| in_all * part / 111.0)
}

#[test]
fn uneven_replicas_at_twice_the_quota_get_nearly_all_of_it() {
    for algorithm in ALGORITHMS {
        let quota = format!("200/s {algorithm}");
        let [plain, prefetched] =
            [0, 100 * MS].map(|lifetime| offer(&quota, lifetime, 2 * MS, &skewed(400.0)).admitted);
        assert!(
            (plain * 97 / 100..=plain).contains(&prefetched),
            "{quota}: {prefetched} of {plain}"
        );
    }
}

#[test]
fn uneven_replicas_at_nine_tenths_of_the_quota_are_never_refused() {
    for quota in ALGORITHMS.map(|it| format!("2500/5s {it}")).into_iter().chain(["500/s".into()]) {
        let tally = offer(&quota, 100 * MS, 2 * MS, &skewed(450.0));
        assert!(tally.admitted == tally.offered && tally.at_once > 0.8, "{quota}: {tally:?}");
    }
}

#[test]
fn the_busier_a_key_is_the_more_of_it_is_served_from_memory() {
    let at = |rate| offer("1000000/day", 100 * MS, 2 * MS, &[rate]);
    let [quiet, _, middling, busy] = [10.0, 50.0, 100.0, 1_000.0].map(at);
    assert!(quiet.writes <= quiet.offered * 11 / 10, "{quiet:?}");
    assert!(middling.at_once > 0.9 && middling.writes < middling.offered / 2, "{middling:?}");
    assert!(busy.at_once > 0.995 && busy.writes < busy.offered / 25, "{busy:?}");
}

#[test]
fn far_from_the_backend_lots_are_renewed_before_they_run_out() {
    assert!(offer("1000000/day", 100 * MS, 20 * MS, &[1_000.0]).at_once > 0.99);
}

#[test]
fn lots_that_would_die_on_their_way_are_seldom_ordered() {
    let tally = offer("1000000/day", 50 * MS, 60 * MS, &[500.0]);
    assert!(tally.admitted == tally.offered && tally.writes < tally.offered + 25, "{tally:?}");
}
