//! A graceful shutdown, for the examples that count on a server.

use std::time::Duration;

use futures_util::FutureExt;

/// How long the requests that are under way get to finish.
const GRACE: Duration = Duration::from_secs(5);

/// Resolves at Ctrl-C, or at the SIGTERM with which an orchestrator stops a process.
pub(crate) fn requested() -> std::io::Result<impl Future<Output = ()> + Clone + Send> {
    #[cfg(unix)]
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_shutdown()?;
    let either = async move {
        tokio::select! {
            _ = tokio::signal::ctrl_c() => {}
            _ = terminate.recv() => {}
        }
    };
    Ok(either.shared())
}

/// Runs a server that ends gracefully at `stop`, but lets no idle client hold it up for long.
///
/// Connections that outlast the grace period run on until their runtime is dropped. If they can hold
/// a slot or a meter, drop it before flushing the limiter, as the gateway does.
pub(crate) async fn drain<E>(
    server: impl IntoFuture<Output = Result<(), E>>,
    stop: impl Future<Output = ()>,
) -> Result<(), E> {
    tokio::select! {
        result = server => result,
        () = stop.then(|()| tokio::time::sleep(GRACE)) => Ok(()),
    }
}
