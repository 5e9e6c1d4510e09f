//! One process's limiter and layer, and each public way into them.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use http::{Request, Response, request::Parts};
use tower::{Layer, ServiceExt, service_fn};

use super::api::{self, Admission, Charge, Hold, Limiter, OnFailure, PaceLayer, Quota};
use super::api::{LimiterBuilder, Outcome, RateLimitLayer, Rule, key};
use super::gate::Gate;
use super::history::{Algorithm, Cost, Ending, Limit, Micros, Mode, Override, Plan, Policy};
use super::history::{Setup, Tuning, Verb};
use super::script::{Step, Timeout};

pub(crate) struct Replica {
    pub(crate) limiter: Limiter,
    pub(crate) gate: Gate,
    /// By limit, and then by plan.
    limits: Vec<Vec<api::Limit>>,
    rule_waits: Vec<Micros>,
    documents: Vec<api::Settings>,
    layer: RateLimitLayer,
    /// The plan that each of the layer's rules has now.
    rule_plans: Mutex<Vec<usize>>,
}

/// What a call gave its caller.
#[derive(Default)]
pub(crate) struct Given {
    /// `None` if the call was a decision, which the hook has heard.
    pub(crate) ending: Option<Ending>,
    pub(crate) charged: Option<Outcome>,
    pub(crate) admission: Option<Admission>,
    _hold: Option<Hold>,
}

pub(crate) fn limit_name(limit: usize) -> String {
    format!("limit-{limit}")
}

/// By limit, and then by plan.
pub(crate) fn limits(setup: &Setup) -> Vec<Vec<api::Limit>> {
    let plans = |(position, limit): (usize, &Limit)| {
        let policy = match limit.policy {
            Policy::Local => OnFailure::local().replicas(setup.replicas as u32),
            Policy::CarryOver => OnFailure::local().replicas(setup.replicas as u32).carry_over(),
            Policy::Allow => OnFailure::allow(),
            Policy::Reject => OnFailure::reject(),
        };
        let under = |&plan| {
            let made = api::Limit::new(limit_name(position), quota(limit, plan)).unwrap();
            let made = made.lockout(Duration::from_micros(limit.lockout)).on_failure(policy);
            let made = made.prefetch(Duration::from_micros(limit.prefetch));
            if limit.is_shadow { made.shadow() } else { made }
        };
        limit.plans.iter().map(under).collect()
    };
    setup.limits.iter().enumerate().map(plans).collect()
}

fn quota(limit: &Limit, plan: Plan) -> Quota {
    let rate = Quota::new(plan.limit, Duration::from_micros(limit.period)).unwrap();
    match limit.algorithm {
        Algorithm::Bucket => rate.with_burst(plan.burst),
        Algorithm::FixedWindow => rate.with_algorithm(api::Algorithm::FixedWindow),
        Algorithm::AlignedWindow => rate.with_algorithm(api::Algorithm::AlignedWindow),
        Algorithm::SlidingWindow => rate.with_algorithm(api::Algorithm::SlidingWindow),
        Algorithm::Log => rate.with_algorithm(api::Algorithm::SlidingLog),
        Algorithm::CalendarDay => Quota::per_calendar_day(plan.limit),
        Algorithm::InFlight => Quota::in_flight(plan.limit),
    }
}

fn settings(setup: &Setup, document: &[Tuning]) -> api::Settings {
    let mut settings = api::Settings::default();
    for (position, (limit, tuning)) in setup.limits.iter().zip(document).enumerate() {
        let (name, quota) = (&limit_name(position), |plan: usize| quota(limit, limit.plans[plan]));
        settings = settings.quota(name, tuning.plan.map(quota));
        settings = match tuning.mode {
            Some(Mode::Enforce) => settings.mode(name, api::Mode::Enforce),
            Some(Mode::Shadow) => settings.mode(name, api::Mode::Shadow),
            Some(Mode::Off) => settings.mode(name, api::Mode::Off),
            None => settings,
        };
        for &Override { key, plan, until, is_by_id } in &tuning.overrides {
            let key =
                if is_by_id { api::Key::from(key).id().into() } else { api::KeyOrId::from(key) };
            let quota = plan.map_or(api::Allowance::Unlimited, |plan| quota(plan).into());
            let until = until.map(|until| UNIX_EPOCH + Duration::from_micros(setup.start + until));
            settings = settings.override_key(name, key, quota, until);
        }
    }
    settings
}

impl Replica {
    pub(crate) fn new(setup: &Setup, limiter: LimiterBuilder, gate: Gate) -> Arc<Self> {
        let limiter = limiter
            .denial_cache(Duration::from_micros(setup.denial_cache))
            .max_waiting(setup.max_waiting, 10 * setup.max_waiting)
            .on_decision(super::caller::hear)
            .build();
        let replica = Self {
            layer: RateLimitLayer::builder(limiter.clone()).build().unwrap(),
            limiter,
            gate,
            limits: limits(setup),
            rule_waits: setup.limits.iter().map(|limit| limit.rule_wait).collect(),
            documents: setup.documents.iter().map(|it| settings(setup, it)).collect(),
            rule_plans: Mutex::new(vec![0; setup.limits.len()]),
        };
        replica.replace_rules();
        Arc::new(replica)
    }

