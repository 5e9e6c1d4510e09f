//! Asking whichever of several servers answers.

use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::timeout;

use crate::error::Error;

/// How long a server may be silent before the next is asked as well.
const HEAD_START: Duration = Duration::from_millis(100);

/// The first success, or else the first error. Attempts start in order, each when the one before has
/// failed or is slow, so that a frozen server costs little and a sound one is the only one asked.
pub(super) async fn first_success<T>(
    attempts: impl IntoIterator<Item: Future<Output = Result<T, Error>>>,
) -> Result<T, Error> {
    let (mut waiting, mut running) = (attempts.into_iter(), FuturesUnordered::new());
    let mut first_error = None;
    loop {
        running.extend(waiting.next());
        match timeout(HEAD_START, running.next()).await {
            Ok(Some(Ok(answer))) => return Ok(answer),
            Ok(Some(Err(error))) => first_error = first_error.or(Some(error)),
            Ok(None) => {
                return Err(first_error.unwrap_or_else(|| Error::unavailable("no server is known")));
            }
            Err(_slow) => {}
        }
    }
}
