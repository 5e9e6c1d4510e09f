use std::time::Duration;

use tower_quota::Charge;

use super::{KEY, each_algorithm};
use crate::support::{limit, named, seconds};

const DAY: f64 = 86_400.0;

on_every_backend! {
    async fn a_log_tells_apart_requests_at_one_instant(rig) {
        assert_eq!(rig.admitted(&limit("2/10s sliding-log"), 3).await, 2);
    }

    async fn a_log_does_not_count_denials(rig) {
        let log = limit("2/4s sliding-log");
        let mut admitted = Vec::new();
        for second in 0..10 {
            if rig.at(second.into()).admitted(&log, 1).await == 1 {
                admitted.push(second);
            }
        }
        assert_eq!(admitted, [0, 1, 4, 5, 8, 9]);
    }

    async fn a_log_waits_for_its_oldest_entry(rig) {
        let log = limit("2/60s sliding-log");
        rig.at(0.0).spend(&log, 1).await;
        rig.at(10.0).spend(&log, 1).await;
        assert_eq!(rig.at(20.0).wait(&log, 1).await, seconds(40.0));
    }

    async fn a_log_waits_for_as_many_entries_as_the_cost_needs(rig) {
        let log = limit("3/10s sliding-log");
        for time in [0.0, 2.0, 4.0] {
            rig.at(time).spend(&log, 1).await;
        }
        assert_eq!(rig.at(5.0).wait(&log, 2).await, seconds(7.0));
    }

    async fn a_fixed_window_is_half_open(rig) {
        let window = limit("2/20s fixed-window");
        rig.spend(&window, 2).await;
        assert_eq!(rig.at(19.0).wait(&window, 1).await, seconds(1.0));
        assert_eq!(rig.at(20.0).ask(&window, 1).await.remaining(), Some(1));
    }

    async fn an_aligned_window_ends_on_the_boundary(rig) {
        let decision = rig.at(45.0).ask(&limit("2/60s aligned-window"), 1).await;
        assert_eq!(decision.outcomes()[0].reset_after(), seconds(15.0));
    }

    async fn a_sliding_window_fades(rig) {
        let window = limit("10/60s sliding-window");
        assert_eq!(rig.at(30.0).admitted(&window, 10).await, 10);
        assert_eq!(rig.at(60.0).admitted(&window, 1).await, 0);
        assert_eq!(rig.at(90.0).admitted(&window, 10).await, 5);
    }

    async fn a_sliding_window_of_one_admits_two_across_its_edge(rig) {
        let window = limit("1/60s sliding-window");
        assert_eq!(rig.at(59.999).admitted(&window, 2).await, 1);
        assert_eq!(rig.at(60.001).admitted(&window, 2).await, 1);
    }

    async fn a_bucket_fills_no_further_than_its_burst(rig) {
        let bucket = limit("2/1s");
        rig.spend(&bucket, 2).await;
        assert_eq!(rig.at(0.2).wait(&bucket, 1).await, seconds(0.3));
        assert_eq!(rig.at(60.0).admitted(&bucket, 5).await, 2);
        assert_eq!(rig.wait(&bucket, 1).await, seconds(0.5));
    }

    async fn a_bucket_starts_full_on_the_real_clock(rig) {
        let limiter = rig.kind.limiter(None).build();
        assert_eq!(limiter.check(&limit("10/1s"), KEY).await.remaining(), Some(9));
    }

    async fn a_bucket_refills_within_a_second(rig) {
        let bucket = limit("600/1s");
        rig.spend(&bucket, 600).await;
        assert_eq!(rig.at(0.5).admitted(&bucket, 400).await, 300);
    }

    async fn three_a_second_does_not_drift(rig) {
        let bucket = limit("3/1s");
        rig.spend(&bucket, 3).await;
        assert_eq!(rig.wait(&bucket, 1).await, Duration::from_micros(333_334));
        let at = |micros| rig.clock.set(rig.start + Duration::from_micros(micros));
        for unit in 1..=150_u64 {
            let refilled = (unit * 1_000_000).div_ceil(3);
            at(refilled - 1);
            assert_eq!(rig.wait(&bucket, 1).await, Duration::from_micros(1), "unit {unit}");
            at(refilled);
            rig.spend(&bucket, 1).await;
        }
    }

    async fn forty_million_a_minute_is_exact(rig) {
        let bucket = limit("40000000/60s");
        rig.spend(&bucket, 40_000_000).await;
        rig.at(30.0).spend(&bucket, 20_000_000).await;
        assert_eq!(rig.admitted(&bucket, 1).await, 0);
    }

    async fn time_going_backwards_grants_nothing(rig) {
        for limit in each_algorithm("4/60s") {
            let admitted = rig.at(130.0).admitted(&limit, 3).await
                + rig.at(100.0).admitted(&limit, 1).await
                + rig.at(130.0).admitted(&limit, 5).await;
            assert_eq!(admitted, 4, "{limit:?}");
        }
    }

    async fn a_window_can_last_a_year(rig) {
        let window = limit("5/365d fixed-window");
        rig.spend(&window, 5).await;
        assert_eq!(rig.at(30.0 * DAY).wait(&window, 1).await, seconds(335.0 * DAY));
    }

    async fn a_denied_cost_is_free(rig) {
        for limit in each_algorithm("10/60s") {
            rig.spend(&limit, 5).await;
            assert!(!rig.ask(&limit, 6).await.is_admitted());
            assert_eq!(rig.ask(&limit, 1).await.remaining(), Some(4));
        }
    }

    async fn a_cost_above_the_capacity_is_never_admitted(rig) {
        for limit in each_algorithm("10/60s") {
            for cost in [11, u64::MAX] {
                let decision = rig.ask(&limit, cost).await;
                assert!(!decision.is_admitted());
                assert_eq!((decision.retry_after(), decision.remaining()), (None, Some(10)));
            }
        }
    }

    async fn limit_zero_admits_only_cost_zero(rig) {
        for limit in each_algorithm("0/60s") {
            let denial = rig.ask(&limit, 1).await.into_result().unwrap_err();
            assert_eq!((denial.retry_after(), denial.is_unavailable()), (None, false));
            rig.spend(&limit, 0).await;
        }
    }

    async fn several_limits_are_charged_all_or_nothing(rig) {
        let (minute, hour) = (named("minute", "1/60s"), named("hour", "10/3600s"));
        for (hour_key, minute_key, is_reversed) in [(1, 1, false), (2, 2, true), (3, 4, false), (5, 6, true)] {
            let mut charges = [Charge::new(&minute, minute_key), Charge::new(&hour, hour_key)];
            if is_reversed {
                charges.reverse();
            }
            for request in 0..5 {
                let decision = rig.limiter.check_all(charges.clone()).await;
                assert_eq!(decision.is_admitted(), request == 0);
                assert_eq!(decision.outcome("hour").unwrap().remaining(), 9);
            }
            assert_eq!(rig.limiter.peek(&hour, hour_key).await.remaining(), Some(9));
        }
    }

    async fn the_wait_is_the_longest_of_all(rig) {
        let charges = [Charge::new(&named("minute", "1/60s"), 1), Charge::new(&named("hour", "1/1h"), 2)];
        assert!(rig.limiter.check_all(charges.clone()).await.is_admitted());
        assert_eq!(rig.limiter.check_all(charges).await.retry_after(), Some(seconds(3_600.0)));
    }

    async fn a_change_of_plan_keeps_what_was_used(rig) {
        let plans = each_algorithm("10/60s").zip(each_algorithm("1000/60s")).zip(each_algorithm("5/60s"));
        for ((ten, thousand), five) in plans {
            rig.spend(&ten, 10).await;
            assert!(!rig.ask(&ten, 1).await.is_admitted());
            assert_eq!(rig.ask(&five, 0).await.remaining(), Some(0));
            assert_eq!(rig.ask(&thousand, 0).await.remaining(), Some(990));
            rig.spend(&thousand, 1).await;
        }
    }

    async fn a_lockout_starts_at_the_first_denial_and_is_not_extended(rig) {
        let window = limit("1/1s fixed-window").lockout(seconds(60.0));
        assert_eq!(rig.admitted(&window, 2).await, 1);
        for second in 1..60 {
            assert_eq!(rig.at(second.into()).wait(&window, 1).await, seconds((60 - second).into()));
        }
        rig.spend(&window, 0).await;
        rig.at(60.0).spend(&window, 1).await;
    }

    async fn a_shadow_reports_and_never_refuses(rig) {
        let (shadow, enforced) = (named("shadow", "1/60s").shadow(), named("enforced", "3/60s"));
        for (shadow_key, enforced_key) in [(1, 1), (2, 3)] {
            for request in 0..5 {
                let charges = [Charge::new(&shadow, shadow_key), Charge::new(&enforced, enforced_key)];
                let decision = rig.limiter.check_all(charges).await;
                assert_eq!(decision.is_admitted(), request < 3);
                assert_eq!(decision.outcomes()[0].is_denied(), request > 0);
            }
        }
    }
}
