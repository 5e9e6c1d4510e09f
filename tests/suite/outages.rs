//! What an outage must not forget, on a backend that fails on demand. `tests/failures` breaks real servers.

use tower_quota::test_util::FaultyBackend;
use tower_quota::{Charge, Limit, Limiter, ManualClock, MemoryBackend, OnFailure, Receipt};

use crate::support::{ALGORITHMS, limit, seconds};

const KEY: &str = "ada";

struct Rig {
    backend: FaultyBackend,
    clock: ManualClock,
    limiter: Limiter,
}

impl Rig {
    fn new(policy: OnFailure) -> Self {
        let clock = ManualClock::new();
        let backend = FaultyBackend::new(MemoryBackend::new().clock(clock.clone()));
        Self {
            limiter: Limiter::builder(backend.clone()).on_failure(policy).build(),
            backend,
            clock,
        }
    }

    fn carrying_over(replicas: u32) -> Self {
        Self::new(OnFailure::local().replicas(replicas).carry_over())
    }

    async fn admitted(&self, limit: &Limit) -> u64 {
        let mut count = 0;
        while self.limiter.check(limit, KEY).await.is_admitted() {
            count += 1;
        }
        count
    }

    async fn reserve(&self, limit: &Limit, cost: u64) -> Receipt {
        let admission = self.limiter.reserve([Charge::new(limit, KEY).cost(cost)]).await.unwrap();
        admission.take_receipt("limit").unwrap()
    }

    async fn used_once_back(&self, limit: &Limit) -> u64 {
        self.backend.recover();
        self.limiter.flush().await.unwrap();
        assert_eq!(self.limiter.health().pending_settlements(), 0);
        self.limiter.usage(limit, KEY).await.unwrap().used()
    }
}

#[tokio::test]
async fn a_charge_in_an_outage_lands_once_under_every_policy() {
    for policy in ["local", "local carry-over", "allow", "reject"] {
        let (rig, daily) = (Rig::new(policy.parse().unwrap()), limit("1000/day"));
        let receipt = rig.reserve(&daily, 1).await;
        rig.backend.fail();
        assert!(rig.limiter.charge(&daily, KEY, 500).await.is_fallback());
        assert!(receipt.settle(21).await.unwrap_err().is_unavailable());
        assert!(
            rig.limiter.flush().await.is_err() && rig.limiter.health().pending_settlements() == 2
        );
        assert_eq!(rig.used_once_back(&daily).await, 521, "{policy}");
        assert_eq!(rig.limiter.health().lost_settlements(), 0);
    }
}

#[tokio::test]
async fn nothing_that_fails_to_make_room_frees_a_key_that_was_denied() {
    let (rig, daily) = (Rig::new(OnFailure::local()), limit("1000/day"));
    let (higher, lower) = (rig.reserve(&daily, 500).await, rig.reserve(&daily, 500).await);
    assert_eq!(rig.admitted(&daily).await, 0);
    rig.backend.fail();
    drop((higher.settle(501), lower.settle(0)));
    rig.limiter.charge(&daily, KEY, 1).await;
    drop(rig.limiter.pause(&daily, KEY, seconds(1.0)).await);
    rig.clock.advance(seconds(1.0));
    assert_eq!(rig.admitted(&daily).await, 0);
    drop(rig.limiter.reset(&daily, KEY).await);
    assert_eq!(rig.admitted(&daily).await, 1_000);
}

#[tokio::test]
async fn a_denial_under_another_plan_leaves_the_first_standing() {
    let (rig, free, paid) = (Rig::new(OnFailure::local()), limit("2/day"), limit("6/day"));
    assert_eq!([rig.admitted(&paid).await, rig.admitted(&free).await], [6, 0]);
    rig.limiter.pause(&free, KEY, seconds(1.0)).await.unwrap();
    assert_eq!(rig.admitted(&free).await, 0);
    rig.backend.fail();
    rig.clock.advance(seconds(1.0));
    assert_eq!([rig.admitted(&paid).await, rig.admitted(&free).await], [0, 0]);
}

#[tokio::test]
async fn a_lockout_holds_through_an_outage_for_every_cost() {
    for text in ["5/s", "5 in flight"] {
        let (rig, logins) = (Rig::new(OnFailure::local()), limit(text).lockout(seconds(900.0)));
        let ask = |cost| rig.limiter.reserve([Charge::new(&logins, KEY).cost(cost)]);
        drop((ask(3).await.unwrap(), ask(3).await.unwrap_err()));
        rig.backend.fail();
        rig.limiter.charge(&logins, KEY, 1).await;
        rig.clock.advance(seconds(899.0));
        assert_eq!(ask(1).await.unwrap_err().retry_after(), Some(seconds(1.0)), "{text}");
        rig.clock.advance(seconds(1.0));
        assert!(ask(1).await.is_ok());
    }
}

