//! Runs a script's replicas and backend on one thread, in virtual time.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Once};
use std::{fmt, time::Duration};

use futures_util::FutureExt;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::{filter::LevelFilter, prelude::*};

use super::caller;
use super::gate::Gate;
use super::history::{Algorithm, Backend, Cost, Counter, FaultKind, History, LEDGER, Micros};
use super::history::{Reading, SECOND, Setup, Span};
use super::recorder::{self, now, record, sleep_until};
use super::replica::Replica;
use super::script::Script;
use super::server::{FakeDriver, Partition, Server};
use crate::backend::remote::{Pipeline, RemoteCounters, Settings};
use crate::backend::{Built, Counters, IntoCounters};
use crate::clock::{Clock, SimulatedClock};
use crate::counter::Check;
use crate::{Limiter, LimiterBuilder, MemoryBackend};

/// Longer than any fault, and than a call that has been given up is kept.
const DYING_DOWN: Micros = 15 * SECOND;

pub(super) fn run_script(script: Script) -> History {
    static LISTEN: Once = Once::new();
    LISTEN.call_once(|| tracing_subscriber::registry().with(Log).with(LevelFilter::INFO).init());
    fastrand::seed(script.setup.start);
    in_virtual_time(play(script));
    let mut history = recorder::end();
    history.follow_settings();
    history
}

pub(super) fn in_virtual_time(run: impl Future<Output = ()>) {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(run);
}

/// Starts the backend, and has `make` finish each replica.
pub(super) fn start<T>(
    setup: &Setup,
    make: impl Fn(usize, LimiterBuilder, Gate) -> T,
) -> (Arc<Server>, Vec<T>) {
    let stepped = setup.clone();
    let clock =
        Clock::from(SimulatedClock::new(setup.start, move |elapsed| stepped.stepped_by(elapsed)));
    let (server, partitions) = Server::start(setup);
    let replica = |number| {
        let gate = Gate::default();
        let freezes =
            setup.faults.iter().filter(|it| it.kind == FaultKind::Frozen && it.strikes(number));
        freezes.for_each(|fault| gate.close_during(fault.span));
        let connect = match setup.backend {
            Backend::Memory => {
                |_: Connection<'_>, clock| Limiter::builder(MemoryBackend::new().clock(clock))
            }
            Backend::Serial => connect::<true>,
            Backend::Pipelined { .. } => connect::<false>,
        };
        let connection = Connection {
            setup,
            replica: number,
            server: &server,
            partitions: &partitions,
            gate: &gate,
        };
        make(number, connect(connection, clock.clone()), gate)
    };
    let replicas = (0..setup.replicas).map(replica).collect();
    (server, replicas)
}

async fn play(Script { setup, steps }: Script) {
    recorder::begin(History::new(setup.clone()));
    let replica = |number, limiter, gate| Replica::new(&setup.of_replica(number), limiter, gate);
    let (server, replicas) = start(&setup, replica);
    let is_in_memory = setup.backend == Backend::Memory;
    caller::play(steps, &replicas, if is_in_memory { read_memory } else { |_, _| () }).await;

    // Without a fault or an overload, a flush must be enough.
    if !setup.faults.is_empty() || setup.check_time > 0 {
        sleep_until(now() + DYING_DOWN + setup.lease).await;
    }
    for replica in &replicas {
        drop(replica.limiter.flush().await);
    }
    let read = |counter| match is_in_memory {
        true => reading(&replicas[0], counter),
        false => server.read(counter),
    };
    let used_at_end =
        closing_counters(&setup).map(|counter| (counter, read(counter).used)).collect();
    let healths: Vec<_> = replicas.iter().map(|replica| replica.limiter.health()).collect();
    drop(replicas);
    sleep_until(now() + DYING_DOWN).await;
    record(|history| {
        (history.used_at_end, history.tasks_left) = (used_at_end, server.tasks.load(SeqCst));
        for (replica, health) in history.replicas.iter_mut().zip(healths) {
            (replica.lost_settlements, replica.waiters_left) =
                (health.lost_settlements(), health.waiters());
        }
    });
}

fn closing_counters(setup: &Setup) -> impl Iterator<Item = Counter> {
    let limits = setup.limits.iter().enumerate();
    let limits = limits
        .filter(|(position, limit)| *position == LEDGER || limit.algorithm == Algorithm::InFlight);
    limits.flat_map(|(position, limit)| {
        (0..limit.keys).map(move |key| Counter { limit: position, key })
    })
}

struct Connection<'a> {
    setup: &'a Setup,
    replica: usize,
    server: &'a Arc<Server>,
    partitions: &'a [Partition],
    gate: &'a Gate,
}

struct Simulated(RemoteCounters);

impl crate::Backend for Simulated {}

impl IntoCounters for Simulated {
    fn into_counters(self) -> Built {
        Built(Counters::Remote(self.0))
    }
}

fn connect<const IS_SERIAL: bool>(connection: Connection<'_>, clock: Clock) -> LimiterBuilder {
    let Connection { setup, replica, server, partitions, gate } = connection;
    let settings = Settings {
        deadline: Duration::from_micros(setup.deadline),
        queue_length: setup.queue_length,
        lease: Duration::from_micros(setup.lease),
        supplied_clock: Some(clock),
        ..Settings::default()
    };
    let (server, partitions, gate) = (server.clone(), partitions.to_vec(), gate.clone());
    let driver = FakeDriver::<IS_SERIAL> { replica, server, partitions, settings, gate };
    Limiter::builder(Simulated(RemoteCounters::new(Pipeline::new(driver).unwrap())))
}

fn read_memory(replica: &Replica, costs: &[Cost]) {
    for cost in costs {
        let reading = reading(replica, cost.counter);
        record(|history| history.readings.push(reading));
    }
}

fn reading(replica: &Replica, counter: Counter) -> Reading {
    let limit = replica.limit(&Cost {
        counter,
        plan: 0,
        units: 0,
        max_wait: 0,
        may_overdraw: false,
        is_shadow: None,
    });
    // Not by `usage`, which would read it under the settings.
    let key = counter.key.into();
    let peek = replica.limiter.peek_checks([Check::one_unit(limit, &key)].into_iter().collect());
    let usage = peek.now_or_never().unwrap().outcomes()[0].clone();
    let after = |time: Duration| now() + time.as_micros() as Micros;
    let (whole_at, locked_until) =
        (after(usage.reset_after()), after(usage.locked_for().unwrap_or_default()));
    Reading { counter, at: now(), used: usage.used(), whole_at, locked_until }
}

/// Notes what each replica logs of its backend.
struct Log;

impl<S: Subscriber> Layer<S> for Log {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut text = String::new();
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| text += &format!("{value:?} "));
        let Some((_, name)) = text.split_once("backend#") else { return };
        let (replica, now) = (name[..1].parse::<usize>().unwrap(), now());
        record(|history| {
            let replica = &mut history.replicas[replica];
            replica.warnings += usize::from(*event.metadata().level() == Level::WARN);
            if text.contains("is out of use") {
                replica.out_of_use.push(Span::new(now, Micros::MAX));
            } else if text.contains("decisions are back") {
                replica.out_of_use.last_mut().unwrap().to = now;
            }
        });
    }
}
