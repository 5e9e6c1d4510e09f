//! The task that tells the backend of releases, renews the leases, and repeats what failed.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::{FutureExt, select};
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::{Instant, timeout_at};

use crate::backend::remote::RemoteCounters;
use crate::clock;

/// A lease outlasts two renewals that fail.
const RENEWALS_PER_LEASE: u32 = 3;
const RETRY_AFTER: Duration = Duration::from_millis(200);
/// The fewest releases that may be under way at once.
const MIN_RELEASES: usize = 1_024;
/// Renewals get a quarter of what the backend can have under way, so that decisions barely wait for
/// them, and at least this many.
const MIN_RENEWALS: usize = 64;

/// Ends when no account is left. Until then it keeps the backend's connections open.
pub(super) async fn keep(remote: RemoteCounters, lease: Duration) {
    let (leases, length) = (remote.leases(), clock::micros(lease));
    let renew_every = lease / RENEWALS_PER_LEASE;
    let (mut renew_at, mut retry_at) = (Instant::now() + renew_every, Instant::now());
    let (mut releases, mut renewals) = (FuturesUnordered::new(), FuturesUnordered::new());
    loop {
        while let Some(Some(_)) = releases.next().now_or_never() {}
        while let Some(Some(_)) = renewals.next().now_or_never() {}
        let mut messages = Vec::new();
        let releases_now = {
            let at_once = remote.useful_concurrency();
            let (now, mut ledger) = (Instant::now(), leases.ledger());
            if ledger.is_empty() {
                ledger.is_kept = false;
                return;
            }
            if now >= renew_at {
                ledger.begin_renewals(renew_every);
                renew_at = now + renew_every;
            }
            if now >= retry_at {
                ledger.begin_retries();
                retry_at = now + RETRY_AFTER.min(renew_every);
            }
            let room = at_once.max(MIN_RELEASES).saturating_sub(releases.len());
            messages.extend(std::iter::from_fn(|| ledger.next_due(length)).take(room));
            let releases_now = messages.len();
            let room = (at_once / 4).max(MIN_RENEWALS).saturating_sub(renewals.len());
            messages.extend(std::iter::from_fn(|| ledger.next_renewal(length)).take(room));
            releases_now
        };
        let mut sent = messages.into_iter().map(|message| remote.send_lease(&message));
        releases.extend(sent.by_ref().take(releases_now));
        renewals.extend(sent);

        let ended = std::future::poll_fn(|cx| {
            let has_ended = |sent: &mut FuturesUnordered<_>| {
                !sent.is_empty() && sent.poll_next_unpin(cx).is_ready()
            };
            let has_any_ended = [&mut releases, &mut renewals].into_iter().any(has_ended);
            if has_any_ended { std::task::Poll::Ready(()) } else { std::task::Poll::Pending }
        });
        let _ =
            timeout_at(renew_at.min(retry_at), select(pin!(ended), pin!(leases.news.notified())))
                .await;
        // In an outage every message fails at once, and other tasks need the thread too.
        tokio::task::yield_now().await;
    }
}
