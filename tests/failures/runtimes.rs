//! Whatever becomes of the application's runtimes, Redis decides.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake};
use std::thread::{self, Thread};

use tokio::runtime::{Builder, Runtime};
use tower_quota::{Limiter, OnFailure};

use crate::load::Distant;
use crate::support::{PATIENCE, Server, block_until, limit, seconds};

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn block_on_without_tokio<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut future, waker) = (pin!(future), Arc::new(Unpark(thread::current())).into());
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

#[test]
fn a_runtime_that_sits_idle_holds_up_no_other() {
    let (server, limit, first) = (Server::start(), limit("9/h"), runtime());
    let limiter = Limiter::new(first.block_on(server.backend().connect()).unwrap());
    assert_eq!(first.block_on(limiter.check(&limit, 1)).remaining(), Some(8));
    let decision = runtime().block_on(limiter.check(&limit, 1));
    assert_eq!((decision.remaining(), decision.is_fallback()), (Some(7), false));
}

#[test]
fn short_lived_runtimes_on_four_threads_admit_exactly_the_quota() {
    let (server, limit) = (Server::start(), limit("1000/day fixed-window"));
    let limiter = Limiter::new(server.backend().deadline(PATIENCE).connect_lazy().unwrap());
    let burst = || async {
        let decisions = futures_util::future::join_all((0..10).map(|_| limiter.check(&limit, 1)));
        decisions.await.iter().filter(|decision| decision.is_admitted()).count()
    };
    let admitted: usize = thread::scope(|scope| {
        let client = || (0..40).map(|_| runtime().block_on(burst())).sum::<usize>();
        [(); 4].map(|()| scope.spawn(client)).into_iter().map(|it| it.join().unwrap()).sum()
    });
    assert_eq!(admitted, 1_000);
}

#[tokio::test]
async fn a_pause_in_the_application_is_no_outage() {
    let (redis, limit) = (Distant::at(seconds(0.005)), limit("1/h"));
    let backend = redis.backend().connect().await.unwrap();
    let limiter = Limiter::builder(backend).on_failure(OnFailure::allow()).build();
    for key in 0..4 {
        assert!(limiter.check(&limit, key).await.is_admitted());
        let pause = async { thread::sleep(seconds(0.25)) };
        let (decision, ()) = futures_util::future::join(limiter.check(&limit, key), pause).await;
        assert!(!decision.is_admitted() && !decision.is_fallback(), "{decision:?}");
    }
}

#[test]
fn it_needs_no_runtime_and_its_connection_outlives_no_handle() {
    let (server, limit) = (Server::start(), limit("9/h"));
    let backend = block_on_without_tokio(server.backend().deadline(PATIENCE).connect()).unwrap();
    let limiter = Limiter::new(backend);
    let decision = block_on_without_tokio(limiter.check(&limit, 1));
    assert_eq!((decision.remaining(), decision.is_fallback()), (Some(8), false));
    block_on_without_tokio(limiter.flush()).unwrap();

    drop(limiter);
    block_until("it closes", || server.info_has("INFO clients", "connected_clients:1\r"));
}

#[test]
fn a_paused_tokio_clock_makes_no_time_pass() {
    let (redis, limit) = (Distant::at(seconds(0.005)), limit("9/h"));
    let paused = Builder::new_current_thread().enable_all().start_paused(true).build().unwrap();
    let limiter = Limiter::new(paused.block_on(redis.backend().connect()).unwrap());
    assert!(!paused.block_on(limiter.check(&limit, 1)).is_fallback());
}

#[cfg(target_os = "linux")]
#[test]
fn a_thousand_backends_share_one_thread() {
    let server = Server::start();
    let _limiters: Vec<_> =
        (0..1_000).map(|_| Limiter::new(server.backend().connect_lazy().unwrap())).collect();
    let is_ours = |task: &std::io::Result<std::fs::DirEntry>| {
        let name = std::fs::read_to_string(task.as_ref().unwrap().path().join("comm"));
        name.is_ok_and(|name| name == "tower-quota\n")
    };
    let threads = || std::fs::read_dir("/proc/self/task").unwrap().filter(is_ours).count();
    // Another runs for a moment whenever some test's backend has something to log.
    crate::support::block_until("there is one thread", || threads() == 1);
}
