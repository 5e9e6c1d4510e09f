//! What to do without the backend.

use std::num::NonZeroU32;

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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OnFailure {
    pub(crate) policy: Policy,
    pub(crate) replicas: Option<NonZeroU32>,
}

impl OnFailure {
    /// Goes on limiting in this process's memory, at the quota divided by
    /// [`replicas`](Self::replicas).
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
