//! What to do without the backend.

use std::{fmt, num::NonZeroU32, str::FromStr};

use crate::error::{Error, quoted};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Policy {
    #[default]
    Local,
    Allow,
    Reject,
}

/// What a limit does while Redis cannot answer. The default is [`local`](Self::local).
///
/// Set it on the [limiter](crate::LimiterBuilder::on_failure), and override it on a
/// [limit](crate::Limit::on_failure).
///
/// The text form, for `FromStr`, `Display` and serde, is `local`, `allow` or `reject`, and then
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

    /// Admits without counting.
    ///
    /// A request that only finds the queue to a healthy Redis full is limited locally instead, so
    /// that a flood cannot open the door for itself.
    pub const fn allow() -> Self {
        Self { policy: Policy::Allow, replicas: None }
    }

    /// Refuses with 503 or `UNAVAILABLE`. One rejecting limit rejects the whole request.
    pub const fn reject() -> Self {
        Self { policy: Policy::Reject, replicas: None }
    }

    /// How many processes share the quota. Each allows its share, rounded up, when it limits
    /// locally. Left out or 0, a limit takes the limiter's number, and a limiter takes 1.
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
                "invalid failure policy {}: write local, allow, reject or \"local replicas 3\"",
                quoted(text)
            ))
        })
    }
}

fn parse(text: &str) -> Option<OnFailure> {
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
