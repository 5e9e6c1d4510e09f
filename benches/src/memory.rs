//! One check in memory, beside governor's keyed limiter. Checks are admitted unless a row says not.

use std::hash::Hash;
use std::hint::black_box;
use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU32;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use tower_quota::{Algorithm, Charge, Key, Limit, Limiter, MemoryBackend, Quota};

use crate::table::{self, Unit, instructions, medians, nanos_each};

const ROUNDS: usize = 11;
/// So large that nothing is denied, at a rate so low that no key expires.
pub const BURST: u32 = 1_000_000_000;

pub fn quota() -> Quota {
    Quota::per_minute(1).with_burst(BURST.into())
}

pub fn address(number: usize) -> IpAddr {
    Ipv4Addr::from_bits((number as u32).wrapping_mul(2_654_435_761)).into()
}

/// Each thread checks keys in a random order of its own.
fn time<K: Sync>(keys: &[K], orders: &[Vec<u32>], check: impl Fn(&K) -> bool + Sync) -> f64 {
    nanos_each(orders[0].len(), || {
        std::thread::scope(|scope| {
            for order in orders {
                scope.spawn(|| assert!(order.iter().all(|&index| check(&keys[index as usize]))));
            }
        });
    })
}

fn orders(keys: usize, threads: usize) -> Vec<Vec<u32>> {
    let checks = if instructions::are_counted() { 20_000 } else { 500_000 };
    let order = |_| (0..checks).map(|_| fastrand::u32(..keys as u32)).collect();
    (0..threads).map(order).collect()
}

/// Whether a check under `quota` is admitted, on a limiter of its own.
fn ours<K>(quota: Quota) -> impl Fn(&K) -> bool + Sync
where
    for<'a> &'a K: Into<Key>,
{
    let (limiter, limit) = (Limiter::new(MemoryBackend::new()), Limit::new("api", quota).unwrap());
    move |it| black_box(&limiter.check_sync(&limit, it)).as_ref().unwrap().is_admitted()
}

fn governor<K: Clone + Eq + Hash + Send + Sync>() -> impl Fn(&K) -> bool + Sync {
    let rate = governor::Quota::per_minute(NonZeroU32::MIN);
    let limiter =
        governor::RateLimiter::keyed(rate.allow_burst(NonZeroU32::new(BURST / 10).unwrap()));
    move |it| black_box(&limiter.check_key(it)).is_ok()
}

/// Both contenders' times. Each must return true for every key.
pub fn race<K: Sync>(
    keys: &[K],
    threads: usize,
    first: impl Fn(&K) -> bool + Sync,
    second: impl Fn(&K) -> bool + Sync,
) -> [f64; 2] {
    let orders = orders(keys.len(), threads);
    assert!(keys.iter().all(|it| first(it) && second(it)));
    medians(ROUNDS, [&mut || time(keys, &orders, &first), &mut || time(keys, &orders, &second)])
}

pub fn report(work: &str, peer: &str, [ours, theirs]: [f64; 2], target: f64) {
    table::row(work, Unit::Nanos, ours, (peer, theirs), target);
}

fn buckets(addresses: &[IpAddr]) {
    let texts: Vec<_> = (0..addresses.len()).map(|number| format!("key-{number:036}")).collect();
    for (threads, keys, count, [address_target, text_target]) in [
        (1, 10_000, "10,000", [0.9, 1.1]),
        (1, 1_000_000, "1,000,000", [1.0, 1.3]),
        (2, 10_000, "10,000", [1.0, 1.0]),
        (2, 1_000_000, "1,000,000", [1.0, 1.0]),
        (2, 1, "one", [0.7, 0.7]),
    ] {
        // Counts show neither misses of the cache nor contention.
        if instructions::are_counted() && (threads, keys) != (1, 10_000) {
            continue;
        }
        let who = if threads == 1 { "Check" } else { "Two threads" };
        let times = race(&addresses[..keys], threads, ours::<IpAddr>(quota()), governor());
        let (es, s) = if keys == 1 { ("", "") } else { ("es", "s") };
        report(&format!("{who}, {count} address{es}"), "governor", times, address_target);
        let times = race(&texts[..keys], threads, ours::<String>(quota()), governor());
        report(&format!("{who}, {count} key{s} of 40 bytes"), "governor", times, text_target);
    }
}

fn denials(addresses: &[IpAddr]) {
    let spent = ours::<IpAddr>(Quota::per_day(1));
    assert!(addresses.iter().all(&spent));
    let times = race(addresses, 1, |it| !spent(it), ours::<IpAddr>(quota()));
    report("Denied check, 10,000 addresses", "our admitted one", times, 0.9);
}

fn windows(addresses: &[IpAddr]) {
    for (algorithm, target) in [(Algorithm::FixedWindow, 0.9), (Algorithm::SlidingWindow, 0.8)] {
        let quota = Quota::per_hour(BURST.into()).with_algorithm(algorithm);
        let times = race(addresses, 1, ours::<IpAddr>(quota), governor());
        report(&format!("Check, 10,000 addresses, {algorithm}"), "governor", times, target);
    }
}

fn calendar(addresses: &[IpAddr]) {
    let daily = Quota::per_day(BURST.into());
    let local = ours::<IpAddr>(daily.in_zone("America/New_York").unwrap());
    let times = race(addresses, 1, local, governor());
    report("Check, 10,000 addresses, a day in a named zone", "governor", times, 0.8);
}

fn awaited(addresses: &[IpAddr]) {
    let (limiter, limit) =
        (Limiter::new(MemoryBackend::new()), Limit::new("api", quota()).unwrap());
    // It is polled where it lies, as `.await` does.
    let awaited = |it: &IpAddr| {
        let polled = pin!(limiter.check(&limit, it)).poll(&mut Context::from_waker(Waker::noop()));
        matches!(black_box(&polled), Poll::Ready(decision) if decision.is_admitted())
    };
    let times = race(addresses, 1, awaited, ours::<IpAddr>(quota()));
    report("Awaited check, 10,000 addresses", "our check_sync", times, 0.9);
}

fn three_limits(addresses: &[IpAddr]) {
    let limiter = Limiter::new(MemoryBackend::new());
    let [a, b, c] = ["a", "b", "c"].map(|name| Limit::new(name, quota()).unwrap());
    let ours = |it: &IpAddr| {
        let charges = [Charge::new(&a, it), Charge::new(&b, it), Charge::new(&c, it)];
        black_box(&limiter.check_all_sync(charges)).as_ref().unwrap().is_admitted()
    };
    let governors = [(); 3].map(|()| governor());
    let times = race(addresses, 1, ours, |it| governors.iter().all(|check| check(it)));
    report("Three limits at once, 10,000 addresses", "three governors", times, 0.7);
}

pub fn run() {
    let keys = if instructions::are_counted() { 10_000 } else { 1_000_000 };
    let addresses: Vec<_> = (0..keys).map(address).collect();
    table::comparison();
    buckets(&addresses);
    denials(&addresses[..10_000]);
    windows(&addresses[..10_000]);
    calendar(&addresses[..10_000]);
    awaited(&addresses[..10_000]);
    three_limits(&addresses[..10_000]);
}
