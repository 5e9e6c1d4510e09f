//! What a worker does when a call, or an attempt to connect, has ended.

use std::task::{Context, Poll};
use std::time::Duration;

use super::{Worker, silence};
use crate::backend::remote::pipeline::breaker::Attempt;
use crate::backend::remote::pipeline::calls::{Call, Ending};
use crate::backend::remote::pipeline::job::{Job, JobKind};
use crate::backend::remote::pipeline::send_cap::Sample;
use crate::backend::remote::{Answers, Disconnected, Driver, Failure, Reply};
use crate::clock::Instant;
use crate::error::Error;

impl<D: Driver> Worker<D> {
    /// Deals with the calls and the attempt to connect that have ended, and says whether any had.
    pub(super) fn take_endings(&mut self, cx: &mut Context<'_>) -> bool {
        let mut has_any_ended = false;
        while let Poll::Ready((call, jobs, ending)) = self.calls.poll_ended(cx) {
            self.end_call(&call, jobs, ending);
            has_any_ended = true;
        }
        let too_slow = || silence(&*self.driver, self.deadline);
        if let Poll::Ready(attempt) = self.breaker.poll_attempt(cx, self.deadline, too_slow) {
            self.end_attempt(attempt);
            has_any_ended = true;
        }
        has_any_ended
    }

    fn end_call(
        &mut self,
        call: &Call,
        jobs: impl DoubleEndedIterator<Item = Job>,
        ending: Ending,
    ) {
        let reply = match ending {
            Some(Ok(reply)) => reply,
            Some(Err(Disconnected)) => {
                self.put_back(jobs);
                return self.breaker.record_disconnection();
            }
            None => {
                let failure = Failure::Down(silence(&*self.driver, self.deadline));
                let lost = |job: Job| (failure.for_each_of(job.request.len()), job);
                return self.finish(jobs.map(lost));
            }
        };
        if !call.is_abandoned {
            self.learn(call, &reply);
        } else if self.send_cap.has_been_cut_since(call.sent) && reply.first_failure().is_none() {
            // The backend is alive, and may keep up under the smaller cap, so its failures count afresh.
            self.breaker.record_reply(reply.has_written);
        }
        self.finish(reply.answers.into_iter().zip(jobs));
    }

    /// Returns a batch that was never sent.
    fn put_back(&self, jobs: impl DoubleEndedIterator<Item = Job>) {
        let outage = self.queue.state().outage.clone();
        match outage {
            Some(error) => self.refuse_or_park(jobs.collect(), &Failure::OutOfUse(error)),
            None => self.queue.state().put_back(jobs),
        }
    }

    fn finish(&self, answered: impl Iterator<Item = (Answers, Job)>) {
        for refund in answered.flat_map(|(answers, job)| job.finish(answers, &self.records)) {
            self.queue.push(refund, None, &self.records);
        }
    }

    fn learn(&mut self, call: &Call, reply: &Reply) {
        if let Some(failure) = reply.first_failure() {
            return self.fail(failure.clone().into());
        }
        self.breaker.record_reply(reply.has_written);
        let now = Instant::now();
        (self.last_reply, self.silent_since) = (Some(now), None);
        let (round_trip, mut queue) = (now - call.sent, self.queue.state());
        let demand = call.checks + self.calls.unanswered().checks + queue.len();
        let (checks, ahead) = (call.checks, call.ahead);
        self.send_cap.learn(Sample { round_trip, checks, ahead, demand }, now);
        queue.round_trip = self.send_cap.bare_round_trip();
    }

    fn end_attempt(&mut self, attempt: Attempt) {
        self.silent_since = None;
        match attempt {
            Attempt::Connected => {}
            Attempt::ConnectionFailed(error) => {
                self.refuse_decisions(&Failure::Unreachable(error.clone()));
                self.fail(error);
            }
            Attempt::Proved(round_trip) => {
                self.send_cap.restart(round_trip);
                self.queue.state().round_trip = round_trip;
                if self.queue.state().end_outage(&self.records) {
                    self.records.monitor.outage_ended();
                }
                self.queue.state().probe_askers.clear();
            }
            Attempt::ProbeFailed(error) => {
                self.begin_outage(error.clone());
                // With the last handle gone, nobody is left to care whether the backend ever returns.
                if self.queue.state().is_closed {
                    let charges = self.queue.state().take_settlements();
                    self.queue.refuse(charges, &Failure::OutOfUse(error), &self.records);
                }
            }
        }
        self.probe_askers.clear();
    }

    pub(super) fn fail(&mut self, error: Error) {
        (self.last_reply, self.silent_since) = (None, None);
        self.calls.abandon();
        if self.breaker.record_failure() {
            self.begin_outage(error);
        }
    }
}

impl<D> Worker<D> {
    fn begin_outage(&self, error: Error) {
        let mut queue = self.queue.state();
        if queue.outage.replace(error.clone()).is_some() {
            return;
        }
        let (mut jobs, failure) = (queue.take_settlements(), Failure::OutOfUse(error.clone()));
        jobs.extend(queue.take_older_than(Duration::ZERO, Instant::now()));
        drop(queue);
        self.records.monitor.outage_began(&error);
        self.refuse_or_park(jobs, &failure);
    }

    /// Only charges are kept through an outage. All of the callers hear at once.
    fn refuse_or_park(&self, jobs: Vec<Job>, failure: &Failure) {
        let is_kept =
            |job: &Job| job.is_charge() && matches!(job.caller.kind, JobKind::Settlement { .. });
        let (charges, others): (Vec<_>, Vec<_>) = jobs.into_iter().partition(is_kept);
        for mut charge in charges {
            charge.park(failure);
            self.queue.push(charge, None, &self.records);
        }
        self.queue.refuse(others, failure, &self.records);
    }

    fn refuse_decisions(&self, failure: &Failure) {
        let decisions = self.queue.state().take_older_than(Duration::ZERO, Instant::now());
        self.queue.refuse(decisions, failure, &self.records);
    }
}

/// If a driver panics, callers must not wait until its worker has been started again.
impl<D> Drop for Worker<D> {
    fn drop(&mut self) {
        if !self.queue.state().is_closed {
            self.begin_outage(Failure::unanswered().into());
        }
    }
}
