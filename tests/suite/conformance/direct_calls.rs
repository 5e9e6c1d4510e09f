use tower_quota::Charge;

use super::{KEY, Kind, each_algorithm};
use crate::support::{limit, named, seconds};

on_every_backend! {
    async fn a_peek_charges_nothing_and_starts_no_lockout(rig) {
        let limit = limit("1/60s").lockout(seconds(600.0));
        assert!(rig.limiter.peek(&limit, KEY).await.is_admitted());
        rig.spend(&limit, 1).await;
        assert_eq!(rig.limiter.peek(&limit, KEY).await.retry_after(), Some(seconds(60.0)));
        rig.at(60.0).spend(&limit, 1).await;
    }

    async fn a_reset_lifts_a_lockout(rig) {
        for limit in each_algorithm("1/60s").map(|limit| limit.lockout(seconds(600.0))) {
            assert_eq!(rig.admitted(&limit, 3).await, 1);
            assert_eq!(rig.ask(&limit, 1).await.outcomes()[0].locked_for(), Some(seconds(600.0)));
            rig.limiter.reset(&limit, KEY).await.unwrap();
            rig.spend(&limit, 1).await;
        }
    }

    async fn name_algorithm_period_and_key_each_make_a_counter(rig) {
        for limit in each_algorithm("1/60s").chain([named("other", "1/60s"), limit("1/61s")]) {
            assert_eq!(rig.admitted(&limit, 2).await, 1);
            assert!(rig.limiter.check(&limit, "another key").await.is_admitted());
        }
    }

    async fn charges_to_one_counter_must_fit_together(rig) {
        for limit in each_algorithm("10/60s") {
            let twice = |cost| [Charge::new(&limit, KEY).cost(cost), Charge::new(&limit, KEY).cost(cost)];
            assert!(!rig.limiter.check_all(twice(6)).await.is_admitted());
            assert_eq!(rig.limiter.check_all(twice(4)).await.remaining(), Some(2));
        }
    }

    async fn independent_checks_answer_in_order(rig) {
        let limit = limit("3/60s");
        let charges = (0..10_000_u64).map(|key| Charge::new(&limit, key).cost(key % 5));
        let decisions = rig.limiter.check_each(charges).await;
        assert_eq!(decisions.len(), 10_000);
        assert!((0..).zip(decisions).all(|(key, decision)| decision.is_admitted() == (key % 5 <= 3)));
    }

    async fn a_call_holds_from_none_to_sixty_four_charges(rig) {
        let limit = limit("1/60s");
        let call = async |charges| rig.limiter.check_all((0..charges).map(|key| Charge::new(&limit, key))).await;
        let too_many = call(65).await;
        assert_eq!((too_many.is_admitted(), too_many.retry_after()), (false, None));
        assert!(call(64).await.is_admitted());
        assert!(call(0).await.is_admitted());
    }

    async fn any_bytes_can_be_a_key(rig) {
        let limit = limit("1/60s");
        for key in [&b""[..], b"{}", b"\r\nFLUSHALL\r\n", &[0xff; 254], &[0xff; 255], &[0xff; 100_000]] {
            assert!(rig.limiter.check(&limit, key).await.is_admitted());
            assert!(!rig.limiter.check(&limit, key).await.is_admitted());
        }
    }

    async fn only_the_memory_backend_checks_synchronously(rig) {
        let result = rig.limiter.check_sync(&limit("1/60s"), KEY);
        assert_eq!(result.is_ok(), rig.kind == Kind::Memory);
    }
}

/// Threads, tasks and (on a remote backend) replicas race for one quota.
#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn concurrent_requests_get_exactly_the_quota() {
    let directory = tempfile::tempdir().unwrap();
    for kind in [Kind::Memory, Kind::Redis, Kind::Cluster, Kind::Postgres, Kind::Sqlite] {
        let (clock, file) = (tower_quota::ManualClock::new(), directory.path().join("race"));
        let replica = |_| kind.replica("race", &file, Some(clock.clone())).build();
        let replicas: Vec<_> = (0..if kind == Kind::Memory { 1 } else { 3 }).map(replica).collect();
        for limit in each_algorithm("100/60s") {
            let wide = named("wide", "1000000/60s");
            let requests = replicas.iter().cycle().take(200).enumerate().map(|(index, limiter)| {
                let mut charges = [Charge::new(&limit, KEY), Charge::new(&wide, KEY)];
                charges.rotate_left(index % 2);
                let limiter = limiter.clone();
                tokio::spawn(async move { limiter.check_all(charges).await.is_admitted() })
            });
            let verdicts = futures_util::future::try_join_all(requests).await.unwrap();
            assert_eq!(
                verdicts.iter().filter(|&&admitted| admitted).count(),
                100,
                "{kind:?} {limit:?}"
            );
        }
    }
}
