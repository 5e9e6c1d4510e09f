//! What overrides and the top keys cost a check in memory, and what applying settings costs requests.

use std::hint::black_box;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use tower_quota::{Key, KeyOrId, Limit, Limiter, MemoryBackend, Quota, Settings};

use crate::memory::{BURST, address, quota, race, report};
use crate::table::{self, percentile};

const OVERRIDES: usize = 100_000;
const KEYS: usize = 10_000;

/// They are for the addresses from the `first`, and end tomorrow.
fn overrides(first: usize, name: fn(Key) -> KeyOrId) -> Settings {
    let raised = Quota::per_minute(2).with_burst(BURST.into());
    let until = Some(SystemTime::now() + Duration::from_secs(86_400));
    let add = |settings: Settings, key| settings.override_key("api", name(key), raised, until);
    (first..first + OVERRIDES).map(|number| address(number).into()).fold(Settings::default(), add)
}

/// Whether a check is admitted.
fn checker(limiter: Limiter, quota: Quota) -> impl Fn(&IpAddr) -> bool + Sync {
    let limit = Limit::new("api", quota).unwrap();
    move |it| black_box(&limiter.check_sync(&limit, it)).as_ref().unwrap().is_admitted()
}

fn with(settings: &Settings) -> Limiter {
    let limiter = Limiter::new(MemoryBackend::new());
    limiter.apply(settings).unwrap();
    limiter
}

fn checks(addresses: &[IpAddr]) {
    const TARGET: f64 = 1.0 / 1.5;
    for (work, settings, target) in [
        ("100,000 overrides, of other keys", overrides(KEYS, KeyOrId::Key), TARGET),
        ("100,000 overrides, one for each key checked", overrides(0, KeyOrId::Key), TARGET),
        ("100,000 overrides by id, of other keys", overrides(KEYS, |key| key.id().into()), TARGET),
        ("A quota for the whole limit", Settings::default().quota("api", quota()), 0.0),
    ] {
        let plain = checker(Limiter::new(MemoryBackend::new()), quota());
        let times = race(addresses, 1, checker(with(&settings), quota()), plain);
        report(work, "no settings", times, target);
    }
}

fn floods(addresses: &[IpAddr]) {
    for (keys, count) in
        [(1, "one address"), (KEYS, "10,000 addresses"), (addresses.len(), "1,000,000 addresses")]
    {
        let builder = || Limiter::builder(MemoryBackend::new());
        let [keeping, plain] =
            [builder().keep_top_keys(), builder()].map(|it| checker(it.build(), Quota::per_day(1)));
        assert!(addresses[..keys].iter().all(|it| keeping(it) && plain(it)));
        let times = race(&addresses[..keys], 2, |it| !keeping(it), |it| !plain(it));
        report(
            &format!("Top keys, a flood on two threads from {count}"),
            "without them",
            times,
            1.0 / 1.1,
        );
    }
}

/// Each check's time in microseconds, while another thread does `beside` 20 times.
fn times_beside(limiter: &Limiter, addresses: &[IpAddr], beside: impl Fn() + Sync) -> Vec<f64> {
    let (check, is_done) = (checker(limiter.clone(), quota()), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..20).for_each(|_| beside());
            is_done.store(true, Relaxed);
        });
        let time = |address| {
            let started = Instant::now();
            assert!(check(address));
            started.elapsed().as_secs_f64() * 1e6
        };
        addresses.iter().cycle().take_while(|_| !is_done.load(Relaxed)).map(time).collect()
    })
}

/// Applying to another limiter is the same work for the machine, and cannot hold up a check.
fn applying(addresses: &[IpAddr]) {
    let settings = overrides(0, KeyOrId::Key);
    let (limiter, other) = (with(&settings), with(&settings));
    table::heading(&[
        "100,000 overrides are applied to",
        "Each takes",
        "A check, 99.99th percentile",
        "Slowest check",
    ]);
    for (name, applied_to) in
        [("Another limiter", &other), ("The limiter that is checked", &limiter)]
    {
        let started = Instant::now();
        let mut times =
            times_beside(&limiter, addresses, || drop(applied_to.apply(&settings).unwrap()));
        let each = started.elapsed().as_millis() / 20;
        let [usual, slowest] = [0.9999, 1.0].map(|share| percentile(&mut times, share));
        println!("| {name} | {each} ms | {usual:.0} µs | {slowest:.0} µs |");
    }
}

pub fn run() {
    let addresses: Vec<_> = (0..1_000_000).map(address).collect();
    table::comparison();
    checks(&addresses[..KEYS]);
    floods(&addresses);
    applying(&addresses[..KEYS]);
}
