//! Everything that holds while the backend is well.

#[path = "../support/mod.rs"]
mod support;

mod addresses;
mod api;
mod calendar;
mod chart;
mod conformance;
mod denial_cache;
mod drawn;
mod examples;
mod fallback;
mod gateway;
mod guide;
mod in_flight;
mod key_warnings;
mod keys;
mod layer;
mod memory;
#[cfg(feature = "metrics")]
mod meters;
mod modules;
mod on_call;
mod outages;
mod pace;
mod picture;
mod postgres;
mod prefetch;
mod proxies;
mod quota_text;
mod races;
mod redis_calls;
mod redis_logs;
mod sockets;
mod stored_format;
mod stores;
mod waiting;
