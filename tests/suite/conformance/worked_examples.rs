//! The numbers in the manual's worked examples.

use std::time::Duration;

use tower_quota::Charge;

use super::KEY;
use crate::support::{limit, seconds, until};

on_every_backend! {
    async fn a_change_of_plan_refills_at_the_faster_rate_until_the_next_charge(rig) {
        let (large, small) = (limit("600/minute"), limit("60/minute"));
        rig.spend(&large, 600).await;
        assert_eq!(rig.wait(&small, 1).await, seconds(54.1));
        rig.at(54.1).spend(&small, 1).await;
        assert_eq!(rig.wait(&small, 1).await, seconds(1.0));

        assert_eq!(rig.limiter.peek(&large, KEY).await.remaining(), Some(540));
        assert_eq!(rig.at(55.1).used(&large).await, 50);
    }

    async fn a_refund_to_a_bucket_returns_what_is_left_of_its_charge(rig) {
        let bucket = limit("10/10s");
        for (start, refunds_c_first) in [(0.0, false), (100.0, true)] {
            rig.at(start).spend(&bucket, 3).await;
            let b = rig.reserve(&bucket, 6).await;
            let c = rig.at(start + 5.0).reserve(&bucket, 2).await;
            assert_eq!(rig.used(&bucket).await, 6);
            if refunds_c_first {
                c.settle(0).await.unwrap();
                assert_eq!(rig.used(&bucket).await, 4);
            }
            b.settle(0).await.unwrap();
            assert_eq!(rig.used(&bucket).await, 2);
        }
    }

    async fn a_limit_with_a_lockout_treats_a_pause_as_one(rig) {
        let patience = Duration::from_secs(30);
        let without = limit("10/hour fixed-window");
        let with = limit("10/day fixed-window").lockout(Duration::from_secs(900));
        for (limit, used) in [(&without, 0), (&with, 4)] {
            let receipt = rig.reserve(limit, 4).await;
            rig.limiter.pause(limit, KEY, seconds(10.0)).await.unwrap();
            receipt.cancel().await.unwrap();
            assert_eq!((rig.used(limit).await, rig.wait(limit, 1).await), (used, seconds(10.0)));
        }
        let refused = rig.limiter.acquire([Charge::new(&with, KEY)], patience).await.unwrap_err();
        assert_eq!(refused.retry_after(), Some(seconds(10.0)));

        let later = async {
            until("it waits", async || rig.limiter.health().waiters() == 1).await;
            rig.at(10.0);
        };
        let (admitted, ()) = tokio::join!(rig.limiter.acquire([Charge::new(&without, KEY)], patience), later);
        assert_eq!(admitted.unwrap().decision().time(), rig.start + seconds(10.0));
    }
}
