//! What to do without the backend.

use std::{fmt, num::NonZeroU32, str::FromStr};

use crate::error::{Error, quoted};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Policy {
    #[default]
    Local,
    CarryOver,
    Allow,
    Reject,
}

/// What a limit does while a shared backend, such as Redis, cannot answer. The default is
/// [`local`](Self::local).
///
/// Set it on the [limiter](crate::LimiterBuilder::on_failure), and override it on a
/// [limit](crate::Limit::on_failure).
///
/// The text form, for `FromStr`, `Display` and serde, is `local`, `local carry-over`, `allow` or
/// `reject`, and then
/// perhaps `replicas N`.
///
/// ```
/// use tower_quota::OnFailure;
///
/// assert_eq!("local replicas 3".parse::<OnFailure>()?, OnFailure::local().replicas(3));
/// # Ok::<(), tower_quota::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OnFailure {
    pub(crate) policy: Policy,
    pub(crate) replicas: Option<NonZeroU32>,
}

impl OnFailure {
    /// Goes on limiting in this process's memory, at the quota divided by
    /// [`replicas`](Self::replicas). A [calendar](crate::Quota::per_month) quota's share is also spread
    /// evenly over its period, so that an outage hands out no second month.
    pub const fn local() -> Self {
        Self { policy: Policy::Local, replicas: None }
    }

    /// Makes a [`local`](Self::local) policy keep one quota while the backend comes and goes. It does
    /// nothing to the other policies.
    ///
    /// Each replica remembers what the backend last said was left, and in an outage allows its share of
    /// that. What it admits is charged to the backend afterwards. The
    /// [guide](crate::guide::operations#carrying-over) gives the bounds.
    ///
    /// ```
    /// # use tower_quota::test_util::FaultyBackend;
    /// # use tower_quota::{Limit, Limiter, MemoryBackend, OnFailure, Quota};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let backend = FaultyBackend::new(MemoryBackend::new());
    /// let limiter = Limiter::builder(backend.clone()).on_failure(OnFailure::local().carry_over()).build();
    /// let exports = Limit::new("exports", Quota::per_day(10))?;
    ///
    /// limiter.charge(&exports, "ada", 7).await;
    /// backend.fail();
    /// assert_eq!(limiter.check(&exports, "ada").await.remaining(), Some(2));
    /// backend.recover();
    /// assert_eq!(limiter.usage(&exports, "ada").await?.used(), 8);
    /// # Ok(())
    /// # }
    /// ```
    #[must_use]
    pub const fn carry_over(mut self) -> Self {
        if matches!(self.policy, Policy::Local) {
            self.policy = Policy::CarryOver;
        }
        self
    }

    /// Admits without counting.
    ///
    /// If the backend is well but overloaded, a request that it has no time for is limited locally
    /// instead. Otherwise a client could lift its own limit by sending a flood.
    pub const fn allow() -> Self {
        Self { policy: Policy::Allow, replicas: None }
    }

    /// Refuses with 503 or `UNAVAILABLE`. One rejecting limit rejects the whole request.
    pub const fn reject() -> Self {
        Self { policy: Policy::Reject, replicas: None }
    }

    /// How many processes share the quota. Each allows its share, rounded up, when it limits
    /// locally. If this is left out or is 0, a limit's policy uses the limiter's number, and the
    /// limiter's uses 1.
    ///
    /// ```
    /// # use tower_quota::test_util::FaultyBackend;
    /// # use tower_quota::{Limit, Limiter, MemoryBackend, OnFailure, Quota};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let backend = FaultyBackend::new(MemoryBackend::new());
    /// let policy = OnFailure::local().replicas(3);
    /// # let limiter = Limiter::builder(backend.clone()).on_failure(policy).build();
    /// let searches = Limit::new("searches", Quota::per_hour(100))?;
    ///
    /// backend.fail();
    /// let decision = limiter.check(&searches, "ada").await;
    /// assert!(decision.is_fallback());
    /// assert_eq!(decision.outcomes()[0].quota().limit(), 34);
    /// # Ok(())
    /// # }
    /// ```
    #[must_use]
    pub const fn replicas(mut self, replicas: u32) -> Self {
        self.replicas = NonZeroU32::new(replicas);
        self
    }
}

impl fmt::Display for OnFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.policy {
            Policy::Local => "local",
            Policy::CarryOver => "local carry-over",
            Policy::Allow => "allow",
            Policy::Reject => "reject",
        })?;
        self.replicas.map_or(Ok(()), |replicas| write!(f, " replicas {replicas}"))
    }
}

impl FromStr for OnFailure {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse(&text.to_lowercase()).ok_or_else(|| {
            Error::invalid(format!(
                "invalid failure policy {}: write local, allow, reject or \"local replicas 3\", and add \
                 carry-over to local if you want it",
                quoted(text)
            ))
        })
    }
}

fn parse(text: &str) -> Option<OnFailure> {
    let spellings = ["carry-over", "carry_over", "carry over", "carryover"];
    if let Some((before, after)) = spellings.into_iter().find_map(|it| text.split_once(it)) {
        let rest = format!("{before} {after}");
        let local = parse_without_carry_over(&rest)
            .or_else(|| parse_without_carry_over(&format!("local {rest}")))?;
        return (local.policy == Policy::Local).then(|| local.carry_over());
    }
    parse_without_carry_over(text)
}

fn parse_without_carry_over(text: &str) -> Option<OnFailure> {
    let words = text.split(|c: char| c.is_whitespace() || ",;=:".contains(c));
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    let (policy, replicas) = match words[..] {
        [policy] => (policy, 0),
        [policy, "replicas", count] | [policy, count, "replicas" | "replica"] => {
            (policy, count.parse().ok()?)
        }
        _ => return None,
    };
    let policies = [OnFailure::local(), OnFailure::allow(), OnFailure::reject()];
    Some(policies.into_iter().find(|it| it.to_string() == policy)?.replicas(replicas))
}

serde_as_text!(OnFailure);
