//! One check in memory, beside governor's keyed limiter. Every check is admitted.

use std::hash::Hash;
use std::hint::black_box;
use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU32;

use tower_quota::{Key, Limit, Limiter, MemoryBackend, Quota};

use crate::table::{self, Unit, medians, nanos_each};

const CHECKS: usize = 1_000_000;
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
    nanos_each(CHECKS, || {
        std::thread::scope(|scope| {
            for order in orders {
                scope.spawn(|| assert!(order.iter().all(|&index| check(&keys[index as usize]))));
            }
        });
    })
}

fn compare<K: Clone + Eq + Hash + Send + Sync>(
    work: &str,
    keys: &[K],
    key: impl Fn(&K) -> Key + Sync,
    threads: usize,
    target: f64,
) {
    let order = |_| (0..CHECKS).map(|_| fastrand::u32(..keys.len() as u32)).collect();
    let orders: Vec<Vec<u32>> = (0..threads).map(order).collect();

    let (limiter, limit) =
        (Limiter::new(MemoryBackend::new()), Limit::new("api", quota()).unwrap());
    let ours =
        |it: &K| black_box(&limiter.check_sync(&limit, key(it))).as_ref().unwrap().is_admitted();
    let rate = governor::Quota::per_minute(NonZeroU32::MIN);
    let governor =
        governor::RateLimiter::keyed(rate.allow_burst(NonZeroU32::new(BURST / 10).unwrap()));
    let theirs = |it: &K| black_box(&governor.check_key(it)).is_ok();
    assert!(keys.iter().all(|it| ours(it) && theirs(it)));

    let [ours, theirs] =
        medians(ROUNDS, [&mut || time(keys, &orders, ours), &mut || time(keys, &orders, theirs)]);
    table::row(work, Unit::Nanos, ours, ("governor", theirs), target);
}

pub fn run() {
    let addresses: Vec<_> = (0..10_000).map(address).collect();
    let texts: Vec<_> = (0..1_000_000).map(|number| format!("key-{number:036}")).collect();
    let (by_address, by_text) = (|it: &IpAddr| Key::from(*it), |it: &String| Key::from(it));

    table::comparison();
    compare("Check, 10,000 addresses", &addresses, by_address, 1, 1.0);
    compare("Check, 10,000 keys of 40 bytes", &texts[..10_000], by_text, 1, 1.2);
    compare("Check, 1,000,000 keys of 40 bytes", &texts, by_text, 1, 1.5);
    compare("Two threads, 10,000 addresses", &addresses, by_address, 2, 1.0);
    compare("Two threads, 10,000 keys of 40 bytes", &texts[..10_000], by_text, 2, 1.0);
    compare("Two threads, 1,000,000 keys of 40 bytes", &texts, by_text, 2, 1.0);
    compare("Two threads, one hot address", &addresses[..1], by_address, 2, 1.0);
    compare("Two threads, one hot key of 40 bytes", &texts[..1], by_text, 2, 1.0);
}
