//! The simulation's scripts, played in real time on real servers that lose calls and go silent. The
//! Lua and the SQL then meet the checker that the stores' code does.

#![allow(dead_code, reason = "the simulation uses the rest")]

#[path = "../simulation/caller.rs"]
mod caller;
#[path = "../simulation/gate.rs"]
mod gate;
#[path = "../simulation/history/mod.rs"]
mod history;
#[path = "../simulation/recorder.rs"]
mod recorder;
#[path = "../simulation/replica.rs"]
mod replica;
#[path = "../simulation/script.rs"]
mod script;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use history::{Algorithm, Backend, Counter, Ending, Fault, FaultKind, History, LEDGER, Micros};
use history::{Property, SECOND, Span, Verb};
use recorder::{record, sleep_until};
use replica::Replica;
use script::{Conduct, Script};
use tower_quota::{self as api, Decision, Limiter, Outcome, PostgresBackend, RedisBackend};

use crate::support::{Port, Postgres, Relay, Server, postgres_url, until};

/// No script may keep a test for longer than this after its last call.
const LONGEST: Micros = 2 * SECOND;

fn since_epoch(time: SystemTime) -> Micros {
    time.duration_since(UNIX_EPOCH).unwrap().as_micros() as Micros
}

fn decided_at(decision: &Decision, _: &Outcome) -> Micros {
    since_epoch(decision.time()).saturating_sub(record(|it| it.setup.start).unwrap())
}

/// Keeps the script's calls and limits, and leaves out what only virtual time can do.
fn for_real_servers(Script { mut setup, mut steps }: Script) -> Script {
    // A busy machine can delay any call, so the checker is told that trouble never stops.
    let span = Span::new(0, Micros::MAX);
    setup.faults =
        vec![Fault { kind: FaultKind::Flaky { one_in: 1 }, span, replica: None, partition: None }];
    (setup.backend, setup.has_lambda, setup.lease) = (Backend::Serial, false, 3_600 * SECOND);
    setup.limits.iter_mut().for_each(|limit| limit.rule_wait = limit.rule_wait.min(LONGEST));
    steps.retain(|step| step.verb != Verb::CheckSync);
    for step in &mut steps {
        step.lasts = step.lasts.min(LONGEST / 4);
        step.costs.iter_mut().for_each(|cost| cost.max_wait = cost.max_wait.min(LONGEST));
        if matches!(step.conduct, Conduct::Neglects(span) if span.to > LONGEST) {
            step.conduct = Conduct::Awaits;
        }
    }
    Script { setup, steps }
}

async fn play(seed: u64, is_on_redis: bool) -> History {
    let Script { mut setup, steps } = for_real_servers(Script::new(seed));
    let server = if is_on_redis { &Server::shared().port } else { &Postgres::shared().port };
    let (relay, prefix) = (Relay::start(Port::free(), server.number), format!("history-{seed}"));
    macro_rules! limiter {
        ($builder:expr) => {{
            let builder = $builder.prefix(&prefix).lease(Duration::from_micros(setup.lease));
            Limiter::builder(builder.connect_lazy().unwrap())
        }};
    }
    let replica = |_| {
        let limiter = match is_on_redis {
            true => limiter!(RedisBackend::builder(relay.port.url())),
            false => limiter!(PostgresBackend::builder(postgres_url(&relay.port))),
        };
        Replica::new(&setup, limiter, Default::default())
    };
    let replicas: Vec<_> = (0..setup.replicas).map(replica).collect();
    relay.set_round_trip(Duration::from_micros(setup.round_trip));
    setup.start = since_epoch(SystemTime::now());
    recorder::begin(History::new(setup.clone()));

    let last_call = steps.last().map_or(0, |step| step.at);
    let break_things = async {
        for third in 1..3 {
            sleep_until(last_call * third / 3).await;
            relay.cut_next_script_reply();
        }
        if seed.is_multiple_of(2) {
            relay.silence_open_connections();
        }
    };
    tokio::join!(caller::play(steps, &replicas, |_, _| ()), break_things);

    for replica in &replicas {
        until("all has been flushed", async || replica.limiter.flush().await.is_ok()).await;
    }
    let ledger = &replica::limits(&setup)[LEDGER][0];
    for key in 0..setup.limits[LEDGER].keys {
        until("the ledger is read", async || {
            let Ok(usage) = replicas[0].limiter.usage(ledger, key).await else { return false };
            record(|it| it.used_at_end.push((Counter { limit: LEDGER, key }, usage.used())))
                .is_some()
        })
        .await;
    }
    let mut history = recorder::end();
    for (recorded, replica) in history.replicas.iter_mut().zip(&replicas) {
        let health = replica.limiter.health();
        (recorded.lost_settlements, recorded.waiters_left) =
            (health.lost_settlements(), health.waiters());
    }
    // The public API gives one time for a decision, which is no use where two clocks shared in it.
    for call in
        history.calls.iter_mut().filter(|call| call.answers.iter().any(|it| it.is_by_policy))
    {
        let is_timed = |cost: &history::Cost| {
            setup.limits[cost.counter.limit].algorithm != Algorithm::InFlight
        };
        call.costs
            .iter()
            .zip(&mut call.answers)
            .for_each(|(cost, answer)| answer.fits &= !is_timed(cost));
    }
    history
}

/// Each seed has a thread, since a thread records one history.
fn check(is_on_redis: bool) {
    let run = move |seed| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let history = runtime.block_on(play(seed, is_on_redis));
        let kept = [
            Property::NeverTooMany,
            Property::BooksBalance,
            Property::ChargesLand,
            Property::AllGoesQuiet,
        ];
        let violation =
            history.untimed_violations().into_iter().find(|it| kept.contains(&it.property));
        assert!(violation.is_none(), "seed {seed}: {}", history.describe(&violation.unwrap()));
        let by_backend = |call: &&history::Call| call.answers.iter().all(|it| !it.is_by_policy);
        history
            .calls
            .iter()
            .filter(by_backend)
            .filter(|it| it.ending == Some(Ending::Admitted))
            .count()
    };
    let runs: Vec<_> = (0..8).map(|seed| std::thread::spawn(move || run(seed))).collect();
    let admitted: usize = runs.into_iter().map(|run| run.join().unwrap()).sum();
    assert!(admitted > 0, "the backend decided nothing");
}

#[test]
fn redis_never_admits_too_many_and_its_books_balance() {
    check(true);
}

#[test]
fn postgres_never_admits_too_many_and_its_books_balance() {
    check(false);
}
