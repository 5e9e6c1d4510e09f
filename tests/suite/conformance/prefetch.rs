//! Limits that prefetch. In memory they take no lots, and must give the same totals.

use std::pin::pin;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tower_quota::{Mode, Settings};

use super::*;
use crate::support::{limit, named, quota, until};

const LIFETIME: Duration = Duration::from_millis(100);
const WINDOWS: [&str; 4] =
    ["1000/s fixed-window", "1000/s aligned-window", "1000/s sliding-window", "1000/day calendar"];

impl Rig {
    /// Makes requests until one is admitted without waiting for the backend, and returns how many.
    async fn until_served_at_once(&self, limit: &Limit) -> u64 {
        let mut requests = 0;
        until("a lot serves a request", async || {
            requests += 1;
            let mut check = pin!(self.limiter.check(limit, KEY));
            let Some(decision) = (&mut check).now_or_never() else {
                assert!(check.await.is_admitted());
                return false;
            };
            assert!(decision.is_admitted());
            // The backend's thread may have been quick enough to pass for a lot, which a peek leaves out.
            self.kind == Kind::Memory || self.counted(limit).await > self.used(limit).await
        })
        .await;
        requests
    }

    /// What the backend counts, with the lots and what is held back.
    async fn counted(&self, limit: &Limit) -> u64 {
        self.limiter.usage(limit, KEY).await.unwrap().used() + self.held_back(limit)
    }

    async fn counted_after_flush(&self, limit: &Limit) -> u64 {
        self.limiter.flush().await.unwrap();
        self.limiter.usage(limit, KEY).await.unwrap().used()
    }

    fn held_back(&self, limit: &Limit) -> u64 {
        let is_bucket = limit.quota().algorithm() == tower_quota::Algorithm::TokenBucket;
        if is_bucket && self.kind != Kind::Memory { limit.quota().limit() / 10 } else { 0 }
    }

    /// Takes all that there is at this instant, in small costs from the lots and then in large ones.
    async fn drain(&self, limit: &Limit) -> u64 {
        let mut taken = self.admitted(limit, 60).await as u64;
        self.limiter.flush().await.unwrap();
        for cost in (0..11).rev().map(|power| 1 << power) {
            taken += cost * u64::from(self.ask(limit, cost).await.is_admitted());
            self.limiter.flush().await.unwrap();
        }
        taken
    }
}

