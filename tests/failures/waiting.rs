//! Waiting on real servers, far away, failing and overloaded. The simulation checks how long it takes.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::JoinSet;
use tower_quota::{Admission, Charge, Denial, Limit, Limiter, ManualClock};
use tower_quota::{PostgresBackend, RedisBackend};

use crate::load::Distant;
use crate::support::{
    PATIENCE, Port, Postgres, Relay, Server, limit, postgres_url, seconds, until,
};

/// So far that taking one round trip for each waiter would outlast the tests' patience.
const FAR: Duration = Duration::from_millis(200);
const CROWD: usize = 200;

#[derive(Clone, Copy)]
enum On {
    Redis,
    Postgres,
}

/// Two replicas of a backend with a prefix of its own. Only `far` goes through the relay.
struct Replicas {
    far: Limiter,
    near: Limiter,
    relay: Relay,
    clock: ManualClock,
}

type Waiters = JoinSet<Result<Admission, Denial>>;

impl Replicas {
    async fn new(on: On, queue_length: usize) -> Self {
        let port = match on {
            On::Redis => &Server::shared().port,
            On::Postgres => &Postgres::shared().port,
        };
        let (relay, clock) = (Relay::start(Port::free(), port.number), ManualClock::new());
        let prefix = format!("waiting-{}", fastrand::u64(..));
        macro_rules! connect {
            ($builder:expr, $queue_length:expr) => {{
                let builder =
                    $builder.prefix(&prefix).clock(clock.clone()).queue_length($queue_length);
                Limiter::new(
                    builder.deadline(PATIENCE).lease(seconds(86_400.0)).connect().await.unwrap(),
                )
            }};
        }
        let connect = async |port: &Port, queue_length| match on {
            On::Redis => connect!(RedisBackend::builder(port.url()), queue_length),
            On::Postgres => connect!(PostgresBackend::builder(postgres_url(port)), queue_length),
        };
        Self {
            far: connect(&relay.port, queue_length).await,
            near: connect(port, 8_192).await,
            relay,
            clock,
        }
    }

    async fn queue(
        &self,
        limit: &Limit,
        keys: impl Iterator<Item = usize>,
        max_wait: f64,
    ) -> Waiters {
        let mut waiters = JoinSet::new();
        for key in keys {
            let (limiter, charge) = (self.far.clone(), Charge::new(limit, key));
            waiters.spawn(async move { limiter.acquire([charge], seconds(max_wait)).await });
        }
        until("all wait", async || self.far.health().waiters() == waiters.len()).await;
        waiters
    }

    /// Moves the clock a little at a time, for polls and back-offs, until `count` have ended.
    async fn run_until_ended(
        &self,
        waiters: &mut Waiters,
        count: usize,
    ) -> Vec<Result<Admission, Denial>> {
        let mut ended = Vec::new();
        until("they have ended", async || {
            self.clock.advance(seconds(0.1));
            ended.extend(std::iter::from_fn(|| waiters.try_join_next()).map(Result::unwrap));
            ended.len() >= count
        })
        .await;
        ended
    }
}

async fn all(waiters: Waiters) -> Vec<Result<Admission, Denial>> {
    tokio::time::timeout(PATIENCE, waiters.join_all()).await.expect("they go one at a time")
}

fn is_admitted_by_the_backend(result: &Result<Admission, Denial>) -> bool {
    result.as_ref().is_ok_and(|admission| !admission.decision().is_fallback())
}

async fn on_both<F: Future>(queue_length: usize, case: impl Fn(Replicas) -> F) {
    join_all(
        [On::Redis, On::Postgres].map(async |on| case(Replicas::new(on, queue_length).await).await),
    )
    .await;
}

#[tokio::test]
async fn waiters_that_have_room_ask_together() {
    for text in ["1000/s", "1000/s aligned-window", "1000/s sliding-log"] {
        on_both(8_192, async |replicas| {
            let rate = limit(text);
            replicas.near.charge(&rate, 0_usize, 1_000).await;
            let waiters = replicas.queue(&rate, [0; CROWD].into_iter(), 60.0).await;
            replicas.relay.set_round_trip(FAR);
            replicas.clock.advance(seconds(1.0));
            assert!(all(waiters).await.iter().all(is_admitted_by_the_backend), "{text}");
        })
        .await;
    }
}

