//! Counts what the seeds reach, so that no kind of event drops out of the simulation unnoticed.

use std::collections::BTreeMap;

use super::history::{Algorithm, Backend, Call, Ending, Fault, FaultKind, History, Policy};
use super::history::{Span, Verb};

#[derive(Debug, Default)]
pub(super) struct Coverage(BTreeMap<String, u64>);

impl Coverage {
    pub(super) fn add(&mut self, history: &History) {
        match history.setup.limits.iter().any(|limit| limit.prefetch > 0) {
            true => self.add_lots(history),
            false if history.setup.documents.is_empty() => self.add_calls(history),
            false => self.add_settings(history),
        }
    }

    fn count(&mut self, event: &str, has_happened: bool) {
        match self.0.get_mut(event) {
            Some(count) => *count += u64::from(has_happened),
            None => drop(self.0.insert(event.into(), has_happened.into())),
        }
    }

    /// Away from the backend, only lots admit a call in no time without the policy.
    fn add_lots(&mut self, history: &History) {
        let setup = &history.setup;
        let is_from_lots = |call: &&Call| {
            let is_paid = call.answers.iter().all(|it| it.fits && !it.is_by_policy);
            let is_at_once = setup.round_trip > 0 && call.span.from == call.span.to;
            is_at_once && is_paid && !call.answers.is_empty()
        };
        let mut count = |event: &str, is: &dyn Fn(&Call) -> bool| {
            let has_happened = history.calls.iter().filter(is_from_lots).any(is);
            self.count(&format!("a lot spent {event}"), has_happened);
        };
        let limit = |call: &Call| &setup.limits[call.costs[0].counter.limit];
        let beside = |call: &Call, is: &dyn Fn(&Call) -> bool| {
            let life = Span::new(call.span.from, call.span.to + limit(call).prefetch);
            let is_near =
                |it: &&Call| it.costs[0].counter == call.costs[0].counter && it.span.meets(life);
            history.calls.iter().filter(is_near).any(is)
        };
        let during = |call: &Call, is: &dyn Fn(&Fault) -> bool| {
            let life = Span::new(call.span.from, call.span.to + limit(call).prefetch);
            setup.faults.iter().any(|it| is(it) && it.strikes(call.replica) && it.span.meets(life))
        };
        use Algorithm::*;
        for algorithm in [Bucket, FixedWindow, AlignedWindow, SlidingWindow, CalendarDay] {
            count(&format!("under {algorithm:?}, before a refusal"), &|call| {
                limit(call).algorithm == algorithm
                    && beside(call, &|it| it.ending == Some(Ending::Refused))
            });
        }
        for verb in [Verb::Check, Verb::Reserve, Verb::Acquire, Verb::Layer, Verb::Charge] {
            count(&format!("by {verb:?}"), &|call| call.verb == verb);
        }
        count("under several limits", &|call| call.costs.len() > 1);
        count("and refunded", &|call| call.settlement.is_some_and(|it| it.units == 0));
        count("and settled higher", &|it| {
            it.settlement.is_some_and(|to| to.units > it.costs[0].units)
        });
        count("beside a waiter", &|call| beside(call, &|it| it.has_waited));
        count("beside another plan", &|call| {
            beside(call, &|it| it.costs[0].plan != call.costs[0].plan)
        });
        count("beside a plain replica", &|call| {
            beside(call, &|it| Some(it.replica) == setup.plain_replica)
        });
        count("before a reset or a pause", &|call| {
            beside(call, &|it| matches!(it.verb, Verb::Reset | Verb::Pause))
        });
        count("before an outage is carried over", &|call| {
            limit(call).policy == Policy::CarryOver
                && during(call, &|it| it.kind == FaultKind::Refusing)
        });
        count("before a freeze", &|call| during(call, &|it| it.kind == FaultKind::Frozen));
        count("before a kill", &|call| during(call, &|it| it.span.to == Fault::FOR_GOOD));
    }

    fn add_settings(&mut self, history: &History) {
        let (calls, setup) = (&history.calls, &history.setup);
        let ended = |call: &Call, ending| call.ending == Some(ending);
        // The history has split a waiter whose terms changed, and its parts follow each other.
        let mut count_change = |event: &str, is: &dyn Fn(&Call, &Call) -> bool| {
            let is_split = |[before, after]: &[Call; 2]| {
                ended(before, Ending::Cancelled)
                    && before.has_waited
                    && after.has_started_again
                    && before.span.to == after.span.from
                    && is(before, after)
            };
            self.count(event, calls.windows(2).any(|pair| is_split(pair.try_into().unwrap())));
        };
        let plans = |before: &Call, after: &Call| (before.costs[0].plan, after.costs[0].plan);
        for verb in [Verb::Acquire, Verb::Layer, Verb::Pace] {
            count_change(&format!("a raise admits a waiting {verb:?}"), &|before, after| {
                plans(before, after) == (0, 1)
                    && after.verb == verb
                    && ended(after, Ending::Admitted)
            });
        }
        count_change("a waiter's raise ends", &|before, after| plans(before, after) == (1, 0));
        count_change("a waiter's limit becomes a shadow", &|_, after| {
            after.costs[0].is_shadow == Some(true)
        });
        count_change("one of a waiter's limits is lifted", &|before, after| {
            after.costs.len() < before.costs.len()
        });

        let mut count =
            |event: &str, is: &dyn Fn(&Call) -> bool| self.count(event, calls.iter().any(is));
        let by_policy = |call: &Call| call.answers.iter().any(|answer| answer.is_by_policy);
        let follows_a_raise = |call: &Call| history.follows_a_raise(call, &call.costs[0]);
        count("a raise in the fallback", &|it| by_policy(it) && it.costs[0].plan == 1);
        count("an override's end in the fallback", &|it| by_policy(it) && follows_a_raise(it));
        count("a raise past a cached denial", &|call| {
            let is_denial = |it: &Call| {
                (it.replica, it.costs[0].counter, it.costs[0].plan)
                    == (call.replica, call.costs[0].counter, 0)
                    && ended(it, Ending::Refused)
                    && (it.span.to..it.span.from + setup.denial_cache).contains(&call.span.from)
            };
            call.costs[0].plan == 1 && ended(call, Ending::Admitted) && calls.iter().any(is_denial)
        });
        count("a refusal after an override, with an excess to forgive", &|call| {
            let (cost, limit) = (&call.costs[0], &setup.limits[call.costs[0].counter.limit]);
            let last = history
                .readings
                .iter()
                .rfind(|it| it.counter == cost.counter && it.at < call.span.from);
            (limit.algorithm, call.ending) == (Algorithm::Bucket, Some(Ending::Refused))
                && follows_a_raise(call)
                && last.is_some_and(|it| it.used > 2 * limit.plans[0].burst)
        });
    }

