//! The requests that wait in this process, in a queue for each counter that holds them back.
//!
//! Requests are numbered as they arrive, and every queue is in that order. A request that moves to
//! another counter's queue so keeps its seniority, and the oldest of all is never behind anyone.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use smallvec::SmallVec;

use crate::clock::Micros;
use crate::identity::Fingerprint;

/// The most requests that may wait.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Caps {
    pub(crate) for_each_key: usize,
    pub(crate) in_all: usize,
}

impl Default for Caps {
    fn default() -> Self {
        Self { for_each_key: 10_000, in_all: 100_000 }
    }
}

#[derive(Debug)]
pub(crate) struct Queues {
    caps: Caps,
    /// Changed only under the lock. While it is 0, nobody need take that.
    len: AtomicUsize,
    arrivals: AtomicU64,
    by_counter: Mutex<ByCounter>,
}

type ByCounter = HashMap<Fingerprint, Queue, foldhash::fast::RandomState>;
/// Woken once the lock is released, since a waker may run anything.
type Wakers = SmallVec<[Waker; 1]>;

/// Never empty.
#[derive(Debug, Default)]
struct Queue {
    waiters: BTreeMap<u64, Waiter>,
    /// Each waiter's deadline and number, until it has been told that it cannot make it.
    deadlines: BTreeSet<(Micros, u64)>,
    units: u128,
    /// When the head will ask again, or 0 unless it sleeps. Nobody behind it is admitted earlier.
    asleep_until: Micros,
}

#[derive(Debug)]
struct Waiter {
    units: u64,
    deadline: Micros,
    waker: Option<Waker>,
    /// Whether it should ask, once it is the head: something has changed since it last did.
    must_ask: bool,
    /// Whether it was woken to hear that it cannot make it, and so has no entry among the deadlines.
    was_late: bool,
}

/// Why a waiter runs again.
pub(super) enum Wake {
    Ask,
    /// The head sleeps past this waiter's deadline.
    TooLate,
}

/// One request's number, and its place in at most one queue. Dropping it leaves the queue.
pub(super) struct Place<'a> {
    queues: &'a Queues,
    number: u64,
    counter: Option<Fingerprint>,
}

impl Queues {
    pub(crate) fn new(caps: Caps) -> Self {
        Self { caps, len: 0.into(), arrivals: 0.into(), by_counter: Mutex::default() }
    }

    pub(crate) fn len(&self) -> usize {
        self.len.load(SeqCst)
    }

    pub(super) fn arrive(&self) -> Place<'_> {
        Place { queues: self, number: self.arrivals.fetch_add(1, SeqCst), counter: None }
    }

    /// Has the head of the counter's queue ask again.
    #[inline]
    pub(crate) fn wake(&self, counter: Fingerprint) {
        if self.len() > 0 {
            let waker = self.lock().get_mut(&counter).and_then(Queue::rouse_head);
            waker.into_iter().for_each(Waker::wake);
        }
    }

    fn lock(&self) -> MutexGuard<'_, ByCounter> {
        self.by_counter.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Queue {
    fn rouse_head(&mut self) -> Option<Waker> {
        self.asleep_until = 0;
        let head = self.waiters.first_entry()?.into_mut();
        head.must_ask = true;
        head.waker.take()
    }

    fn is_headed_by(&self, number: u64) -> bool {
        self.waiters.first_key_value().is_some_and(|(&head, _)| head == number)
    }

    /// Wakes those who cannot make it if the head sleeps until `until`.
    fn sleep(&mut self, until: Micros, wakers: &mut Wakers) {
        self.asleep_until = until;
        while let Some(&(_, number)) = self.deadlines.first().filter(|(due, _)| *due < until) {
            self.deadlines.pop_first();
            if let Some(late) = self.waiters.get_mut(&number) {
                late.was_late = true;
                wakers.extend(late.waker.take());
            }
        }
    }
}