    /// A request through the layer has the plans that its rules have as it comes.
    pub(crate) fn costs_of(&self, step: &Step) -> Vec<Cost> {
        let plans = self.rule_plans.lock().unwrap();
        let as_now = |&cost: &Cost| match step.verb {
            Verb::Layer => Cost { plan: plans[cost.counter.limit], ..cost },
            _ => cost,
        };
        step.costs.iter().map(as_now).collect()
    }

    pub(crate) fn limit(&self, cost: &Cost) -> &api::Limit {
        &self.limits[cost.counter.limit][cost.plan]
    }

    pub(crate) async fn call(&self, step: &Step) -> Given {
        let (limiter, first) = (&self.limiter, &step.costs[0]);
        let (limit, key) = (self.limit(first), first.counter.key);
        let charge = |cost: &Cost| {
            let charge = Charge::new(self.limit(cost), cost.counter.key).cost(cost.units);
            if cost.may_overdraw { charge.may_overdraw() } else { charge }
        };
        let charges: Vec<_> = step.costs.iter().map(charge).collect();
        let max_wait = Duration::from_micros(first.max_wait);
        let mut given = Given::default();
        let ending = |is_ok| Some(if is_ok { Ending::Done } else { Ending::Failed });
        match step.verb {
            Verb::Check => drop(limiter.check(limit, key).await),
            Verb::CheckAll => drop(limiter.check_all(charges).await),
            Verb::CheckEach => drop(limiter.check_each(charges).await),
            Verb::CheckSync => drop(limiter.check_sync(limit, key).unwrap()),
            Verb::Reserve => given.admission = limiter.reserve(charges).await.ok(),
            Verb::Hold => given._hold = limiter.hold(limit, key).await.ok(),
            Verb::Acquire => given.admission = limiter.acquire(charges, max_wait).await.ok(),
            Verb::Layer => {
                // No hook hears of a request to which the settings leave no rule.
                given.ending = ending(true).filter(|_| !self.documents.is_empty());
                let response = self.layer.layer(service_fn(hand_back)).oneshot(request(step)).await;
                let (mut head, _) = response.unwrap().into_parts();
                (given.admission, given._hold) =
                    (head.extensions.remove(), head.extensions.remove());
            }
            Verb::Pace => {
                let pace = PaceLayer::new(limiter.clone(), limit.clone()).key(key::constant(key));
                let client = pace.max_wait(max_wait).layer(service_fn(hand_back));
                let response = client.oneshot(request(step)).await;
                given._hold = response.ok().and_then(|mut it| it.extensions_mut().remove());
            }
            Verb::Peek => {
                drop(limiter.peek_all(charges).await);
                given.ending = ending(true);
            }
            Verb::Usage => given.ending = ending(limiter.usage(limit, key).await.is_ok()),
            Verb::Charge => {
                given.charged = Some(limiter.charge(limit, key, first.units).await);
                given.ending = ending(true);
            }
            Verb::Reset => given.ending = ending(limiter.reset(limit, key).await.is_ok()),
            Verb::Pause => {
                let paused = limiter.pause(limit, key, Duration::from_micros(step.lasts)).await;
                given.ending = ending(paused.is_ok());
            }
            Verb::Flush => given.ending = ending(limiter.flush().await.is_ok()),
            Verb::Apply(document) => {
                assert_eq!(limiter.apply(&self.documents[document]).unwrap(), [""; 0]);
                given.ending = ending(true);
            }
            Verb::ReplaceRules => {
                self.rule_plans.lock().unwrap()[first.counter.limit] = first.plan;
                self.replace_rules();
                given.ending = ending(true);
            }
        }
        given
    }

    fn replace_rules(&self) {
        let plans = self.rule_plans.lock().unwrap().clone();
        let rule = |(limit, plan): (usize, usize)| {
            let cost_of = move |head: &Parts| {
                let costs = head.extensions.get::<Vec<Cost>>()?;
                costs.iter().copied().find(|cost| cost.counter.limit == limit)
            };
            let key = key::from_fn(move |head| Some(cost_of(head)?.counter.key));
            Rule::from_limit(self.limits[limit][plan].clone(), key)
                .when(move |head| cost_of(head).is_some())
                .cost_from(move |head| cost_of(head).map_or(1, |cost| cost.units))
                .max_wait(Duration::from_micros(self.rule_waits[limit]))
                .with_receipt()
        };
        self.layer.replace_rules(plans.into_iter().enumerate().map(rule)).unwrap();
    }
}

fn request(step: &Step) -> Request<String> {
    let mut request = Request::builder().extension(step.costs.clone());
    if let Some(Timeout { millis, is_grpc }) = step.timeout {
        let content_type = if is_grpc { "application/grpc" } else { "text/plain" };
        request = request
            .header("grpc-timeout", format!("{millis}m"))
            .header("content-type", content_type);
    }
    request.body(String::new()).unwrap()
}

/// Gives the caller what the layer gave the handler.
async fn hand_back(request: Request<String>) -> Result<Response<String>, Infallible> {
    let mut response = Response::new(String::new());
    *response.extensions_mut() = request.into_parts().0.extensions;
    Ok(response)
}
