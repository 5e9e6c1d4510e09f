use futures_util::FutureExt;
use tower_quota::{Charge, Key, Limit, Limiter, ManualClock, MemoryBackend, Quota};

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
fn a_flood_of_hourly_keys_costs_no_customer_its_month() {
    for month in ["1000/month", "1000/30d", "1000/30d sliding-window"] {
        // The flood's keys are barely used, or spent.
        for requests_each in [1, 5] {
            let (limiter, _) = start(MemoryBackend::new().max_keys(1_000));
            let (month, hourly) = (limit(month), limit("5/hour"));
            // Some customers come before the table is full, and some after.
            for customer in 0..50 {
                let charge = Charge::new(&month, customer).cost(150);
                assert!(limiter.check_all_sync([charge]).unwrap().is_admitted());
                for key in 200 * customer..200 * (customer + 1) {
                    assert!((0..requests_each).all(|_| admits(&limiter, &hourly, key)));
                }
            }
            assert_eq!(limiter.health().evictions(), 9_050);
            let remaining = |customer| limiter.check_sync(&month, customer).unwrap().remaining();
            assert!((0..50).all(|it| remaining(it) == Some(849)), "{}", month.quota());
        }
    }
}

#[test]
fn a_flood_of_one_off_monthly_keys_frees_no_spent_key() {
    let (limiter, _) = start(MemoryBackend::new().max_keys(1_000));
    let (logins, month) = (limit("1/minute"), limit("5/month"));
    // Some are spent before the table is full, and some after.
    for key in 0..50 {
        assert!(admits(&limiter, &logins, key));
        assert!((200 * key..200 * (key + 1)).all(|key| admits(&limiter, &month, key)));
    }
    assert!((0..50).all(|key| !admits(&limiter, &logins, key)));
}

#[test]
fn one_key_can_have_all_of_the_cap() {
    let (limiter, _) = start(MemoryBackend::new().max_keys(20_000));
    let named = |number| Limit::new(format!("limit-{number}"), Quota::per_day(1)).unwrap();
    let limits: Vec<_> = (0..20_000).map(named).collect();
    assert!(limits.iter().all(|limit| admits(&limiter, limit, 7)));
    assert!(limits.iter().all(|limit| !admits(&limiter, limit, 7)));
    // Another key's counter takes the place of one of them, whichever shard it is in.
    assert!(admits(&limiter, &limits[0], 8) && !admits(&limiter, &limits[0], 8));
    assert_eq!((limiter.health().keys_in_memory(), limiter.health().evictions()), (20_000, 1));
}

