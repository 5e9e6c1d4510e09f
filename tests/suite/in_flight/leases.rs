use std::time::{Duration, Instant};

use bytes::Buf;
use futures_util::future::join_all;
use tower_quota::{Charge, Limiter, ManualClock};

use crate::support::{Example, PATIENCE, Server, limit, patient, seconds, until};

const KEY: &str = "ada";

async fn used(limiter: &Limiter) -> Option<u64> {
    limiter.usage(&limit("1 in flight"), KEY).await.ok().map(|usage| usage.used())
}

#[tokio::test]
async fn a_request_that_runs_for_five_leases_keeps_its_slot() {
    // The test moves Redis's time, and waits for each renewal, so a busy machine cannot miss one.
    let (redis, clock, slots) = (Server::start(), ManualClock::new(), limit("1 in flight"));
    let replica = || patient(redis.backend().lease(seconds(0.1)).clock(clock.clone()));
    let (holder, other) = (replica().await, replica().await);
    let hold = holder.hold(&slots, KEY).await.unwrap();
    let key = redis.keys().into_iter().find(|key| key.contains("in-flight")).unwrap();
    let value = || redis.get::<Vec<u8>>(&format!("GET {key}"));
    let id = value()[20..28].to_vec();
    let stored = || value()[20..].chunks(41).find(|entry| entry.starts_with(&id)).map(Vec::from);
    for _ in 0..6 {
        let before = stored();
        clock.advance(seconds(0.09));
        assert!(other.hold(&slots, KEY).await.is_err());
        until("it is renewed", async || stored() != before).await;
    }
    drop(hold);
    holder.flush().await.unwrap();
    assert!(other.hold(&slots, KEY).await.is_ok());
}

#[tokio::test]
async fn a_slot_whose_answer_lies_unread_is_renewed() {
    let (redis, clock, slots) = (Server::start(), ManualClock::new(), limit("1 in flight"));
    let holder = patient(redis.backend().lease(seconds(0.1)).clock(clock.clone())).await;
    let mut unread = Box::pin(holder.hold(&slots, KEY));
    assert!(futures_util::FutureExt::now_or_never(&mut unread).is_none());
    let key = || redis.keys().into_iter().find(|key| key.contains("in-flight"));
    until("it is taken", async || key().is_some()).await;
    let stored = || redis.get::<Vec<u8>>(&format!("GET {}", key().unwrap()));
    let before = stored();
    clock.advance(seconds(0.09));
    until("it is renewed", async || stored() != before).await;
}

#[tokio::test]
async fn a_silent_holder_is_forgotten_exactly_at_its_leases_end_and_counts_again_later() {
    let (redis, clock, slots) = (Server::start(), ManualClock::new(), limit("1 in flight"));
    let replica = || patient(redis.backend().lease(seconds(3_600.0)).clock(clock.clone()));
    let (silent, other) = (replica().await, replica().await);
    let _first = silent.hold(&slots, KEY).await.unwrap();
    for step in [1_800.0, 1_799.999_999] {
        clock.advance(seconds(step));
        assert!(other.hold(&slots, KEY).await.is_err());
    }
    clock.advance(Duration::from_micros(1));
    let _second = other.hold(&slots, KEY).await.unwrap();
    assert_eq!(used(&silent).await, Some(2));
}

#[tokio::test]
async fn a_killed_replicas_slot_comes_back_while_others_keep_knocking() {
    let redis = Server::start();
    let flags = format!("--quota 1-in-flight --lease 1s --redis {}", redis.url());
    let (doomed, other) = (Example::playground(&flags), Example::playground(&flags));
    let _stream = super::layer::open_stream(&doomed).await;
    until("it is refused", async || other.get("/", &[]).await.status == 429).await;
    drop(doomed);
    until("it is admitted", async || {
        let keys = redis.keys().into_iter().filter(|key| key.contains("in-flight"));
        keys.for_each(|key| assert!(redis.get::<i64>(&format!("PTTL {key}")) <= 1_001));
        other.get("/", &[]).await.status == 200
    })
    .await;
}

#[tokio::test]
async fn holds_count_again_after_redis_restarts_empty() {
    let (mut redis, slots) = (Server::start(), limit("3 in flight"));
    let holder = patient(redis.backend().lease(seconds(1.0))).await;
    let holds = join_all((0..3).map(|_| holder.hold(&slots, KEY))).await;
    redis.kill();
    redis.restart();
    let other = patient(redis.backend()).await;
    until("they count again", async || used(&other).await == Some(3)).await;
    drop(holds);
    until("they are released", async || used(&other).await == Some(0)).await;
}

