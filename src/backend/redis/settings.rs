//! The builder's settings that are not about reaching the server.

use std::ops::Deref;

use crate::backend::remote;

#[derive(Debug, Default)]
pub(super) struct Settings {
    pub(super) common: remote::Settings,
    pub(super) is_sharded: bool,
}

impl Deref for Settings {
    type Target = remote::Settings;

    fn deref(&self) -> &remote::Settings {
        &self.common
    }
}
