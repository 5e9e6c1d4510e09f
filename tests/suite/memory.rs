use futures_util::FutureExt;
use tower_quota::{Limit, Limiter, ManualClock, MemoryBackend};

use crate::support::{ALGORITHMS, limit, seconds};

fn start(backend: MemoryBackend) -> (Limiter, ManualClock) {
    let clock = ManualClock::new();
    (Limiter::new(backend.clock(clock.clone())), clock)
}

fn admits(limiter: &Limiter, limit: &Limit, key: u32) -> bool {
    limiter.check_sync(limit, key).unwrap().is_admitted()
}

#[test]
fn a_check_completes_on_the_first_poll_with_no_runtime() {
    let limiter = Limiter::new(MemoryBackend::new());
    assert!(limiter.check(&limit("1/s"), 1).now_or_never().unwrap().is_admitted());
}

#[test]
fn the_cap_is_hard_and_all_of_it_is_usable() {
    for cap in [1, 2, 100, 1_000, 20_000] {
        let (limiter, _) = start(MemoryBackend::new().max_keys(cap));
        let limit = limit("5/day");
        assert!((0..cap as u32).all(|key| admits(&limiter, &limit, key)));
        assert_eq!((limiter.health().keys_in_memory(), limiter.health().evictions()), (cap, 0));
        assert!((0..500).all(|key| admits(&limiter, &limit, u32::MAX - key)));
        assert_eq!((limiter.health().keys_in_memory(), limiter.health().evictions()), (cap, 500));
    }
}

#[test]
fn a_flood_of_one_off_keys_frees_no_spent_key() {
    for algorithm in ALGORITHMS {
        let (limiter, clock) = start(MemoryBackend::new().max_keys(1_000));
        let limit = limit(&format!("3/day {algorithm}"));
        assert!((0..3).all(|_| (0..900).all(|key| admits(&limiter, &limit, key))));
        for key in 1_000..21_000 {
            clock.advance(seconds(0.001));
            assert!(admits(&limiter, &limit, key));
        }
        assert!((0..900).all(|key| !admits(&limiter, &limit, key)), "{algorithm}");
    }
}

#[test]
fn expired_keys_leave_as_any_traffic_passes() {
    for algorithm in ALGORITHMS {
        let (limiter, clock) = start(MemoryBackend::new().max_keys(2_000));
        let limit = limit(&format!("5/60s {algorithm}"));
        assert!((0..2_000).all(|key| admits(&limiter, &limit, key)));
        clock.advance(seconds(120.0));
        let admitted = (0..100_000).filter(|_| admits(&limiter, &limit, 0)).count();
        assert_eq!(
            (admitted, limiter.health().keys_in_memory(), limiter.health().evictions()),
            (5, 1, 0)
        );
    }
}

#[test]
fn ever_new_keys_do_not_pile_up() {
    let (limiter, clock) = start(MemoryBackend::new());
    let limit = limit("1/1s");
    for key in 0..100_000 {
        clock.advance(seconds(0.001));
        assert!(admits(&limiter, &limit, key));
    }
    assert!(limiter.health().keys_in_memory() < 3_000, "{:?}", limiter.health());
}

#[test]
fn a_denial_and_a_peek_store_nothing() {
    let (limiter, _) = start(MemoryBackend::new());
    assert!(!admits(&limiter, &limit("0/s"), 1));
    assert!(limiter.peek(&limit("1/s"), 2).now_or_never().unwrap().is_admitted());
    assert_eq!(limiter.health().keys_in_memory(), 0);
}

#[test]
fn logs_at_their_cap_delay_and_never_admit_too_many() {
    let (limiter, clock) = start(MemoryBackend::new().max_log_entries(2));
    let log = limit("4/10s sliding-log");
    let admitted = (0..24).filter(|_| (admits(&limiter, &log, 1), clock.advance(seconds(1.0))).0);
    assert_eq!(admitted.collect::<Vec<_>>(), [0, 1, 2, 3, 10, 13, 14, 15, 20]);
}