#[test]
fn expired_keys_leave_as_any_traffic_passes() {
    for algorithm in ALGORITHMS {
        let (limiter, clock) = start(MemoryBackend::new().max_keys(2_000));
        let limit = limit(&format!("5/60s {algorithm}"));
        assert!((0..2_000).all(|key| admits(&limiter, &limit, key)));
        clock.advance(seconds(120.0));
        let hundreds = (0..1_000).take_while(|_| limiter.health().keys_in_memory() > 1);
        let admitted =
            hundreds.flat_map(|_| 0..100).filter(|_| admits(&limiter, &limit, 0)).count();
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

#[test]
fn a_full_table_still_limits_a_newcomer() {
    for algorithm in ALGORITHMS {
        let (limiter, _) = start(MemoryBackend::new().max_keys(1_000));
        let limit = limit(&format!("100/day {algorithm}"));
        assert!((0..2).all(|_| (0..1_000).all(|key| admits(&limiter, &limit, key))));
        let among_one_offs = |round: &u32| {
            assert!((0..10).all(|key| admits(&limiter, &limit, 10_000 + 10 * round + key)));
            admits(&limiter, &limit, u32::MAX)
        };
        assert_eq!((0..400).filter(among_one_offs).count(), 100, "{algorithm}");
    }
}

#[test]
fn a_new_key_outlives_a_twentieth_of_the_cap_even_among_spent_keys() {
    for cap in [20, 1_000, 20_000] {
        let (limiter, _) = start(MemoryBackend::new().max_keys(cap as usize));
        let limit = limit("2/day");
        let spend = |key| admits(&limiter, &limit, key) && admits(&limiter, &limit, key);
        assert!((0..cap).all(spend));
        for newcomer in (1..20).map(|round| round * 100_000) {
            assert!(admits(&limiter, &limit, newcomer));
            assert!((1..=cap / 20).all(|later| spend(newcomer + later)));
            assert_eq!(limiter.check_sync(&limit, newcomer).unwrap().remaining(), Some(0));
        }
    }
}

#[test]
fn racing_floods_keep_to_the_cap_and_free_no_spent_key() {
    let (limiter, _) = start(MemoryBackend::new().max_keys(4_000));
    let limit = limit("2/day");
    assert!((0..2).all(|_| (0..3_000).all(|key| admits(&limiter, &limit, key))));
    std::thread::scope(|scope| {
        for first in [100_000, 200_000, 300_000, 400_000] {
            let (limiter, limit) = (&limiter, &limit);
            scope.spawn(move || (first..first + 5_000).all(|key| admits(limiter, limit, key)));
        }
    });
    assert_eq!((limiter.health().keys_in_memory(), limiter.health().evictions()), (4_000, 19_000));
    assert!((0..3_000).all(|key| !admits(&limiter, &limit, key)));
}

#[test]
fn one_request_can_bring_more_counters_than_the_cap() {
    let (limiter, _) = start(MemoryBackend::new().max_keys(2));
    let charges = (0..5).map(|key| Charge::new(&limit("1/day"), key));
    assert!(limiter.check_all_sync(charges).unwrap().is_admitted());
    assert_eq!((limiter.health().keys_in_memory(), limiter.health().evictions()), (2, 3));
}

#[test]
fn expired_entries_give_up_their_share_of_the_log_cap() {
    // The idle logs have expired whole, or in all but their newest entry.
    for is_touched_again in [false, true] {
        let (limiter, clock) = start(MemoryBackend::new().max_log_entries(1_000));
        let (idle, busy) = (limit("100/1h sliding-log"), limit("20/10s sliding-log"));
        let round = |wait| {
            clock.advance(seconds(wait));
            assert!((0..50).all(|key| admits(&limiter, &idle, key)));
        };
        (0..19).for_each(|_| round(1.0));
        round(if is_touched_again { 3_500.0 } else { 1.0 });
        clock.advance(seconds(if is_touched_again { 100.0 } else { 3_600.0 }));
        for second in 0..2_000 {
            clock.advance(seconds(1.0));
            let outcome = limiter.check_sync(&busy, 99).unwrap().outcomes()[0].clone();
            assert_eq!(outcome.used(), (second + 1).min(10));
        }
    }
}

#[test]
fn every_key_can_have_a_quota_of_its_own() {
    let (limiter, _) = start(MemoryBackend::new());
    for used in 1..=2 {
        for key in 0..20_000_u64 {
            let own = limit("1/day").with_quota(Quota::per_day(10 + key * used));
            assert_eq!(limiter.check_sync(&own, key).unwrap().outcomes()[0].used(), used);
        }
    }
}

#[test]
fn a_key_is_one_counter_however_its_parts_were_grouped() {
    let (limiter, _) = start(MemoryBackend::new());
    let address = std::net::Ipv4Addr::new(203, 0, 113, 7);
    let remaining = |key: Key| limiter.check_sync(&limit("9/day"), key).unwrap().remaining();
    let equal =
        [Key::from(("a", 1, address)), ("a", (1, address)).into(), (("a", 1), address).into()];
    assert_eq!(equal.map(remaining), [8, 7, 6].map(Some));
    let mapped = [Key::from(address), address.to_ipv6_mapped().into()];
    assert_eq!(mapped.map(remaining), [8, 7].map(Some));
    let distinct =
        [Key::from(1), "1".into(), Key::bearer_token("1"), (&address.octets()[..]).into()];
    assert_eq!(distinct.map(remaining), [Some(8); 4]);
}
