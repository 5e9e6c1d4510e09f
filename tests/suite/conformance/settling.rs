use std::time::Duration;

use tower_quota::Charge;

use super::{KEY, each_algorithm};
use crate::support::{limit, named, seconds, until};

on_every_backend! {
    async fn a_refund_after_its_window_gives_nothing(rig) {
        let window = limit("2/10s fixed-window");
        rig.at(0.0).spend(&window, 1).await;
        let late = rig.at(9.0).reserve(&window, 1).await;
        rig.at(10.0).spend(&window, 1).await;
        rig.at(11.0);
        late.settle(0).await.unwrap();
        assert_eq!(rig.admitted(&window, 5).await, 1);
    }

    async fn a_refund_does_not_move_a_window(rig) {
        let window = limit("2/10s fixed-window");
        rig.reserve(&window, 1).await.settle(0).await.unwrap();
        rig.at(7.0).spend(&window, 2).await;
        assert_eq!(rig.wait(&window, 1).await, seconds(3.0));
    }

    async fn a_refund_after_a_reset_gives_nothing(rig) {
        for limit in each_algorithm("10/60s") {
            let first = rig.reserve(&limit, 1).await;
            rig.limiter.reset(&limit, KEY).await.unwrap();
            assert_eq!(rig.admitted(&limit, 2).await, 2);
            first.settle(0).await.unwrap();
            assert_eq!(rig.used(&limit).await, 2, "{limit:?}");
        }
    }

    async fn overlapping_successes_leave_every_guess(rig) {
        for limit in each_algorithm("5/3600s") {
            for pair in 0..100 {
                let mut receipts = Vec::new();
                for _ in 0..2 {
                    rig.clock.advance(seconds(0.01));
                    receipts.push(rig.reserve(&limit, 1).await);
                }
                receipts.rotate_left(pair % 2);
                for receipt in receipts {
                    rig.clock.advance(seconds(0.01));
                    receipt.settle(0).await.unwrap();
                }
            }
            rig.clock.advance(seconds(0.1));
            assert_eq!(rig.admitted(&limit, 10).await, 5, "{limit:?}");
        }
    }

    async fn a_bucket_does_not_refund_what_has_refilled(rig) {
        let bucket = limit("10/10s");
        let first = rig.reserve(&bucket, 4).await;
        rig.at(3.0).spend(&bucket, 5).await;
        first.settle(0).await.unwrap();
        assert_eq!(rig.used(&bucket).await, 5);
    }

    async fn a_busy_bucket_refunds_all_that_has_not_refilled(rig) {
        let bucket = limit("10/10s");
        let first = rig.reserve(&bucket, 4).await;
        let second = rig.reserve(&bucket, 6).await;
        rig.at(1.0);
        second.settle(1).await.unwrap();
        first.settle(0).await.unwrap();
        assert_eq!(rig.used(&bucket).await, 1);
    }

    async fn a_sliding_window_refunds_from_the_previous_window(rig) {
        let window = limit("10/60s sliding-window");
        let receipt = rig.at(50.0).reserve(&window, 10).await;
        rig.at(90.0);
        receipt.settle(4).await.unwrap();
        assert_eq!(rig.used(&window).await, 2);
    }

    async fn a_log_refunds_from_deep_inside(rig) {
        let log = limit("3000/1h sliding-log");
        let first = rig.reserve(&log, 500).await;
        // Each charge sends Postgres the whole log, and SQLite runs the same code at the full depth.
        let each = if rig.kind == Kind::Postgres { 10 } else { 1 };
        for _ in 0..2_500 / each {
            rig.clock.advance(Duration::from_secs(each));
            rig.spend(&log, each).await;
        }
        first.settle(0).await.unwrap();
        assert_eq!(rig.used(&log).await, 2_500);
        assert_eq!(rig.wait(&log, 510).await, seconds(1_110.0));
    }

    async fn a_bucket_carries_debt(rig) {
        let bucket = limit("1000/60s");
        rig.reserve(&bucket, 100).await.settle(1_500).await.unwrap();
        let decision = rig.ask(&bucket, 1).await;
        assert_eq!((decision.remaining(), decision.retry_after()), (Some(0), Some(seconds(30.06))));
    }

    async fn a_window_forgets_debt(rig) {
        let window = limit("10/60s fixed-window");
        assert_eq!(rig.limiter.charge(&window, KEY, 500).await.used(), 500);
        assert_eq!(rig.wait(&window, 10).await, seconds(60.0));
    }

    async fn a_full_log_merges_debt_into_its_newest_entry(rig) {
        let log = limit("2/10s sliding-log");
        for time in [0.0, 1.0, 2.0, 3.0] {
            rig.at(time).limiter.charge(&log, KEY, 1).await;
        }
        assert_eq!(rig.at(12.5).used(&log).await, 3);
        assert_eq!(rig.at(13.0).used(&log).await, 0);
    }

    async fn debt_saturates(rig) {
        let hundred_years = seconds(36_525.0 * 86_400.0);
        assert_eq!(rig.limiter.charge(&limit("1/day"), KEY, u64::MAX).await.reset_after(), hundred_years);
        for limit in each_algorithm("999999999999999/60s") {
            rig.limiter.charge(&limit, KEY, u64::MAX).await;
            assert_eq!(rig.limiter.charge(&limit, KEY, u64::MAX).await.used(), 1_999_999_999_999_998);
        }
    }

    async fn a_dropped_receipt_keeps_its_charge(rig) {
        drop(rig.reserve(&limit("10/60s"), 3).await);
        assert_eq!(rig.used(&limit("10/60s")).await, 3);
    }

    async fn a_settlement_needs_no_awaiting(rig) {
        let limit = limit("10/60s");
        rig.reserve(&limit, 3).await.settle(1);
        until("the refund lands", async || rig.used(&limit).await == 1).await;
    }

    async fn each_charge_of_a_call_settles_separately(rig) {
        let (input, output) = (named("input", "100/60s"), named("output", "100/60s"));
        let charges = [Charge::new(&input, KEY).cost(10), Charge::new(&output, "team").cost(50)];
        let admission = rig.limiter.reserve(charges).await.unwrap();
        admission.take_receipt("output").unwrap().settle(20).await.unwrap();
        assert!(admission.take_receipt("output").is_none());
        admission.take_receipt("input").unwrap().settle(15).await.unwrap();
        assert_eq!(rig.used(&input).await, 15);
        assert_eq!(rig.limiter.peek(&output, "team").await.remaining(), Some(80));
    }

    async fn only_cancelling_lifts_a_lockout(rig) {
        for limit in each_algorithm("2/60s").map(|limit| limit.lockout(seconds(600.0))) {
            let [first, second] = [rig.reserve(&limit, 1).await, rig.reserve(&limit, 1).await];
            assert_eq!(rig.wait(&limit, 1).await, seconds(600.0));
            first.settle(0).await.unwrap();
            assert_eq!(rig.wait(&limit, 1).await, seconds(600.0));
            second.cancel().await.unwrap();
            assert_eq!(rig.admitted(&limit, 2).await, 2, "{limit:?}");
        }
    }

    async fn a_meter_works_from_an_estimate_of_zero(rig) {
        let limit = limit("10/60s");
        let reserve = async || rig.limiter.reserve([Charge::new(&limit, KEY).cost(0).metered()]).await;
        reserve().await.unwrap().take_receipt("limit").unwrap().settle(0).await.unwrap();
        let mut meter = reserve().await.unwrap().take_meter("limit").unwrap();
        meter.add(12);
        meter.settle().await.unwrap();
        assert_eq!(rig.limiter.usage(&limit, KEY).await.unwrap().used(), 12);
        assert_eq!(reserve().await.unwrap_err().retry_after(), Some(seconds(18.0)));
    }

    async fn a_joint_meter_settles_the_limits_that_it_names(rig) {
        let limits = ["lower", "higher", "other"].map(|name| crate::support::named(name, "10/60s"));
        let estimates = limits.iter().zip([8, 0, 8]).map(|(limit, cost)| Charge::new(limit, KEY).cost(cost).metered());
        let admission = rig.limiter.reserve(estimates).await.unwrap();
        let mut meter = admission.take_joint_meter(["lower", "absent", "higher"]);
        meter.add(3);
        meter.settle().await.unwrap();
        for (limit, used) in limits.iter().zip([3, 3, 8]) {
            assert_eq!(rig.used(limit).await, used, "{limit:?}");
        }
    }

    async fn cost_zero_has_no_receipt(rig) {
        let admission = rig.limiter.reserve([Charge::new(&limit("1/60s"), KEY).cost(0)]).await.unwrap();
        assert!(admission.take_receipt("limit").is_none());
    }

    async fn a_charge_made_afterwards_refuses_only_when_spent(rig) {
        let limit = limit("10/60s");
        let reserve = async || rig.limiter.reserve([Charge::new(&limit, KEY).cost(8).afterwards()]).await;
        let first = reserve().await.unwrap();
        assert_eq!(rig.used(&limit).await, 0);
        first.take_receipt("limit").unwrap().settle(9).await.unwrap();
        drop(reserve().await.unwrap());
        until("the dropped receipt is charged", async || rig.used(&limit).await == 17).await;
        assert_eq!(reserve().await.unwrap_err().retry_after(), Some(seconds(48.0)));
    }
}