#[tokio::test]
async fn a_reset_on_one_replica_frees_the_slots_of_another() {
    let (redis, slots) = (Server::start(), limit("1 in flight"));
    let (one, other) = (patient(redis.backend()).await, patient(redis.backend()).await);
    let old = one.hold(&slots, KEY).await.unwrap();
    other.reset(&slots, KEY).await.unwrap();
    let _new = one.hold(&slots, KEY).await.unwrap();
    drop(old);
    one.flush().await.unwrap();
    assert_eq!(used(&other).await, Some(1));
}

#[tokio::test]
async fn only_the_first_in_a_queue_asks_whether_another_replica_has_released() {
    let (redis, slots) = (Server::start(), limit("1 in flight"));
    let (holder, other) = (patient(redis.backend()).await, patient(redis.backend()).await);
    let hold = holder.hold(&slots, KEY).await.unwrap();
    let turn = async || other.acquire([Charge::new(&slots, KEY)], PATIENCE).await.is_ok();
    let release = async {
        until("all wait", async || other.health().waiters() == 50).await;
        tokio::time::sleep(seconds(0.1)).await;
        let (before, started) = (redis.calls("evalsha"), Instant::now());
        tokio::time::sleep(seconds(0.2)).await;
        let calls = redis.calls("evalsha") - before;
        assert!(u128::from(calls) <= 5 + started.elapsed().as_millis() / 10, "{calls}");
        drop(hold);
    };
    let (turns, ()) = tokio::join!(join_all((0..50).map(|_| turn())), release);
    assert_eq!(turns, [true; 50]);
}

#[tokio::test]
async fn the_stored_value_and_its_commands_are_as_documented() {
    let (redis, clock, slots) = (Server::start(), ManualClock::new(), limit("9 in flight"));
    redis.run("ACL SETUSER limiter on >secret ~quota:* +evalsha +eval +time +mget +psetex +unlink");
    let backend = redis.backend().username("limiter").password("secret");
    let limiter = patient(backend.lease(seconds(3_600.0)).clock(clock.clone())).await;
    let hold = |cost| limiter.reserve([Charge::new(&slots, KEY).cost(cost)]);

    let (kept, dropped) = (hold(3).await.unwrap(), hold(4).await.unwrap());
    drop(dropped);
    limiter.flush().await.unwrap();

    let key =
        format!("quota:1:{{{}}}:limit:in-flight:1000000", kept.decision().outcomes()[0].key_id());
    let value: Vec<u8> = redis.get(&format!("GET {key}"));
    let (mut bytes, now) = (&value[..], clock.now().duration_since(std::time::UNIX_EPOCH).unwrap());
    assert_eq!(bytes.get_u32_le(), 0);
    let [written, locked_until, holder, end, epoch, taken, released] =
        [(); 7].map(|()| bytes.get_f64_le());
    let now = now.as_micros() as f64;
    assert_eq!([written, locked_until, end, taken, released], [now, 0.0, now + 3.6e9, 7.0, 4.0]);
    assert!(holder >= 1.0 && epoch >= 1.0 && bytes == [0]);

    drop(kept);
    limiter.flush().await.unwrap();
    assert!(!redis.get::<bool>(&format!("EXISTS {key}")));
}

#[tokio::test]
async fn a_damaged_value_holds_nothing() {
    let (redis, slots) = (Server::start(), limit("1 in flight"));
    let limiter = patient(redis.backend()).await;
    let id = limiter.peek(&slots, KEY).await.outcomes()[0].key_id();
    let key = format!("quota:1:{{{id}}}:limit:in-flight:1000000");
    let after_a_sound_header = [vec![0; 20], vec![0xff; 41]].concat();
    for junk in [b"junk".to_vec(), vec![0xff; 61], after_a_sound_header] {
        redis::cmd("SET").arg(&key).arg(junk).exec(&mut redis.connection().unwrap()).unwrap();
        let hold = limiter.hold(&slots, KEY).await.unwrap();
        assert_eq!(used(&limiter).await, Some(1));
        drop(hold);
        limiter.flush().await.unwrap();
    }
}

#[test]
fn a_lease_outside_its_range_is_refused() {
    for lease in [Duration::from_millis(99), Duration::MAX] {
        let backend = tower_quota::RedisBackend::builder("redis://127.0.0.1").lease(lease);
        assert!(backend.connect_lazy().unwrap_err().to_string().contains("invalid lease"));
    }
}