on_every_backend! {
    async fn a_flush_gives_back_what_is_left_of_a_lot(rig) {
        for text in WINDOWS.into_iter().chain(["1000/s"]) {
            let limit = limit(text).prefetch(LIFETIME);
            let spent = rig.until_served_at_once(&limit).await;
            let decision = rig.ask(&limit, 1).await;
            assert_eq!(decision.outcomes()[0].quota(), limit.quota());
            let remaining = decision.remaining().unwrap() + rig.held_back(&limit);
            assert!((999 - spent..1_000).contains(&remaining), "{text}: {remaining}");
            assert_eq!(rig.counted_after_flush(&limit).await, spent + 1, "{text}");
        }
    }

    async fn a_lot_goes_back_by_itself_after_its_lifetime(rig) {
        let limit = limit("1000/month").prefetch(LIFETIME);
        let spent = rig.until_served_at_once(&limit).await;
        rig.at(0.1);
        until("only what was spent counts", async || rig.counted(&limit).await == spent).await;
    }

    async fn a_bucket_that_refills_under_a_lot_gives_no_more_than_its_burst(rig) {
        let limit = limit("1000/s").prefetch(LIFETIME);
        rig.until_served_at_once(&limit).await;
        let taken = rig.at(0.09).drain(&limit).await;
        assert!((900..=1_000).contains(&taken), "{taken}");
    }

    async fn a_lot_ends_with_its_window(rig) {
        let limit = limit("1000/s aligned-window").prefetch(LIFETIME);
        rig.at(0.98).until_served_at_once(&limit).await;
        assert_eq!(rig.at(1.0).drain(&limit).await, 1_000);
    }

    async fn replicas_that_race_get_one_quota_between_them(rig) {
        let (directory, clock) = (tempfile::tempdir().unwrap(), Some(rig.clock.clone()));
        let replica = || match rig.kind {
            Kind::Memory => rig.limiter.clone(),
            kind => kind.replica("lots", &directory.path().join("counters"), clock.clone()).build(),
        };
        let replicas = [replica(), replica(), replica()];
        for text in WINDOWS {
            let (plain, prefetching) = (limit(text), limit(text).prefetch(LIFETIME));
            let caller = async |number: usize| {
                let limit = if number % 3 == 2 { &plain } else { &prefetching };
                let (cost, mut taken) = (1 + number as u64 % 4, 0);
                let charge = || [Charge::new(limit, KEY).cost(cost)];
                while replicas[number % 3].check_all(charge()).await.is_admitted() {
                    taken += cost;
                    tokio::task::yield_now().await;
                }
                taken
            };
            let taken: u64 = join_all((0..24).map(caller)).await.into_iter().sum();
            for replica in &replicas {
                replica.flush().await.unwrap();
            }
            assert!(taken <= 1_000, "{text}: {taken}");
            assert_eq!(replicas[2].usage(&plain, KEY).await.unwrap().used(), taken, "{text}");
        }
    }

    async fn a_request_that_another_limit_refuses_takes_nothing_from_a_lot(rig) {
        let (large, small) = (limit("1000/month").prefetch(LIFETIME), named("small", "2/month"));
        let spent = rig.until_served_at_once(&large).await;
        for (request, fits) in [true, true, false, false].into_iter().enumerate() {
            let mut charges = [Charge::new(&large, KEY), Charge::new(&small, KEY)];
            charges.rotate_left(request % 2);
            let decision = rig.limiter.check_all(charges).await;
            assert_eq!(decision.is_admitted(), fits);
            assert_eq!(decision.outcomes()[request % 2].name(), large.name());
            assert!(!decision.outcomes()[request % 2].is_denied());
        }
        assert_eq!(rig.counted_after_flush(&large).await, spent + 2);
    }

    async fn a_receipt_from_a_lot_settles_while_the_lot_lives_and_afterwards(rig) {
        let limit = limit("1000/month").prefetch(LIFETIME);
        let spent = rig.until_served_at_once(&limit).await;
        let late = rig.reserve(&limit, 3).await;
        rig.reserve(&limit, 2).await.cancel().await.unwrap();
        rig.reserve(&limit, 2).await.settle(4).await.unwrap();
        rig.reserve(&limit, 2).await.settle(300).await.unwrap();
        assert_eq!(rig.counted_after_flush(&limit).await, spent + 307);
        late.settle(1).await.unwrap();
        assert_eq!(rig.counted(&limit).await, spent + 305);
    }

    async fn what_shuts_a_key_on_this_replica_ends_its_lots_at_once(rig) {
        let made = |name| named(name, "1000/month").prefetch(LIFETIME);
        let [paused, charged, settled, lowered] = ["paused", "charged", "settled", "lowered"].map(made);
        for limit in [&paused, &charged, &settled, &lowered] {
            rig.until_served_at_once(limit).await;
        }
        rig.limiter.pause(&paused, KEY, LIFETIME).await.unwrap();
        rig.limiter.charge(&charged, KEY, 2_000).await;
        rig.reserve(&settled, 1).await.settle(2_000).await.unwrap();
        for limit in [&paused, &charged, &settled, &lowered.with_quota(quota("1/month"))] {
            assert!(!rig.ask(limit, 1).await.is_admitted(), "{}", limit.name());
        }
    }

    async fn a_lot_in_hand_gives_way_to_new_settings_at_once(rig) {
        let limit = limit("1000/month").prefetch(LIFETIME);
        let spent = rig.until_served_at_once(&limit).await;
        let under = async |settings: Settings| {
            rig.limiter.apply(&settings).unwrap();
            let decision = rig.ask(&limit, 1).await;
            (decision.is_admitted(), decision.outcomes().first().map(|it| it.is_shadow()))
        };
        let lowered = || Settings::default().quota("limit", quota("1/month"));
        assert_eq!(under(lowered()).await, (false, Some(false)));
        assert_eq!(under(lowered().mode("limit", Mode::Shadow)).await, (true, Some(true)));
        let banned = Settings::default().override_key("limit", KEY, quota("0/month"), None);
        assert_eq!(under(banned).await, (false, Some(false)));
        assert_eq!(under(Settings::default().mode("limit", Mode::Off)).await, (true, None));
        assert_eq!(under(Settings::default().mode("limit", Mode::Shadow)).await, (true, Some(true)));
        assert_eq!(under(Settings::default()).await, (true, Some(false)));
        assert_eq!(rig.counted_after_flush(&limit).await, spent + 2);
    }

    async fn a_lot_ends_with_its_override_and_its_refund_spoils_no_forgiveness(rig) {
        let limit = limit("1000/day sliding-window").prefetch(LIFETIME);
        let (raised, until) = (quota("100000/day sliding-window"), rig.start + LIFETIME / 2);
        rig.limiter.apply(&Settings::default().override_key("limit", KEY, raised, Some(until))).unwrap();
        rig.spend(&limit, 50_000).await;
        rig.until_served_at_once(&limit).await;
        assert!(!rig.at(0.05).ask(&limit, 1).await.is_admitted());
        rig.limiter.flush().await.unwrap();
        assert!(rig.at(2.0).wait(&limit, 1).await < seconds(86_400.0 + 87.0));
    }

    async fn a_reset_on_this_replica_leaves_one_quota(rig) {
        let limit = limit("1000/month").prefetch(LIFETIME);
        rig.until_served_at_once(&limit).await;
        rig.limiter.reset(&limit, KEY).await.unwrap();
        assert_eq!(rig.drain(&limit).await, 1_000);
    }
}
