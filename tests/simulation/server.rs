//! A shared backend in virtual time. It decides with the stores' own code, and has the set-up's
//! distance, capacity and faults.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::{fmt, time::Duration};

use futures_util::future::BoxFuture;
use tokio::sync::{mpsc, oneshot};

use super::gate::Gate;
use super::history::{Backend, Counter, FaultKind, MS, Micros, Reading, SECOND, Setup, Span};
use super::recorder::{now, record, sleep_until};
use super::replica;
use crate::backend::remote::parts::Sharing;
use crate::backend::remote::{Disconnected, Driver, Failure, Reply, Reporter, Request, Settings};
use crate::backend::store::BatchChecks;
use crate::counter::{Check, OwnedCheck};
use crate::{Error, Key, Limit};

pub(super) struct Server {
    setup: Setup,
    limits: Vec<Limit>,
    /// The position is the number that the history knows a key by.
    keys: Vec<Key>,
    values: Mutex<HashMap<String, Vec<u8>>>,
    /// For each counter that has been written, its stored name and the peek that reads it.
    peeks: Mutex<HashMap<(usize, u32), (String, BatchChecks)>>,
    pub(super) tasks: AtomicUsize,
}

/// A call on its way to a partition.
pub(super) struct Arrival {
    at: Micros,
    requests: Vec<Request>,
    reply_to: oneshot::Sender<Reply>,
}

pub(super) type Partition = mpsc::UnboundedSender<Arrival>;

impl Server {
    pub(super) fn start(setup: &Setup) -> (Arc<Self>, Vec<Partition>) {
        let keys = setup.limits.iter().map(|limit| limit.keys).max().unwrap();
        let server = Arc::new(Self {
            setup: setup.clone(),
            limits: replica::limits(setup).into_iter().map(|plans| plans[0].clone()).collect(),
            keys: (0..keys).map(Key::from).collect(),
            values: Mutex::default(),
            peeks: Mutex::default(),
            tasks: 0.into(),
        });
        let count =
            if let Backend::Pipelined { partitions } = setup.backend { partitions } else { 1 };
        let partitions = (0..count).map(|_| {
            let (partition, arrivals) = mpsc::unbounded_channel();
            tokio::spawn(server.clone().serve(arrivals));
            partition
        });
        let partitions = partitions.collect();
        (server, partitions)
    }

    async fn serve(self: Arc<Self>, mut arrivals: mpsc::UnboundedReceiver<Arrival>) {
        let mut busy_until = 0;
        while let Some(Arrival { at, requests, reply_to }) = arrivals.recv().await {
            let checks: usize = requests.iter().map(Request::len).sum();
            busy_until = busy_until.max(at) + checks as u64 * self.setup.check_time;
            sleep_until(busy_until).await;
            // One by one, so that there is a reading after each write.
            let replies: Vec<_> = requests.iter().map(|request| self.run(request)).collect();
            let has_written = replies.iter().any(|reply| reply.has_written);
            let answers = replies.into_iter().flat_map(|reply| reply.answers).collect();
            drop(reply_to.send(Reply { answers, has_written }));
        }
    }

    fn run(&self, request: &Request) -> Reply {
        let (names, checks) = BatchChecks::new(std::slice::from_ref(request), &Settings::default());
        let mut values = self.values.lock().unwrap();
        let stored: Vec<_> =
            names.iter().map(|it| values.get(it).map_or(&[][..], Vec::as_slice)).collect();
        let (changes, reply) = checks.run(self.wall_time(), &stored);
        values.extend(changes.into_iter().map(|it| (names[it.key_index].clone(), it.value)));
        drop(values);
        for OwnedCheck { limit, key, .. } in request.iter().filter(|_| reply.has_written) {
            let limit = self.limits.iter().position(|it| it.name() == limit.name()).unwrap();
            let reading = self.read(Counter { limit, key: self.number_of(key) as u32 });
            record(|history| history.readings.push(reading));
        }
        reply
    }

    pub(super) fn read(&self, counter: Counter) -> Reading {
        let mut peeks = self.peeks.lock().unwrap();
        let (name, peek) = peeks.entry((counter.limit, counter.key)).or_insert_with(|| {
            let peek =
                Check::one_unit(&self.limits[counter.limit], &self.keys[counter.key as usize])
                    .peek();
            let request = Request::from_iter([peek.into_owned()]);
            let (mut names, peek) = BatchChecks::new(&[request], &Settings::default());
            (names.remove(0), peek)
        });
        let values = self.values.lock().unwrap();
        let (_, reply) =
            peek.run(self.wall_time(), &[values.get(name).map_or(&[][..], Vec::as_slice)]);
        let (status, at) = (reply.answers[0][0].as_ref().unwrap(), now());
        let (whole_at, locked_until) = (at + status.reset_after(), at + status.locked_for());
        Reading { counter, at, used: status.used(), whole_at, locked_until }
    }

    fn number_of(&self, key: &Key) -> usize {
        self.keys.iter().position(|known| known.fingerprint() == key.fingerprint()).unwrap()
    }

    fn wall_time(&self) -> Micros {
        (self.setup.start + now()).saturating_add_signed(self.setup.stepped_by(now()))
    }
}

