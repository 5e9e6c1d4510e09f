//! Makes a script's calls, behaves as it says, and records what happens.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Either, join_all, select};
use tokio::task::JoinSet;

use super::api::{self, Admission, Decision, Outcome};
use super::decided_at;
use super::gate::Gate;
use super::history::{Answer, Call, Cost, Ending, Micros, Plan, SECOND, Settlement, Span, Verb};
use super::recorder::{now, record, sleep_until};
use super::replica::{Given, Replica, limit_name};
use super::script::{Conduct, Settling, Step};

/// A replica that is frozen between requests makes only this many, and sleeps this long after each.
const LAMBDA_CALLS: usize = 12;
const LAMBDA_SLEEP: Micros = 1_500_000;
/// No call waits nearly this long, so one that has not ended by then never will.
const NEVER: Micros = 120 * SECOND;

thread_local! {
    static HEARD: RefCell<Option<Decision>> = const { RefCell::new(None) };
}

/// Every limiter's hook. A decision is heard in the poll that makes it.
pub(crate) fn hear(decision: &Decision) {
    assert!(HEARD.replace(Some(decision.clone())).is_none(), "a hook heard of one call twice");
}

/// Is told of a call's costs whenever it may have written to a counter in memory.
pub(crate) type Watcher = fn(&Replica, &[Cost]);

/// Ends when every call has, and has let go of all that it was given.
pub(crate) async fn play(steps: Vec<Step>, replicas: &[Arc<Replica>], watch: Watcher) {
    let is_lambda = |step: &Step| record(|it| it.setup.is_lambda(step.replica)).unwrap();
    let (one_by_one, steps): (Vec<_>, Vec<_>) = steps.into_iter().partition(is_lambda);
    let mut tasks = JoinSet::new();
    let lambda = replicas.last().unwrap().clone();
    tasks.spawn(async move {
        for step in one_by_one.into_iter().take(LAMBDA_CALLS).take_while(|_| now() < NEVER / 3) {
            let flush =
                Step { verb: Verb::Flush, conduct: Conduct::Awaits, lasts: 0, ..step.clone() };
            for step in [step, flush] {
                lambda.gate.clone().pass(make(&lambda, step, watch)).await;
            }
            lambda.gate.close_during(Span::new(now(), now() + LAMBDA_SLEEP));
        }
    });
    for step in steps {
        sleep_until(step.at).await;
        let replica = replicas[step.replica].clone();
        tasks.spawn(replica.gate.clone().pass(async move { make(&replica, step, watch).await }));
    }
    let all_ended = async {
        while let Some(ended) = tasks.join_next().await {
            ended.unwrap();
        }
    };
    drop(tokio::time::timeout(Duration::from_micros(NEVER), all_ended).await);
    tasks.shutdown().await;
}

async fn make(replica: &Replica, step: Step, watch: Watcher) {
    let (began, costs) = (now(), replica.costs_of(&step));
    let unpolled = match step.conduct {
        Conduct::Neglects(Span { from, to }) => Some(Span::new(began + from, began + to)),
        _ => None,
    };
    let call = Call {
        replica: step.replica,
        verb: step.verb,
        costs: costs.clone(),
        span: Span::new(began, Micros::MAX / 2),
        ending: None,
        answers: Vec::new(),
        has_waited: false,
        has_started_again: false,
        retuned_at: 0,
        unpolled,
        settlement: None,
        released: 0,
        showed_trouble: false,
    };
    let index = record(|history| {
        history.calls.push(call);
        history.calls.len() - 1
    });
    let change = |change: &dyn Fn(&mut Call)| record(|it| change(&mut it.calls[index.unwrap()]));

    let (given, decision) = attend(replica, &step, unpolled, || watch(replica, &costs)).await;
    let ending = match (&given, &decision) {
        (_, Some(decision)) if decision.is_admitted() => Ending::Admitted,
        (_, Some(_)) => Ending::Refused,
        (Some(given), None) => given.ending.expect("a decision that no hook heard of"),
        (None, None) => Ending::Cancelled,
    };
    let answers: Vec<_> = match (&decision, given.as_ref().and_then(|it| it.charged.as_ref())) {
        (Some(decision), _) => {
            decision.outcomes().iter().map(|it| answer(it, Some(decision))).collect()
        }
        (None, charged) => charged.map(|it| answer(it, None)).into_iter().collect(),
    };
    let has_waited = decision.as_ref().is_some_and(|it| !it.waited().is_zero());
    let by_policy = answers.iter().any(|answer| answer.is_by_policy);
    let showed_trouble = by_policy && shows_trouble(&replica.limiter.health());
    let ended = now();
    change(&|call| {
        (call.span.to, call.ending, call.answers) = (ended, Some(ending), answers.clone());
        (call.has_waited, call.showed_trouble, call.released) = (has_waited, showed_trouble, ended);
    });
    let Some(given) = given.filter(|_| ending == Ending::Admitted) else { return };

    sleep_until(ended + step.lasts).await;
    let (released, settling) = (now(), given.admission.as_ref().zip(step.settling));
    let settlements = settling.map(|(admission, settling)| settle(admission, &costs, settling));
    drop(given);
    watch(replica, &costs);
    change(&|call| call.released = released);
    if let Some((settlements, Settling { units, is_awaited, .. })) = settlements.zip(step.settling)
    {
        let settlement = Settlement { at: released, units, confirmed_at: None };
        change(&|call| call.settlement = Some(settlement));
        if is_awaited && join_all(settlements).await.iter().all(Result::is_ok) {
            let confirmed = Settlement { confirmed_at: Some(now()), ..settlement };
            change(&|call| call.settlement = Some(confirmed));
        }
    }
}