    fn add_calls(&mut self, history: &History) {
        let mut count = |event: &str, has_happened| self.count(event, has_happened);
        let any = |is: &dyn Fn(&Call) -> bool| history.calls.iter().any(is);
        let ended = |call: &Call, ending| call.ending == Some(ending);
        let by_policy = |call: &Call| call.answers.iter().any(|answer| answer.is_by_policy);
        let waited_in = |call: &Call| call.has_waited && ended(call, Ending::Admitted);
        let setup = &history.setup;

        use Verb::*;
        for verb in [Check, CheckAll, CheckEach, CheckSync, Reserve, Hold, Acquire, Layer, Pace] {
            for ending in [Ending::Admitted, Ending::Refused] {
                count(
                    &format!("{verb:?} {ending:?}"),
                    any(&|it| it.verb == verb && ended(it, ending)),
                );
            }
        }
        for verb in [Peek, Usage, Charge, Reset, Pause, Flush, ReplaceRules] {
            count(&format!("{verb:?} done"), any(&|it| it.verb == verb && ended(it, Ending::Done)));
        }
        for verb in [Check, Reserve, Hold, Acquire, Layer, Pace, Charge, Reset, Flush] {
            count(
                &format!("{verb:?} cancelled"),
                any(&|it| it.verb == verb && ended(it, Ending::Cancelled)),
            );
        }
        use Algorithm::*;
        for algorithm in
            [Bucket, FixedWindow, AlignedWindow, SlidingWindow, Log, CalendarDay, InFlight]
        {
            let is_under =
                |call: &Call| setup.limits[call.costs[0].counter.limit].algorithm == algorithm;
            count(&format!("a wait for {algorithm:?}"), any(&|it| waited_in(it) && is_under(it)));
        }
        for backend in [Backend::Memory, Backend::Serial, Backend::Pipelined { partitions: 3 }] {
            let is_several = |call: &Call| waited_in(call) && call.costs.len() > 1;
            count(
                &format!("a wait under several limits on {backend:?}"),
                setup.backend == backend && any(&is_several),
            );
        }
        let has_fault = |is: fn(FaultKind) -> bool| setup.faults.iter().any(|fault| is(fault.kind));
        let is_refund =
            |call: &Call| call.settlement.is_some_and(|it| it.units < call.costs[0].units);
        let is_raised =
            |call: &Call| call.settlement.is_some_and(|it| it.units > call.costs[0].units);
        let was_out_of_use = history.replicas.iter().any(|it| !it.out_of_use.is_empty());
        count("a refusal after a wait", any(&|it| it.has_waited && ended(it, Ending::Refused)));
        count("a waiter that was not polled", any(&|it| it.has_waited && it.unpolled.is_some()));
        count("a wait under a second plan", any(&|it| waited_in(it) && it.costs[0].plan == 1));
        count(
            "a wait to overdraw",
            any(&|it| waited_in(it) && it.costs[0].may_overdraw && it.costs[0].units > 1),
        );
        count("a refund", any(&is_refund));
        count("a higher settlement", any(&is_raised));
        count("a lost settlement", history.replicas.iter().any(|it| it.lost_settlements > 0));
        count("a lockout or a pause", history.readings.iter().any(|it| it.locked_until > it.at));
        count(
            "an admission by the policy",
            any(&|it| by_policy(it) && ended(it, Ending::Admitted)),
        );
        count("a refusal by the policy", any(&|it| by_policy(it) && ended(it, Ending::Refused)));
        count("a wait for the fallback", any(&|it| by_policy(it) && waited_in(it)));
        count("an overload", setup.faults.is_empty() && any(&by_policy));
        let carries_over =
            |call: &Call| setup.limits[call.costs[0].counter.limit].policy == Policy::CarryOver;
        count(
            "a refund of what is carried over",
            any(&|it| by_policy(it) && carries_over(it) && is_refund(it)),
        );
        count("a charge that was kept", any(&|it| it.verb == Charge && by_policy(it)));
        count("an outage", was_out_of_use);
        count(
            "failed calls with no outage",
            has_fault(|it| matches!(it, FaultKind::Flaky { .. }))
                && !was_out_of_use
                && any(&by_policy),
        );
        count("a frozen replica", has_fault(|it| it == FaultKind::Frozen));
        count("a step of the clock", has_fault(|it| matches!(it, FaultKind::ClockStep { .. })));
        count("an outage on Lambda", any(&|it| setup.is_lambda(it.replica) && by_policy(it)));
    }

    /// The kinds of event that no run had.
    pub(super) fn missing(&self) -> Vec<&str> {
        self.0.iter().filter(|(_, runs)| **runs == 0).map(|(event, _)| &**event).collect()
    }
}
