//! Every way of asking a limiter for a decision. They must all give the same one.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Request, Response};
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{Admission, Charge, Decision, Limit, Limiter, ManualClock, MemoryBackend};
use tower_quota::{RateLimitLayer, Rule, key};

use super::Kind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Way {
    Reserve,
    Acquire,
    LayerWithReceipts,
    Layer,
    CheckAll,
    CheckAllSync,
    Check,
    CheckSync,
    Hold,
}

impl Way {
    pub(super) const ALL: [Self; 9] = {
        use Way::*;
        [Reserve, Acquire, LayerWithReceipts, Layer, CheckAll, CheckAllSync, Check, CheckSync, Hold]
    };

    pub(super) fn gives_receipts(self) -> bool {
        self <= Self::LayerWithReceipts
    }

    /// Whether it asks for one unit of one limit.
    pub(super) fn is_for_one_unit(self) -> bool {
        self >= Self::Check
    }
}

pub(super) struct Asked {
    pub(super) limit: Limit,
    pub(super) key: u64,
    pub(super) cost: u64,
}

#[derive(Default)]
pub(super) struct Told {
    pub(super) is_admitted: bool,
    /// Without a hook, a layer or a hold tells no more than whether it admitted.
    pub(super) decision: Option<Decision>,
    pub(super) admission: Option<Admission>,
}

/// A limiter, and what its hook last heard.
pub(super) struct Player {
    pub(super) limiter: Limiter,
    is_in_memory: bool,
    heard: Arc<Mutex<Option<Decision>>>,
}

impl Player {
    pub(super) fn with_hook(kind: Kind, clock: &ManualClock) -> Self {
        let heard = Arc::<Mutex<_>>::default();
        let hook = heard.clone();
        let limiter = kind.limiter(Some(clock.clone())).denial_cache(Duration::ZERO);
        let limiter = limiter.on_decision(move |it| *hook.lock().unwrap() = Some(it.clone()));
        Self { limiter: limiter.build(), is_in_memory: kind == Kind::Memory, heard }
    }

    pub(super) fn without_hook(clock: &ManualClock) -> Self {
        let limiter = Limiter::new(MemoryBackend::new().clock(clock.clone()));
        Self { limiter, is_in_memory: true, heard: Arc::default() }
    }

    pub(super) async fn ask(&self, way: Way, asked: &[Asked]) -> Told {
        let limiter = &self.limiter;
        let charges = asked.iter().map(|it| Charge::new(&it.limit, it.key).cost(it.cost));
        let mut told = match (way, asked.first()) {
            (Way::Acquire, _) => limiter.acquire(charges, Duration::ZERO).await.into(),
            (Way::CheckAllSync, _) if self.is_in_memory => {
                limiter.check_all_sync(charges).unwrap().into()
            }
            (Way::CheckAll | Way::CheckAllSync, _) => limiter.check_all(charges).await.into(),
            (Way::Reserve, _) | (_, None) => limiter.reserve(charges).await.into(),
            (Way::Layer | Way::LayerWithReceipts, _) => self.through_a_layer(way, asked).await,
            (Way::CheckSync, Some(it)) if self.is_in_memory => {
                limiter.check_sync(&it.limit, it.key).unwrap().into()
            }
            (Way::Check | Way::CheckSync, Some(it)) => {
                limiter.check(&it.limit, it.key).await.into()
            }
            (Way::Hold, Some(it)) => match limiter.hold(&it.limit, it.key).await {
                Ok(_) => Told { is_admitted: true, ..Told::default() },
                Err(denial) => denial.decision().clone().into(),
            },
        };
        if let Some(heard) = self.heard.lock().unwrap().take() {
            assert_eq!(
                *told.decision.get_or_insert(heard.clone()),
                heard,
                "the hook heard another"
            );
        }
        told
    }

    async fn through_a_layer(&self, way: Way, asked: &[Asked]) -> Told {
        let rule = |&Asked { ref limit, key, cost }: &Asked| {
            let rule = Rule::from_limit(limit.clone(), key::constant(key));
            let rule = if cost == 1 { rule } else { rule.cost_from(move |_| cost) };
            if way.gives_receipts() { rule.with_receipt() } else { rule }
        };
        let layer = RateLimitLayer::builder(self.limiter.clone()).rules(asked.iter().map(rule));
        let hand_back = service_fn(async |request: Request<()>| {
            let mut response = Response::new(String::new());
            *response.extensions_mut() = request.into_parts().0.extensions;
            Ok::<_, Infallible>(response)
        });
        let service = layer.build().unwrap().layer(hand_back);
        let mut response = service.oneshot(Request::new(())).await.unwrap();
        let admission: Option<Admission> = response.extensions_mut().remove();
        let decision = admission.as_ref().map(|it| it.decision().clone());
        Told { is_admitted: response.status() == 200, decision, admission }
    }
}

impl From<Decision> for Told {
    fn from(decision: Decision) -> Self {
        Self { is_admitted: decision.is_admitted(), decision: Some(decision), admission: None }
    }
}

impl From<Result<Admission, tower_quota::Denial>> for Told {
    fn from(result: Result<Admission, tower_quota::Denial>) -> Self {
        let decision = result.as_ref().map_or_else(|denial| denial.decision(), |ok| ok.decision());
        let told: Self = decision.clone().into();
        Self { admission: result.ok(), ..told }
    }
}