impl Place<'_> {
    pub(super) fn is_queued(&self) -> bool {
        self.counter.is_some()
    }

    /// The units that older requests wait for on this counter, or `None` if there are none.
    ///
    /// For a request in the middle it counts only the head's, since a sum would take a long time.
    pub(super) fn units_ahead(&self, counter: Fingerprint) -> Option<u64> {
        if self.queues.len() == 0 {
            return None;
        }
        let by_counter = self.queues.lock();
        let queue = by_counter.get(&counter)?;
        let (_, head) = queue.waiters.first_key_value().filter(|(head, _)| **head < self.number)?;
        let own = match queue.waiters.last_key_value()? {
            (&last, _) if last > self.number => return Some(head.units),
            (&last, own) if last == self.number => own.units,
            _ => 0,
        };
        Some((queue.units - u128::from(own)).try_into().unwrap_or(u64::MAX))
    }

    /// Moves to the counter's queue, unless it is there. Returns false, and is in no queue, if there
    /// is no room or the head sleeps past the deadline.
    pub(super) fn join(&mut self, counter: Fingerprint, units: u64, deadline: Micros) -> bool {
        if self.counter == Some(counter) {
            return true;
        }
        let Queues { caps, len, .. } = self.queues;
        let mut by_counter = self.queues.lock();
        let next = self.remove_from(&mut by_counter);
        let (waiting, asleep_until) = by_counter.get(&counter).map_or((0, 0), |queue| {
            let is_behind =
                queue.waiters.first_key_value().is_some_and(|(&head, _)| head < self.number);
            (queue.waiters.len(), if is_behind { queue.asleep_until } else { 0 })
        });
        let has_room = waiting < caps.for_each_key && len.load(SeqCst) < caps.in_all;
        if has_room && asleep_until <= deadline {
            let queue = by_counter.entry(counter).or_default();
            // It asks once more as the head, since a refund may have come since it last asked.
            queue.waiters.insert(
                self.number,
                Waiter { units, deadline, waker: None, must_ask: true, was_late: false },
            );
            queue.deadlines.insert((deadline, self.number));
            (queue.units, queue.asleep_until) = (queue.units + u128::from(units), asleep_until);
            len.fetch_add(1, SeqCst);
            self.counter = Some(counter);
        }
        drop(by_counter);
        next.into_iter().for_each(Waker::wake);
        self.is_queued()
    }

    /// Goes to the back, as a request that tried again would.
    pub(super) fn start_again(&mut self) {
        *self = self.queues.arrive();
    }

    /// Ready when the request should run again. As the head it sleeps until `until`, and
    /// `has_slept` says whether that time has come.
    pub(super) fn poll_turn(
        &self,
        until: Micros,
        has_slept: impl FnOnce(&mut Context<'_>) -> bool,
        cx: &mut Context<'_>,
    ) -> Poll<Wake> {
        let mut by_counter = self.queues.lock();
        let queue = self.counter.and_then(|counter| by_counter.get_mut(&counter));
        let queue = queue.expect("only a request that has joined a queue waits");
        let (is_head, asleep_until) = (queue.is_headed_by(self.number), queue.asleep_until);
        let waiter = queue.waiters.get_mut(&self.number).expect("a waiter stays until it leaves");
        if is_head && std::mem::take(&mut waiter.must_ask) {
            queue.asleep_until = 0;
            return Poll::Ready(Wake::Ask);
        }
        if !is_head && waiter.deadline < asleep_until {
            return Poll::Ready(Wake::TooLate);
        }
        waiter.waker = Some(cx.waker().clone());
        // It may have been told that it was late, and reprieved by a refund before it heard.
        if std::mem::take(&mut waiter.was_late) {
            queue.deadlines.insert((waiter.deadline, self.number));
        }
        if !is_head {
            return Poll::Pending;
        }
        let mut late = Wakers::new();
        queue.sleep(until, &mut late);
        drop(by_counter);
        late.into_iter().for_each(Waker::wake);
        if has_slept(cx) { Poll::Ready(Wake::Ask) } else { Poll::Pending }
    }

    /// Returns the waker of whoever becomes the head.
    fn remove_from(&mut self, by_counter: &mut ByCounter) -> Option<Waker> {
        let counter = self.counter.take()?;
        let queue = by_counter.get_mut(&counter)?;
        let was_head = queue.is_headed_by(self.number);
        let waiter = queue.waiters.remove(&self.number)?;
        queue.deadlines.remove(&(waiter.deadline, self.number));
        queue.units -= u128::from(waiter.units);
        self.queues.len.fetch_sub(1, SeqCst);
        if queue.waiters.is_empty() {
            by_counter.remove(&counter);
            return None;
        }
        was_head.then(|| queue.rouse_head())?
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if self.is_queued() {
            let next = self.remove_from(&mut self.queues.lock());
            next.into_iter().for_each(Waker::wake);
        }
    }
}