#[tokio::test]
async fn a_cost_above_a_calendars_hourly_share_is_admitted_and_paid_off_before_the_next() {
    let (rig, monthly) = (Rig::new(OnFailure::local().replicas(3)), limit("1000000/month"));
    rig.backend.fail();
    let ask = |cost| rig.limiter.check_all([Charge::new(&monthly, KEY).cost(cost)]);
    assert!(ask(1_000).await.is_admitted());
    // The share earns 456.3 an hour.
    let wait = ask(1_000).await.retry_after().unwrap();
    assert_eq!(wait.as_secs() / 60, 131);
    rig.clock.advance(wait);
    assert!(ask(1_000).await.is_admitted());
    assert!(ask(333_335).await.into_result().unwrap_err().is_unavailable());
}

#[tokio::test]
async fn a_replica_allows_its_share_of_what_remained_and_the_backend_is_charged_for_it() {
    let quotas = ALGORITHMS.map(|algorithm| format!("100/day {algorithm}"));
    for text in quotas.iter().map(String::as_str).chain(["100/month"]) {
        let (rig, limit) = (Rig::carrying_over(3), limit(text));
        rig.limiter.charge(&limit, KEY, 40).await;
        rig.backend.fail();
        assert_eq!(rig.admitted(&limit).await, 20, "{text}");
        assert_eq!(rig.limiter.health().pending_settlements(), 1);
        assert_eq!(rig.used_once_back(&limit).await, 60, "{text}");
        assert_eq!(rig.admitted(&limit).await, 40, "{text}");
        rig.backend.fail();
        assert_eq!(rig.admitted(&limit).await, 0, "{text}");
    }
}

#[tokio::test]
async fn a_window_that_has_ended_and_units_that_have_refilled_are_not_charged() {
    for (text, still_owed) in [
        ("60/m", 30),
        ("60/20s aligned-window", 0),
        ("60/30s sliding-log", 0),
        ("60/m fixed-window", 60),
    ] {
        let (rig, limit) = (Rig::carrying_over(1), limit(text));
        rig.backend.fail();
        assert_eq!(rig.admitted(&limit).await, 60);
        rig.clock.advance(seconds(30.0));
        assert_eq!(rig.used_once_back(&limit).await, still_owed, "{text}");
    }
}

#[tokio::test]
async fn a_months_remainder_serves_for_an_hour_and_then_the_hourly_bucket_does() {
    for (used, idle, expected) in [(400, 3_599.0, 600), (400, 3_600.0, 10), (1_000, 86_400.0, 0)] {
        let (rig, monthly) = (Rig::carrying_over(1), limit("1000/month"));
        rig.limiter.charge(&monthly, KEY, used).await;
        rig.clock.advance(seconds(idle));
        rig.backend.fail();
        assert_eq!(rig.admitted(&monthly).await, expected);
        rig.clock.advance(seconds(86_400.0));
        assert_eq!(rig.used_once_back(&monthly).await, used + expected);
    }
}

#[tokio::test]
async fn a_receipt_from_an_outage_is_settled_before_or_after_its_charge_is_written() {
    for (is_written_first, cost) in [(false, 10), (false, 90), (true, 10), (true, 90)] {
        let (rig, daily) = (Rig::carrying_over(1), limit("1000/day fixed-window"));
        rig.backend.fail();
        let (receipt, _kept) = (rig.reserve(&daily, 50).await, rig.reserve(&daily, 5).await);
        if is_written_first {
            assert_eq!(rig.used_once_back(&daily).await, 55);
        }
        receipt.settle(cost).await.unwrap();
        assert_eq!(rig.used_once_back(&daily).await, cost + 5);
    }
}

#[tokio::test]
async fn what_waits_to_be_carried_over_is_bounded_and_the_rest_is_counted_as_lost() {
    let (backend, daily) = (FaultyBackend::new(MemoryBackend::new()), limit("10/day"));
    let limiter = Limiter::builder(backend.clone()).on_failure(OnFailure::local().carry_over());
    let limiter = limiter.fallback_max_keys(100).build();
    backend.fail();
    limiter.check_each((0..150).map(|key| Charge::new(&daily, key))).await;
    let health = limiter.health();
    assert_eq!((health.pending_settlements(), health.lost_settlements()), (100, 50));
}

#[test]
fn the_policys_text_reads_back_however_it_is_typed() {
    let policy = OnFailure::local().replicas(3).carry_over();
    assert_eq!(policy.to_string(), "local carry-over replicas 3");
    for text in
        ["local carry-over replicas 3", "Local, Replicas=3, carry_over", "CARRYOVER 3 replicas"]
    {
        assert_eq!(text.parse::<OnFailure>().unwrap(), policy, "{text}");
    }
    assert!("allow carry-over".parse::<OnFailure>().is_err());
    assert_eq!(OnFailure::reject().carry_over(), OnFailure::reject());
}

#[tokio::test]
async fn a_pause_is_not_taken_for_knowledge_of_a_months_remainder() {
    let (rig, monthly) = (Rig::carrying_over(1), limit("1000/month"));
    rig.limiter.pause(&monthly, KEY, seconds(10.0)).await.unwrap();
    rig.backend.fail();
    rig.limiter.charge(&monthly, KEY, 1).await;
    assert_eq!(rig.admitted(&monthly).await, 0);
    rig.clock.advance(seconds(10.0));
    assert_eq!(rig.admitted(&monthly).await, 9, "what is left of the hourly bucket");
}
