//! Values that a slot refers to by a small number.

use std::ops::{Index, IndexMut};

/// A value's index in its pool. There are enough for every counter of a backend, so a shard never runs
/// out. The type is packed so that a slot can hold one beside a tag.
#[derive(Clone, Copy, Debug, Default)]
#[repr(Rust, packed)]
pub(super) struct Handle(pub(super) u32);

/// The `slab` crate adds a tag to each value and grows by doubling, which together would make a key with a
/// receipt a third larger.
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
        Handle(u32::try_from(self.values.len() - 1).expect("the cap on counters is far lower"))
    }

    /// Frees the handle. The value is not dropped until the handle is used again, so empty it first if it
    /// holds memory.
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
        &self.values[handle.0 as usize]
    }
}

impl<T> IndexMut<Handle> for Pool<T> {
    #[inline]
    fn index_mut(&mut self, handle: Handle) -> &mut T {
        &mut self.values[handle.0 as usize]
    }
}
