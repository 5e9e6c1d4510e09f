//! Values that a slot refers to by a small number.

use std::num::NonZeroU16;
use std::ops::{Index, IndexMut};

/// The most values in a pool, and so the most counters in a shard.
pub(super) const MAX_HANDLES: usize = u16::MAX as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Handle(pub(super) NonZeroU16);

impl Handle {
    #[inline]
    fn index(self) -> usize {
        usize::from(self.0.get()) - 1
    }
}

/// Unlike the `slab` crate's, it adds no tag to a value and does not double, which together would
/// cost a key with a receipt a third more.
#[derive(Debug)]
pub(super) struct Pool<T> {
    values: Vec<T>,
    free: Vec<Handle>,
}

impl<T> Pool<T> {
    pub(super) fn insert(&mut self, value: T) -> Handle {
        if let Some(handle) = self.free.pop() {
            self[handle] = value;
            return handle;
        }
        if self.values.len() == self.values.capacity() {
            self.values.reserve_exact(self.values.len() / 8 + 1);
        }
        self.values.push(value);
        let number = u16::try_from(self.values.len()).ok().and_then(NonZeroU16::new);
        Handle(number.expect("a shard holds fewer counters than there are handles"))
    }

    /// The value stays until its place is used again, so empty one that holds memory first.
    pub(super) fn remove(&mut self, handle: Handle) {
        self.free.push(handle);
        if self.free.len() == self.values.len() {
            *self = Self::default();
        }
    }

    /// Every value, with those that were removed and are still there.
    pub(super) fn values_mut(&mut self) -> &mut [T] {
        &mut self.values
    }
}

impl<T> Default for Pool<T> {
    fn default() -> Self {
        Self { values: Vec::new(), free: Vec::new() }
    }
}

impl<T> Index<Handle> for Pool<T> {
    type Output = T;

    #[inline]
    fn index(&self, handle: Handle) -> &T {
        &self.values[handle.index()]
    }
}

impl<T> IndexMut<Handle> for Pool<T> {
    #[inline]
    fn index_mut(&mut self, handle: Handle) -> &mut T {
        &mut self.values[handle.index()]
    }
}
