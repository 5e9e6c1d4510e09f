//! A limiter's settings, which are swapped while requests read them.

use std::fmt;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use arc_swap::{ArcSwap, Guard};

use super::Settings;
use super::review::{Declaration, KnownLimit, Review};
use super::table::Table;
use crate::clock::Clock;
use crate::error::Error;

#[derive(Default)]
pub(crate) struct Tuner {
    /// False while the table is empty, which spares requests loading it.
    has_settings: AtomicBool,
    table: ArcSwap<Table>,
    /// It grows after each swap, so whoever reads it and then the table has a table at least that new.
    version: AtomicU64,
    /// Held while a table is made from the last one. No request takes it.
    applying: Mutex<()>,
    declared: Mutex<Vec<Weak<[KnownLimit]>>>,
}

impl Tuner {
    /// All that a limiter with no settings pays for them.
    #[inline]
    pub(crate) fn has_settings(&self) -> bool {
        self.has_settings.load(Relaxed)
    }

    #[inline]
    pub(crate) fn table(&self) -> Option<Guard<Arc<Table>>> {
        self.has_settings().then(|| self.table.load())
    }

    pub(crate) fn version(&self) -> u64 {
        self.version.load(SeqCst)
    }

    /// Returns the warnings.
    pub(crate) fn apply(&self, settings: &Settings, clock: &Clock) -> Result<Vec<String>, Error> {
        settings.check_bounds()?;
        let declared: Vec<_> = lock(&self.declared).iter().filter_map(Weak::upgrade).collect();
        let Review { warnings, with_fresh_counters } = Review::of(settings, &declared);

        let applying = lock(&self.applying);
        let last = self.table.load_full();
        let table = last.followed_by(settings, clock, |name| with_fresh_counters.contains(name));
        let has_settings = !table.is_empty();
        self.table.store(Arc::new(table));
        self.has_settings.store(has_settings, SeqCst);
        self.version.fetch_add(1, SeqCst);
        drop(applying);
        Ok(warnings)
    }

    pub(crate) fn declare(&self, limits: impl Iterator<Item = KnownLimit>) -> Declaration {
        let (declaration, mut declared) = (Declaration::from_iter(limits), lock(&self.declared));
        // Only when the list would grow, so that building many layers stays linear.
        if declared.len() == declared.capacity() {
            declared.retain(|it| it.strong_count() > 0);
        }
        declared.push(Arc::downgrade(&declaration));
        declaration
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl fmt::Debug for Tuner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tuner").field("version", &self.version()).finish_non_exhaustive()
    }
}