#[tokio::test]
async fn slots_that_come_free_together_are_taken_together() {
    for is_released_nearby in [false, true] {
        on_both(8_192, async |replicas| {
            let slots = limit(&format!("{CROWD} in flight"));
            let holder = if is_released_nearby { &replicas.near } else { &replicas.far };
            let held =
                holder.reserve([Charge::new(&slots, 0_usize).cost(CROWD as u64)]).await.unwrap();
            let mut waiters = replicas.queue(&slots, [0; CROWD].into_iter(), 3_600.0).await;
            replicas.relay.set_round_trip(FAR);
            drop(held);
            assert!(
                replicas
                    .run_until_ended(&mut waiters, CROWD)
                    .await
                    .iter()
                    .all(is_admitted_by_the_backend)
            );
        })
        .await;
    }
}

#[tokio::test]
async fn a_longest_wait_holds_while_the_first_waits_for_its_answer() {
    on_both(8_192, async |replicas| {
        let slots = limit("1 in flight");
        let _held = replicas.near.hold(&slots, 0_usize).await.unwrap();
        let _first = replicas.queue(&slots, [0].into_iter(), 60.0).await;
        let mut hasty =
            Box::pin(replicas.far.acquire([Charge::new(&slots, 0_usize)], seconds(0.5)));
        // The backend answers in order, so after these it has answered the waiter too.
        for _ in 0..3 {
            tokio::select! {
                biased;
                _ = &mut hasty => panic!("it did not wait"),
                usage = replicas.far.usage(&slots, 0_usize) => drop(usage.unwrap()),
            }
        }
        replicas.relay.set_round_trip(2 * PATIENCE);
        replicas.clock.advance(seconds(0.5));
        let denial = tokio::time::timeout(PATIENCE / 2, hasty).await.unwrap().unwrap_err();
        assert!(!denial.decision().is_fallback());
    })
    .await;
}

#[tokio::test]
async fn a_waiter_outlasts_calls_that_fail() {
    let (redis, slots) = (Distant::at(Duration::ZERO), limit("1 in flight"));
    let holder = crate::support::patient(redis.server.backend()).await;
    let waiting = Limiter::new(redis.backend().deadline(PATIENCE).connect().await.unwrap());
    let held = holder.hold(&slots, 0).await.unwrap();
    let cut_calls = async {
        // More than would open the breaker, were there no answers between them.
        for _ in 0..5 {
            let calls = redis.server.calls("evalsha");
            until("it has asked", async || redis.server.calls("evalsha") >= calls + 5).await;
            redis.relay.cut_next_script_reply();
        }
        assert_eq!(waiting.health().waiters(), 1);
        drop(held);
    };
    let (waited, ()) = tokio::join!(waiting.acquire([Charge::new(&slots, 0)], PATIENCE), cut_calls);
    assert!(is_admitted_by_the_backend(&waited));
}

#[tokio::test]
async fn waiters_that_are_shed_do_not_pass_slots_that_are_held() {
    on_both(10, async |replicas| {
        let slots = limit("1 in flight");
        let _held = join_all((0..CROWD).map(|key| replicas.near.hold(&slots, key))).await;
        let mut waiters = replicas.queue(&slots, 0..CROWD, 3_600.0).await;
        assert!(replicas.far.health().waiters() == CROWD && waiters.try_join_next().is_none());
        for _ in 0..100 {
            replicas.clock.advance(seconds(1.0));
            tokio::task::yield_now().await;
            drop(replicas.far.usage(&slots, 0_usize).await);
        }
        assert!(waiters.try_join_next().is_none(), "one was admitted, or refused early");
    })
    .await;
}

#[tokio::test]
async fn keys_that_wake_at_one_instant_each_get_one_from_a_window() {
    on_both(50, async |replicas| {
        let hourly = limit("1/h aligned-window");
        replicas.near.check_each((0..CROWD).map(|key| Charge::new(&hourly, key))).await;
        let mut waiters = replicas.queue(&hourly, (0..CROWD).chain(0..CROWD), 86_400.0).await;
        for _ in 0..2 {
            replicas.clock.advance(seconds(3_600.0));
            let ended = replicas.run_until_ended(&mut waiters, CROWD).await;
            assert!(ended.len() == CROWD && ended.iter().all(is_admitted_by_the_backend));
        }
    })
    .await;
}
