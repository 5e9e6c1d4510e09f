//! The key under which a remote backend keeps a counter.

use std::fmt::Write;

use crate::identity::KeyId;
use crate::quota::Quota;

/// Changes whenever a stored value does, so that two formats never share a key.
const FORMAT_VERSION: &str = "1";

/// `prefix:1:{digest}:name:algorithm:period`. The braces make the digest Redis Cluster's hash tag.
pub(crate) fn stored_key(prefix: &str, id: KeyId, name: &str, quota: &Quota) -> String {
    let mut key = String::with_capacity(prefix.len() + name.len() + 72);
    key.extend([prefix, ":", FORMAT_VERSION, ":{"]);
    let _strings_grow = write!(key, "{id}");
    let mut digits = itoa::Buffer::new();
    key.extend(["}:", name, ":", quota.algorithm.name(), ":", digits.format(quota.period)]);
    key
}
