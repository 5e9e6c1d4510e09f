//! The builder's settings that are not about reaching the server.

use std::ops::{Deref, DerefMut};

use crate::backend::remote;

#[derive(Debug, Default)]
pub(super) struct RedisSettings {
    pub(super) common: remote::Settings,
    pub(super) is_sharded: bool,
}

impl Deref for RedisSettings {
    type Target = remote::Settings;

    fn deref(&self) -> &remote::Settings {
        &self.common
    }
}

impl DerefMut for RedisSettings {
    fn deref_mut(&mut self) -> &mut remote::Settings {
        &mut self.common
    }
}
