//! What an operator uses: keys by name, the top keys, and settings.

mod document;
mod key_text;
mod playground;
mod settings;
mod top_keys;

use tower_quota::{Limiter, LimiterBuilder, ManualClock, MemoryBackend, Settings};

fn json(text: &str) -> Settings {
    serde_json::from_str(text).unwrap()
}

fn in_memory() -> (LimiterBuilder, ManualClock) {
    let clock = ManualClock::new();
    (Limiter::builder(MemoryBackend::new().clock(clock.clone())), clock)
}
