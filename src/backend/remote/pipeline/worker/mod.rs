//! The task that sends one partition's queue in batches, and keeps its deadlines.

mod endings;

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Sleep;

use super::breaker::Breaker;
use super::calls::{Calls, Unanswered};
use super::driver::Driver;
use super::job::Job;
use super::queue::Queue;
use super::send_cap::SendCap;
use crate::backend::remote::monitor::PendingGauge;
use crate::backend::remote::{Failure, Records};
use crate::clock::{self, Instant};
use crate::error::Error;

/// Past this many calls unanswered, a batch that is not full waits for more to join it.
const EAGER_CALLS: usize = 2;

pub(super) struct Worker<D> {
    driver: Arc<D>,
    partition: usize,
    queue: Arc<Queue>,
    records: Arc<Records>,
    deadline: Duration,
    breaker: Breaker,
    send_cap: SendCap,
    calls: Calls,
    last_reply: Option<Instant>,
    /// Since when the partition has had work, and has neither answered nor failed.
    silent_since: Option<Instant>,
    /// The flushes that wait for the probe that is under way.
    probe_askers: Vec<oneshot::Sender<()>>,
    gauge: PendingGauge,
}

/// Whether a batch that is not full waits.
enum Gathering {
    No,
    UntilReply,
    Until(Instant),
}

impl<D: Driver> Worker<D> {
    /// A worker that is given no round trip from an earlier probe begins with a probe.
    pub(super) fn new(
        driver: Arc<D>,
        partition: usize,
        queue: Arc<Queue>,
        records: Arc<Records>,
        round_trip: Option<Duration>,
    ) -> Self {
        let deadline = driver.settings().deadline;
        Self {
            gauge: PendingGauge::new(&records.monitor),
            driver,
            partition,
            queue,
            records,
            deadline,
            breaker: Breaker::new(round_trip.is_some()),
            send_cap: SendCap::new(deadline, round_trip.unwrap_or_default(), D::IS_SERIAL),
            calls: Calls::new(deadline),
            last_reply: None,
            silent_since: None,
            probe_askers: Vec::new(),
        }
    }

    /// Ends when the backend's last handle is gone, and all that was queued is done.
    pub(super) async fn run(mut self) {
        let mut timer = pin!(tokio::time::sleep(Duration::ZERO));
        while !self.is_done() {
            poll_fn(|cx| self.poll_anything_to_do(cx, timer.as_mut())).await;
            // The task yields between noting these and acting on them, which lets the runtime read the
            // sockets. So a reply that came while this process was paused is not taken for silence, and a
            // connection that closed before a job came is known to be closed.
            let (now, has_jobs) = (Instant::now(), self.queue.state().len() > 0);
            tokio::task::yield_now().await;
            poll_fn(|cx| {
                self.take_endings(cx);
                self.keep_deadlines(now);
                if has_jobs {
                    self.send(cx);
                }
                self.watch_connection();
                Poll::Ready(())
            })
            .await;
        }
    }

    fn is_done(&self) -> bool {
        let queue = self.queue.state();
        queue.is_closed && queue.len() + queue.backlog() == 0 && self.calls.is_empty()
    }

    fn poll_anything_to_do(
        &mut self,
        cx: &mut Context<'_>,
        mut timer: Pin<&mut Sleep>,
    ) -> Poll<()> {
        if self.take_endings(cx) {
            return Poll::Ready(());
        }
        let (length, time) = self.wake_at();
        let is_probe_wanted =
            || !self.breaker.is_attempting() && !self.queue.state().probe_askers.is_empty();
        if self.queue.poll_length(length, cx).is_ready() || self.is_done() || is_probe_wanted() {
            return Poll::Ready(());
        }
        let Some(time) = time.map(clock::for_timer) else { return Poll::Pending };
        // Waking early now and then is cheaper than moving the timer for each call.
        if timer.is_elapsed() || time < timer.deadline() {
            timer.as_mut().reset(time);
        }
        timer.poll(cx)
    }

    /// The length of the queue, and the time, at which there is something to do.
    fn wake_at(&self) -> (usize, Option<Instant>) {
        let (unanswered, queue) = (self.calls.unanswered(), self.queue.state());
        let (length, send_at) = if self.may_send(unanswered) {
            match self.gathering(unanswered) {
                Gathering::UntilReply => (self.send_cap.batch_size(), None),
                Gathering::Until(at) if queue.len() > 0 => (self.send_cap.batch_size(), Some(at)),
                _ => (1, None),
            }
        } else {
            // The first job starts a connection, or the timing of one.
            (if self.silent_since.is_none() { 1 } else { usize::MAX }, None)
        };
        let deadlines = [queue.oldest_decision(), self.silent_since];
        let deadlines = deadlines.map(|since| since.map(|since| since + self.deadline));
        let others = [send_at, self.calls.next_expiry(), self.breaker.next_probe()];
        (length, deadlines.into_iter().chain(others).flatten().min())
    }