/// Polls the call as its conduct says. It gives nothing if it is cancelled.
async fn attend(
    replica: &Replica,
    step: &Step,
    unpolled: Option<Span>,
    after_each_poll: impl Fn(),
) -> (Option<Given>, Option<Decision>) {
    let (mut call, mut polls, mut decision) = (replica.call(step).boxed(), 0, None);
    let mut poll = |cx: &mut std::task::Context<'_>| {
        if matches!(step.conduct, Conduct::LeavesAtPoll(last) if polls == last) {
            return Poll::Ready(None);
        }
        polls += 1;
        let poll = call.poll_unpin(cx);
        decision = HEARD.take().or(decision.take());
        after_each_poll();
        poll.map(Some)
    };
    // The first poll is at once, so that calls reach the limiter in the order of the history.
    let given = match poll_fn(|cx| Poll::Ready(poll(cx))).await {
        Poll::Ready(given) => given,
        Poll::Pending => {
            let gate = Gate::default();
            unpolled.inspect(|&span| gate.close_during(span));
            let leaves = match step.conduct {
                Conduct::LeavesAfter(time) => sleep_until(now() + time).left_future(),
                _ => std::future::pending().right_future(),
            };
            match select(pin!(gate.pass(poll_fn(poll))), pin!(leaves)).await {
                Either::Left((given, _)) => given,
                Either::Right(_) => None,
            }
        }
    };
    (given, decision)
}

fn settle(admission: &Admission, costs: &[Cost], settling: Settling) -> Vec<api::Settlement> {
    let settle = |cost: &Cost| {
        let name = limit_name(cost.counter.limit);
        Some(match settling {
            Settling { is_indirect: false, units, .. } => {
                admission.take_receipt(&name)?.settle(units)
            }
            Settling { units: 0, .. } => admission.take_receipt(&name)?.cancel(),
            Settling { units, .. } => {
                let mut meter = admission.take_meter(&name)?;
                meter.add(units);
                meter.settle()
            }
        })
    };
    costs.iter().filter_map(settle).collect()
}

fn answer(outcome: &Outcome, decision: Option<&Decision>) -> Answer {
    let micros = |time: Duration| time.as_micros() as Micros;
    let at = decision.map_or_else(now, |decision| decided_at(decision, outcome));
    Answer {
        limit: outcome.name().rsplit('-').next().unwrap().parse().unwrap(),
        plan: Plan { limit: outcome.quota().limit(), burst: outcome.quota().burst() },
        is_shadow: outcome.is_shadow(),
        fits: !outcome.is_denied(),
        is_by_policy: outcome.is_fallback(),
        at,
        whole_at: at + micros(outcome.reset_after()),
        retry_after: outcome.retry_after().map(micros),
    }
}

fn shows_trouble(health: &api::Health) -> bool {
    health.is_degraded() || health.is_overloaded()
}
