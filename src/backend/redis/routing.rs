//! Finds out whether the address is a proxy that sends each script to the server of its first key.
//!
//! Such a proxy reports nothing, and a counter is then kept once on each of its servers. So one script
//! writes some keys, and each is then looked for by a script of its own.

use std::time::Duration;

use redis::{Pipeline, RedisResult};

use super::node::{Node, last_reply, read};

/// Two shards keep this many keys together once in two billion tries.
const KEYS: usize = 32;
/// The expiry removes the keys that were written to the wrong server.
const WRITE: &str = "for _, key in ipairs(KEYS) do redis.call('PSETEX', key, 60000, '') end";
const TAKE: &str = "return redis.call('UNLINK', KEYS[1])";

#[derive(Clone, Copy)]
pub(super) enum HashTags {
    Same,
    Different,
}

/// Whether one script may touch keys with such tags.
pub(super) async fn stay_together(
    tags: HashTags,
    node: &Node,
    prefix: &str,
    time_limit: Duration,
) -> RedisResult<bool> {
    let run = fastrand::u64(..);
    // Some hashes barely mix a key's last bytes, so what differs is long and random.
    let key = |_| match (tags, fastrand::u64(..)) {
        (HashTags::Same, name) => format!("{prefix}:{{{run:x}}}:(probe):{name:x}"),
        (HashTags::Different, tag) => format!("{prefix}:{{{tag:x}}}:(probe):{run:x}"),
    };
    let keys: Vec<_> = (0..KEYS).map(key).collect();

    let mut write = Pipeline::new();
    write.cmd("EVAL").arg(WRITE).arg(KEYS).arg(&keys);
    last_reply::<()>(node.ask(&write, time_limit).await)?;

    let mut take = Pipeline::new();
    for key in &keys {
        take.cmd("EVAL").arg(TAKE).arg(1).arg(key);
    }
    let found = node.ask(&take, time_limit).await?.into_iter().map(read::<usize>);
    Ok(found.sum::<RedisResult<usize>>()? == KEYS)
}
