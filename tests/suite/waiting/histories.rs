//! Random arrivals, cancellations, refunds and pauses under several limits.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tower_quota::{Admission, Charge, Denial, Limit, Limiter, ManualClock, MemoryBackend, Receipt};

use crate::support::{ALGORITHMS, named, seeds};

/// A request is polled only when it was woken, so a lost wake-up leaves it asleep.
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

struct Waiter {
    /// Positions among the limits, with the cost on each.
    costs: Vec<(usize, u64)>,
    deadline: SystemTime,
    future: BoxFuture<'static, Result<Admission, Denial>>,
    woken: Arc<Woken>,
}

#[derive(Debug, Default)]
struct Coverage {
    admitted_late: u32,
    refused_late: u32,
    cancelled: u32,
}

struct Play<'a> {
    rng: Rng,
    clock: ManualClock,
    limiter: Limiter,
    /// Is asked, with no waiting, for all that the limiter admits.
    twin: Limiter,
    limits: Vec<Limit>,
    /// Oldest first.
    waiters: Vec<Waiter>,
    receipts: Vec<[Receipt; 2]>,
    coverage: &'a mut Coverage,
}

impl Play<'_> {
    fn charges(&self, costs: &[(usize, u64)]) -> Vec<Charge> {
        costs.iter().map(|&(limit, cost)| Charge::new(&self.limits[limit], 1).cost(cost)).collect()
    }

    fn step(&mut self) {
        match self.rng.u8(..20) {
            0..=7 => self.arrive(),
            8 if !self.waiters.is_empty() => {
                self.waiters.remove(self.rng.usize(..self.waiters.len()));
                self.coverage.cancelled += 1;
            }
            9 | 10 => self.receipts.pop().into_iter().flatten().for_each(|it| drop(it.settle(0))),
            11 => {
                let limit = &self.limits[self.rng.usize(..self.limits.len())];
                let pause = Duration::from_millis(self.rng.u64(..3_000));
                for limiter in [&self.limiter, &self.twin] {
                    limiter.pause(limit, 1, pause).now_or_never().unwrap().unwrap();
                }
            }
            _ => self.clock.advance(Duration::from_millis(self.rng.u64(..600))),
        }
        self.run_until_idle();
        self.assert_nobody_sleeps_in_vain();
    }

    fn arrive(&mut self) {
        let first = self.rng.usize(..self.limits.len());
        let limits = first..=self.rng.usize(first..self.limits.len());
        let costs: Vec<_> = limits.map(|limit| (limit, self.rng.u64(1..=2))).collect();
        let max_wait = Duration::from_millis(self.rng.u64(1..8_000));
        let (limiter, charges) = (self.limiter.clone(), self.charges(&costs));
        let future = async move { limiter.acquire(charges, max_wait).await }.boxed();
        let (deadline, woken) = (self.clock.now() + max_wait, Arc::new(Woken(true.into())));
        self.waiters.push(Waiter { costs, deadline, future, woken });
    }

    /// In a random order, as an executor might.
    fn run_until_idle(&mut self) {
        for _ in 0..10_000 {
            let is_woken = |&index: &usize| self.waiters[index].woken.0.load(SeqCst);
            let woken: Vec<_> = (0..self.waiters.len()).filter(is_woken).collect();
            let Some(index) = self.rng.choice(woken) else { return };
            let waiter = &mut self.waiters[index];
            waiter.woken.0.store(false, SeqCst);
            let waker = Waker::from(waiter.woken.clone());
            if let Poll::Ready(result) = waiter.future.poll_unpin(&mut Context::from_waker(&waker))
            {
                self.finish(index, result);
            }
        }
        panic!("the waiters keep waking each other");
    }

    fn finish(&mut self, index: usize, result: Result<Admission, Denial>) {
        let Waiter { costs, .. } = self.waiters.remove(index);
        let admission = match result {
            Ok(admission) => admission,
            Err(denial) => {
                self.coverage.refused_late += u32::from(!denial.decision().waited().is_zero());
                return assert!(denial.retry_after().is_some());
            }
        };
        self.coverage.admitted_late += u32::from(!admission.decision().waited().is_zero());
        let twin =
            self.twin.reserve(self.charges(&costs)).now_or_never().unwrap().expect("too many");
        let name = self.limits[costs[0].0].name();
        self.receipts.push([admission, twin].map(|it| it.take_receipt(name).unwrap()));

        // An older request may be passed only while a limit that this one lacks holds it.
        let is_ours = |&(limit, _): &(usize, u64)| costs.iter().any(|&(own, _)| own == limit);
        assert!(
            !self.waiters[..index].iter().any(|older| older.costs.iter().all(is_ours)),
            "overtaken"
        );
    }

    fn assert_nobody_sleeps_in_vain(&self) {
        assert_eq!(self.limiter.health().waiters(), self.waiters.len());
        let mut is_wanted_by_older = vec![false; self.limits.len()];
        for Waiter { costs, deadline, .. } in &self.waiters {
            assert!(self.clock.now() <= *deadline, "it sleeps past its longest wait");
            if costs.iter().all(|&(limit, _)| !is_wanted_by_older[limit]) {
                let peek = self.limiter.peek_all(self.charges(costs)).now_or_never().unwrap();
                assert!(!peek.is_admitted(), "it sleeps, and would fit");
            }
            costs.iter().for_each(|&(limit, _)| is_wanted_by_older[limit] = true);
        }
    }
}

#[test]
fn waiters_are_never_too_many_out_of_order_asleep_in_vain_or_left_behind() {
    let mut coverage = Coverage::default();
    for seed in seeds(400) {
        println!("seed {seed}");
        let (mut rng, clock) = (Rng::with_seed(seed), ManualClock::new());
        let limit = |number| {
            let (units, period) = (rng.u64(2..6), rng.u64(500..3_000));
            named(
                &format!("l{number}"),
                &format!("{units}/{period}ms {}", ALGORITHMS[rng.usize(..5)]),
            )
        };
        let limits = (0..=seed % 3).map(limit).collect();
        let [limiter, twin] =
            [(); 2].map(|()| Limiter::new(MemoryBackend::new().clock(clock.clone())));
        let (waiters, receipts, coverage) = (Vec::new(), Vec::new(), &mut coverage);
        let mut play = Play { rng, clock, limiter, twin, limits, waiters, receipts, coverage };
        (0..150).for_each(|_| play.step());
        play.clock.advance(Duration::from_secs(9));
        play.run_until_idle();
        assert_eq!((play.waiters.len(), play.limiter.health().waiters()), (0, 0));
    }
    let Coverage { admitted_late, refused_late, cancelled } = coverage;
    assert!(
        [admitted_late, refused_late, cancelled].iter().all(|&count| count > 100),
        "{coverage:?}"
    );
}
