use std::cell::RefCell;
use std::io::{self, Write};
use std::sync::{Mutex, Once};

use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use super::Port;

/// What the backends' own thread has logged, for every test.
static BACKEND_TEXT: Mutex<String> = Mutex::new(String::new());

thread_local! {
    static TEXT: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// What the crate logs on this thread, which under `#[tokio::test]` includes its tasks.
///
/// The subscriber is global because tracing caches, for all threads, whether an event is wanted.
pub(crate) struct Logs {
    backend_text_start: usize,
}

struct Sink;

impl Logs {
    pub(crate) fn capture() -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            let ours = Targets::new().with_target("tower_quota", tracing::Level::DEBUG);
            let format = fmt::layer().with_ansi(false).with_writer(|| Sink);
            tracing_subscriber::registry().with(format).with(ours).init();
        });
        TEXT.set(Some(String::new()));
        Self { backend_text_start: BACKEND_TEXT.lock().unwrap().len() }
    }

    pub(crate) fn lines_with(&self, text: &str) -> usize {
        TEXT.with_borrow(|all| {
            all.iter().flat_map(|all| all.lines()).filter(|it| it.contains(text)).count()
        })
    }

    /// The lines about the backend at this port, from this thread or the backends' own.
    pub(crate) fn backend_lines_with(&self, port: &Port, text: &str) -> usize {
        // The reports of all backends share one thread, and a flush waits for those before it.
        let backend = tower_quota::RedisBackend::builder(port.url()).connect_lazy().unwrap();
        let flush = async move { tower_quota::Limiter::new(backend).flush().await };
        let runtime = || tokio::runtime::Builder::new_current_thread().build().unwrap();
        std::thread::spawn(move || runtime().block_on(flush)).join().unwrap().unwrap();
        let all = TEXT.with_borrow(Clone::clone).unwrap_or_default()
            + &BACKEND_TEXT.lock().unwrap()[self.backend_text_start..];
        let address = format!("127.0.0.1:{}", port.number);
        all.lines().filter(|line| line.contains(&address) && line.contains(text)).count()
    }
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if std::thread::current().name() == Some("tower-quota") {
            BACKEND_TEXT.lock().unwrap().push_str(&String::from_utf8_lossy(bytes));
        }
        TEXT.with_borrow_mut(|all| {
            all.as_mut().map(|all| all.push_str(&String::from_utf8_lossy(bytes)))
        });
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
