//! Authentication, which looks up the account and its plan for the rules behind it.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use http::{Request, header::AUTHORIZATION};
use tower_quota::{Allowance, Quota};

#[derive(Clone)]
pub(crate) struct Account {
    pub(crate) id: u64,
    plan: Plan,
    boost: Option<Boost>,
}

#[derive(Clone)]
enum Plan {
    Free,
    Pro,
    Enterprise,
}

/// A higher allowance that support has granted for a while.
#[derive(Clone)]
struct Boost {
    hourly: Quota,
    until: SystemTime,
}

impl Account {
    pub(crate) fn hourly(&self) -> Allowance {
        match (&self.boost, &self.plan) {
            (Some(boost), _) if SystemTime::now() < boost.until => boost.hourly.into(),
            (_, Plan::Free) => Allowance::Default,
            (_, Plan::Pro) => Quota::per_hour(10_000).into(),
            (_, Plan::Enterprise) => Allowance::Unlimited,
        }
    }
}

/// In place of a database.
static ACCOUNTS: LazyLock<[(&str, Account); 5]> = LazyLock::new(|| {
    let day = Duration::from_secs(24 * 60 * 60);
    let boost = |until| Some(Boost { hourly: Quota::per_hour(500), until });
    [
        ("free-key", Account { id: 1, plan: Plan::Free, boost: None }),
        ("pro-key", Account { id: 2, plan: Plan::Pro, boost: None }),
        ("enterprise-key", Account { id: 3, plan: Plan::Enterprise, boost: None }),
        ("boosted-key", Account { id: 4, plan: Plan::Free, boost: boost(SystemTime::now() + day) }),
        ("lapsed-key", Account { id: 5, plan: Plan::Free, boost: boost(SystemTime::now() - day) }),
    ]
});

pub(crate) fn authenticate<B>(mut request: Request<B>) -> Request<B> {
    let header = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    let token = header.and_then(|header| header.strip_prefix("Bearer "));
    if let Some((_, account)) = ACCOUNTS.iter().find(|(key, _)| Some(*key) == token) {
        request.extensions_mut().insert(account.clone());
    }
    request
}

pub(crate) fn password_is_right(account: &str, password: &str) -> bool {
    (account, password) == ("ada", "correct horse")
}
