use std::cell::RefCell;
use std::io::{self, Write};
use std::sync::Once;

use tracing_subscriber::{filter::Targets, fmt, prelude::*};

thread_local! {
    static TEXT: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// What the crate logs on this thread, which under `#[tokio::test]` includes its tasks.
///
/// The subscriber is global because tracing caches, for all threads, whether an event is wanted.
pub(crate) struct Logs;

impl Logs {
    pub(crate) fn capture() -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            let ours = Targets::new().with_target("tower_quota", tracing::Level::DEBUG);
            let format = fmt::layer().with_ansi(false).with_writer(|| Logs);
            tracing_subscriber::registry().with(format).with(ours).init();
        });
        TEXT.set(Some(String::new()));
        Self
    }

    pub(crate) fn lines_with(&self, text: &str) -> usize {
        TEXT.with_borrow(|all| {
            all.iter().flat_map(|all| all.lines()).filter(|it| it.contains(text)).count()
        })
    }
}

impl Write for Logs {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        TEXT.with_borrow_mut(|all| {
            all.as_mut().map(|all| all.push_str(&String::from_utf8_lossy(bytes)))
        });
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