/// One replica's way to the server.
pub(super) struct FakeDriver<const IS_SERIAL: bool> {
    pub(super) replica: usize,
    pub(super) server: Arc<Server>,
    pub(super) partitions: Vec<Partition>,
    pub(super) settings: Settings,
    pub(super) gate: Gate,
}

enum Fate {
    Answered,
    Refused,
    Lost,
    /// It runs, and the caller hears only of an error.
    Cut,
    /// It runs, and the caller hears nothing.
    Unanswered,
    /// Later calls overtake it.
    Delayed(Micros),
    AnsweredLate(Micros),
}

impl<const IS_SERIAL: bool> FakeDriver<IS_SERIAL> {
    fn faults(&self, partition: usize) -> impl Iterator<Item = FaultKind> {
        let faults = self.server.setup.faults.iter().filter(move |fault| {
            fault.strikes(self.replica)
                && fault.partition.is_none_or(|struck| struck == partition)
                && fault.span.meets(Span::new(now(), now()))
        });
        faults.map(|fault| fault.kind)
    }

    fn fate(&self, partition: usize) -> Fate {
        let fate = |kind| match kind {
            FaultKind::Refusing => Some(Fate::Refused),
            FaultKind::Silent => Some(Fate::Lost),
            // Without the panic hook, which would print it.
            FaultKind::Panicking => std::panic::resume_unwind(Box::new("the driver panics")),
            FaultKind::Flaky { one_in } if fastrand::u32(..one_in) == 0 => {
                let delay = [50, 300, 1_500][fastrand::usize(..3)] * MS;
                let fates = [Fate::Refused, Fate::Refused, Fate::Cut, Fate::Cut, Fate::Unanswered];
                fastrand::choice(Vec::from_iter(
                    fates.into_iter().chain([Fate::Delayed(delay), Fate::AnsweredLate(delay)]),
                ))
            }
            _ => None,
        };
        self.faults(partition).find_map(fate).unwrap_or(Fate::Answered)
    }

    fn send(
        &self,
        partition: usize,
        requests: &[Request],
        delay: Micros,
    ) -> oneshot::Receiver<Reply> {
        let (reply_to, reply) = oneshot::channel();
        let at = now() + delay + self.server.setup.round_trip / 2;
        let (arrival, partition) = (
            Arrival { at, requests: requests.to_vec(), reply_to },
            self.partitions[partition].clone(),
        );
        if delay == 0 {
            drop(partition.send(arrival));
        } else {
            tokio::spawn(async move {
                sleep_until(at).await;
                drop(partition.send(arrival));
            });
        }
        reply
    }
}

impl<const IS_SERIAL: bool> Driver for FakeDriver<IS_SERIAL> {
    const IS_SERIAL: bool = IS_SERIAL;

    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn sharing(&self) -> Option<Sharing> {
        (self.partitions.len() > 1).then_some(Sharing::Key)
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        let (server, task) = (self.server.clone(), self.gate.clone().pass(task));
        server.tasks.fetch_add(1, SeqCst);
        tokio::spawn(async move {
            task.await;
            server.tasks.fetch_sub(1, SeqCst);
        });
    }

    fn reporter(&self) -> Reporter {
        Reporter::default()
    }

    fn partitions(&self) -> usize {
        self.partitions.len()
    }

    fn partition_of(&self, key: &Key) -> usize {
        self.server.number_of(key) % self.partitions.len()
    }

    async fn connect(&self, partition: usize) -> Result<(), Error> {
        self.probe(partition).await.map(drop)
    }

    async fn probe(&self, partition: usize) -> Result<Duration, Error> {
        let outage =
            self.faults(partition).find(|it| matches!(it, FaultKind::Refusing | FaultKind::Silent));
        let takes =
            if outage == Some(FaultKind::Silent) { SECOND } else { self.server.setup.round_trip };
        // Even on loopback an answer takes a turn of the scheduler.
        tokio::task::yield_now().await;
        sleep_until(now() + takes).await;
        outage.map_or(Ok(Duration::from_micros(takes)), |_| Err(refusal()))
    }

    async fn run(&self, partition: usize, requests: &[Request]) -> Result<Reply, Disconnected> {
        let failure = || {
            let answers = requests.iter().map(|it| Failure::Down(refusal()).for_each_of(it.len()));
            Reply { answers: answers.collect(), has_written: false }
        };
        let fate = self.fate(partition);
        let reply = match fate {
            Fate::Refused => failure(),
            Fate::Lost => std::future::pending().await,
            Fate::Delayed(by) => self.send(partition, requests, by).await.unwrap(),
            _ => self.send(partition, requests, 0).await.unwrap(),
        };
        sleep_until(now() + self.server.setup.round_trip / 2).await;
        match fate {
            Fate::Cut => return Ok(failure()),
            Fate::Unanswered => std::future::pending().await,
            Fate::AnsweredLate(by) => sleep_until(now() + by).await,
            _ => {}
        }
        Ok(reply)
    }
}

fn refusal() -> Error {
    Error::unavailable("the fake backend failed")
}

impl<const IS_SERIAL: bool> fmt::Display for FakeDriver<IS_SERIAL> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "backend#{}", self.replica)
    }
}