    fn may_send(&self, unanswered: Unanswered) -> bool {
        self.breaker.is_connected() && self.send_cap.has_room(unanswered.checks)
    }

    fn gathering(&self, unanswered: Unanswered) -> Gathering {
        match unanswered.last_sent.filter(|_| unanswered.calls >= EAGER_CALLS) {
            None => Gathering::No,
            Some(last_sent) => match self.send_cap.call_spacing() {
                Some(spacing) => Gathering::Until(last_sent + spacing),
                None => Gathering::UntilReply,
            },
        }
    }

    fn send(&mut self, cx: &mut Context<'_>) {
        while let Some(batch) = self.next_batch() {
            self.calls.start(self.driver.clone(), self.partition, batch);
            // A closed connection shows at once, before the next batch is taken.
            self.take_endings(cx);
        }
    }

    fn watch_connection(&mut self) {
        let has_work = self.queue.state().len() > 0 || self.calls.unanswered().calls > 0;
        let (backlog, is_probing) = (self.queue.state().backlog(), self.breaker.is_attempting());
        if !is_probing {
            self.probe_askers = std::mem::take(&mut self.queue.state().probe_askers);
        }
        // A flush brings a probe forward only if it has something to write.
        let is_urgent = !self.probe_askers.is_empty() && backlog + self.records.debts.len() > 0;
        self.breaker.attempt(&self.driver, self.partition, has_work, is_urgent);
        if !self.breaker.is_attempting() {
            self.probe_askers.clear();
        }
        // Settlements that will go with the next batch or two do not count as a backlog.
        let is_behind =
            self.queue.state().outage.is_some() || backlog > 2 * self.send_cap.batch_size();
        self.gauge.show(if is_behind { backlog } else { 0 });
        if has_work {
            self.silent_since.get_or_insert_with(Instant::now);
        } else if !self.breaker.is_attempting() {
            self.silent_since = None;
        }
    }

    fn next_batch(&mut self) -> Option<Vec<Job>> {
        let (unanswered, now) = (self.calls.unanswered(), Instant::now());
        if !self.may_send(unanswered) {
            return None;
        }
        let is_gathering = match self.gathering(unanswered) {
            Gathering::No => false,
            Gathering::UntilReply => true,
            Gathering::Until(at) => now < at,
        };
        let (size, mut queue) = (self.send_cap.batch_size(), self.queue.state());
        if is_gathering && queue.len() < size {
            return None;
        }
        let too_late =
            queue.take_older_than(self.send_cap.longest_wait(unanswered.checks, now), now);
        let batch = queue.take_batch(size, now.checked_sub(self.send_cap.spare_time() / 4));
        drop(queue);
        if !too_late.is_empty() {
            self.queue.refuse(too_late, &self.cause_of_delay(now, false), &self.records);
        }
        (!batch.is_empty()).then_some(batch)
    }

    fn keep_deadlines(&mut self, now: Instant) {
        let expired = self.queue.state().take_older_than(self.deadline, now);
        if !expired.is_empty() || self.calls.next_expiry().is_some_and(|at| at <= now) {
            self.queue.refuse(expired, &self.cause_of_delay(now, false), &self.records);
            self.calls.expire(now, &self.cause_of_delay(now, true));
        }
        if self.silent_since.is_some_and(|since| since + self.deadline <= now) {
            self.send_cap.give_up_on(self.calls.unanswered().checks, now);
            self.fail(silence(&*self.driver, self.deadline));
        }
    }

    /// A partition that keeps answering is well, however much waits for it.
    fn cause_of_delay(&self, now: Instant, was_sent: bool) -> Failure {
        if self.last_reply.is_some_and(|heard| now < heard + self.deadline * 3 / 4) {
            return Failure::Overloaded { was_sent };
        }
        let error = silence(&*self.driver, self.deadline);
        if was_sent { Failure::Down(error) } else { Failure::Unreachable(error) }
    }
}

fn silence(driver: &impl Driver, deadline: Duration) -> Error {
    Error::unavailable(format!("{driver} did not answer within {deadline:?}"))
}
