use std::time::Duration;

use futures_util::{FutureExt, future::join_all};
use tower_quota::{Charge, Limit, Limiter, ManualClock};

use crate::support::{PATIENCE, Server, limit, seconds};

struct Rig {
    server: Server,
    clock: ManualClock,
    limiter: Limiter,
    limit: Limit,
}

impl Rig {
    /// With a quota that is spent, and a denial of it in the cache.
    async fn spent(cache_for: Duration) -> Self {
        let (server, clock, limit) = (Server::start(), ManualClock::new(), limit("1/60s"));
        let backend =
            server.backend().clock(clock.clone()).deadline(PATIENCE).connect().await.unwrap();
        let limiter = Limiter::builder(backend).denial_cache(cache_for).build();
        let rig = Self { server, clock, limiter, limit };
        assert_eq!([rig.admits().await, rig.admits().await], [true, false]);
        rig.server.run("CONFIG RESETSTAT");
        rig
    }

    async fn admits(&self) -> bool {
        self.limiter.check(&self.limit, "ada").await.is_admitted()
    }
}

#[tokio::test]
async fn a_flood_reaches_redis_about_once_a_second_and_its_wait_counts_down() {
    let rig = Rig::spent(seconds(1.0)).await;
    for tick in 1..=1_000 {
        rig.clock.advance(seconds(0.01));
        for decision in join_all((0..20).map(|_| rig.limiter.check(&rig.limit, "ada"))).await {
            assert_eq!(decision.retry_after(), Some(seconds(60.0 - f64::from(tick) / 100.0)));
        }
    }
    assert_eq!(rig.server.calls("evalsha"), 11);
}

#[tokio::test]
async fn zero_turns_it_off() {
    let rig = Rig::spent(Duration::ZERO).await;
    assert_eq!([rig.admits().await, rig.admits().await], [false; 2]);
    assert_eq!(rig.server.calls("evalsha"), 2);
}

#[tokio::test]
async fn a_change_elsewhere_goes_unseen_for_the_caches_time_at_most() {
    let rig = Rig::spent(seconds(1.0)).await;
    rig.server.run("FLUSHALL");
    assert!(!rig.admits().await);
    assert!(rig.limiter.peek(&rig.limit, "ada").await.is_admitted());
    rig.clock.advance(seconds(1.0));
    assert!(rig.admits().await);
}

#[tokio::test]
async fn another_quota_cost_or_key_is_asked_afresh() {
    let rig = Rig::spent(seconds(1.0)).await;
    assert!(rig.limiter.check(&rig.limit, "bob").await.is_admitted());
    assert!(rig.limiter.check_all([Charge::new(&rig.limit, "ada").cost(0)]).await.is_admitted());
    assert!(rig.limiter.check(&limit("100/60s"), "ada").await.is_admitted());
    // That was a write, so the first denial is not repeated with its old wait.
    assert_eq!(rig.limiter.check(&rig.limit, "ada").await.outcomes()[0].used(), 2);
}

#[tokio::test]
async fn a_local_write_clears_it_and_a_reply_in_flight_does_not_refill_it() {
    let rig = Rig::spent(seconds(1.0)).await;
    rig.limiter.reset(&rig.limit, "ada").await.unwrap();
    let admission = rig.limiter.reserve([Charge::new(&rig.limit, "ada")]).await.unwrap();

    rig.server.signal("STOP");
    let mut in_flight = Box::pin(rig.admits());
    assert_eq!((&mut in_flight).now_or_never(), None);
    rig.server.signal("CONT");
    admission.take_receipt("limit").unwrap().settle(0).await.unwrap();
    assert!(!in_flight.await);
    assert!(rig.admits().await);
}

#[tokio::test]
async fn a_flood_with_a_few_costs_is_repeated_for_each() {
    let rig = Rig::spent(seconds(1.0)).await;
    for cost in [1, 2, 3].repeat(10) {
        let decision = rig.limiter.check_all([Charge::new(&rig.limit, "ada").cost(cost)]).await;
        assert_eq!(decision.retry_after(), (cost == 1).then_some(seconds(60.0)));
    }
    assert_eq!(rig.server.calls("evalsha"), 2);
}

#[tokio::test]
async fn limiters_on_one_backend_share_it() {
    let (server, limit) = (Server::start(), limit("1/h"));
    let backend = server.backend().deadline(PATIENCE).connect().await.unwrap();
    let [serving, admin] = [backend.clone(), backend].map(Limiter::new);
    for is_admitted in [true, false] {
        assert_eq!(serving.check(&limit, "ada").await.is_admitted(), is_admitted);
    }
    admin.reset(&limit, "ada").await.unwrap();
    assert!(serving.check(&limit, "ada").await.is_admitted());
}
