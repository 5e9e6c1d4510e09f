//! Bytes for each key in memory. A binary of its own, since counting them slows the allocator.

use std::hash::Hash;
use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU32;

use futures_util::FutureExt;
use tower_quota::test_util::FaultyBackend;
use tower_quota::{Charge, Key, Limit, Limiter, MemoryBackend, OnFailure, Quota};

fn bytes_each<T>(keys: u32, fill: impl FnOnce() -> T) -> i64 {
    let mut kept = None;
    allocation_counter::measure(|| kept = Some(fill())).bytes_current / i64::from(keys)
}

fn row<K: Clone + Eq + Hash + Into<Key>>(
    work: &str,
    keys: u32,
    has_receipts: bool,
    key: impl Fn(u32) -> K,
) {
    let ours = bytes_each(keys, || {
        let limiter = Limiter::new(MemoryBackend::new().max_keys(keys as usize));
        let limit = Limit::new("api", Quota::per_hour(2)).unwrap();
        assert!((0..keys).map(&key).all(|key| match has_receipts {
            true => limiter.reserve([Charge::new(&limit, key)]).now_or_never().unwrap().is_ok(),
            false => limiter.check_sync(&limit, key).unwrap().is_admitted(),
        }));
        assert_eq!(limiter.health().keys_in_memory(), keys as usize);
        limiter
    });
    let theirs = bytes_each(keys, || {
        let limiter = governor::RateLimiter::keyed(governor::Quota::per_hour(NonZeroU32::MIN));
        assert!((0..keys).all(|n| limiter.check_key(&key(n)).is_ok()));
        limiter
    });
    let target = if has_receipts { 94 } else { 56 };
    let verdict = if ours <= target { "met" } else { "**missed**" };
    println!("| {work} | {ours} | {theirs} | {target}, {verdict} |");
}

/// The backend counts in memory too, so what the replica remembers is the difference.
fn remembered(keys: u32) -> i64 {
    let [with, without] = [OnFailure::local().carry_over(), OnFailure::local()].map(|policy| {
        bytes_each(keys, || {
            let backend = FaultyBackend::new(MemoryBackend::new());
            let limiter = Limiter::builder(backend).on_failure(policy.replicas(3)).build();
            let limit = Limit::new("api", Quota::per_hour(30)).unwrap();
            assert!(
                (0..keys).all(|key| limiter
                    .check(&limit, key)
                    .now_or_never()
                    .unwrap()
                    .is_admitted())
            );
            limiter
        })
    });
    with - without
}

fn main() {
    let address = |n| IpAddr::from(Ipv4Addr::from_bits(n));
    println!("\n| Bytes for each key | Ours | governor | Target |\n|---|---|---|---|");
    row("1,000,000 addresses", 1_000_000, false, address);
    row("1,000,000 keys of 40 bytes", 1_000_000, false, |n| format!("{n:040}"));
    row("1,000,000 keys of 400 bytes", 1_000_000, false, |n| format!("{n:0400}"));
    row("1,000,000 addresses, with receipts", 1_000_000, true, address);
    row("10,000,000 addresses", 10_000_000, false, address);
    println!(
        "| 1,000,000 counters remembered by `carry_over` | {} | | as the first row |",
        remembered(1_000_000)
    );
}
