//! Redis as the pipeline sees it. A partition is a shard of a cluster, or else the whole deployment.

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use futures_util::future::{join, join_all};
use redis::Pipeline;
use tokio::task::JoinSet;

use super::call::{self, Invoker, Script};
use super::deployment::Deployment;
use super::group::Group;
use super::node::{self, Node};
use super::routing::{self, HashTags};
use super::settings::RedisSettings;
use crate::backend::remote::parts::Sharing;
use crate::backend::remote::{self, Answers, Disconnected, Driver, Reply, Request};
use crate::counter::OwnedCheck;
use crate::error::Error;
use crate::identity::{Key, KeyId};

pub(super) struct RedisDriver {
    name: String,
    deployment: Arc<Deployment>,
    settings: RedisSettings,
    /// In the sharded mode, whether the keys of one hash tag have been seen to stay together.
    honours_hash_tags: AtomicBool,
    /// In the sharded mode, the hash tag of the last failed call. A probe uses it to reach the shard that
    /// failed.
    last_failed_tag: Mutex<KeyId>,
    /// The task that follows changes in the deployment. Dropping the set ends it.
    watcher: OnceLock<JoinSet<()>>,
}

/// The groups of one script call, and the position of each in its batch.
struct ScriptCall {
    groups: Vec<Group>,
    positions: Vec<usize>,
}

impl RedisDriver {
    pub(super) fn new(name: String, deployment: Deployment, settings: RedisSettings) -> Self {
        let (honours_hash_tags, last_failed_tag, watcher) = Default::default();
        let deployment = Arc::new(deployment);
        Self { name, deployment, settings, honours_hash_tags, last_failed_tag, watcher }
    }

    fn invoker(&self) -> Invoker<'_> {
        Invoker { deployment: &self.deployment, settings: &self.settings }
    }

    fn calls(&self, requests: &[Request]) -> Vec<ScriptCall> {
        let group = |request: &Request| {
            Group::new(&self.settings.prefix, request.iter().map(OwnedCheck::as_check))
        };
        let Some(sharing) = self.sharing() else {
            let positions = (0..requests.len()).collect();
            return vec![ScriptCall { groups: requests.iter().map(group).collect(), positions }];
        };
        let (mut calls, mut numbers) = (Vec::new(), HashMap::with_capacity(requests.len()));
        for (position, request) in requests.iter().enumerate() {
            let number = *numbers.entry(sharing.of(&request[0].as_check())).or_insert_with(|| {
                calls.push(ScriptCall {
                    groups: Vec::with_capacity(1),
                    positions: Vec::with_capacity(1),
                });
                calls.len() - 1
            });
            calls[number].groups.push(group(request));
            calls[number].positions.push(position);
        }
        calls
    }

    /// Writes on the partition, and returns the round trip.
    #[cfg_attr(not(feature = "redis-cluster"), allow(unused_variables))]
    async fn write(&self, node: &Arc<Node>, partition: usize) -> Result<Duration, Error> {
        let tag = *self.last_failed_tag.lock().unwrap_or_else(PoisonError::into_inner);
        #[cfg(feature = "redis-cluster")]
        let tag = self.deployment.cluster().map_or(tag, |cluster| cluster.tag_on(partition));
        let (group, started) = ([Group::probe(&self.settings.prefix, tag)], Instant::now());
        self.invoker().call(node, Script::InFull, &group).await.answers.remove(0).remove(0)?;
        Ok(started.elapsed())
    }

    async fn check_routing(&self, node: &Node) -> Result<(), Error> {
        #[cfg(feature = "redis-cluster")]
        if self.deployment.cluster().is_some() {
            return Ok(());
        }
        let (prefix, is_sharded) = (&self.settings.prefix, &self.settings.is_sharded);
        let tags = if *is_sharded { HashTags::Same } else { HashTags::Different };
        let together =
            routing::stay_together(tags, node, prefix, self.invoker().time_limit()).await;
        let together = match together {
            // Slots are enforced, and not by hash tag.
            Err(cause) if *is_sharded && cause.code() == Some("CROSSSLOT") => false,
            together => together.map_err(|cause| node.failed(cause))?,
        };
        if !together && !is_sharded {
            return Err(Error::unavailable(format!(
                "{node} sends a script to the shard of its first key, as twemproxy and Envoy do, \
                 which would miscount; use the sharded mode, `RedisBuilder::sharded`"
            )));
        }
        self.honours_hash_tags.store(together, Relaxed);
        Ok(())
    }
}

impl Driver for RedisDriver {
    fn settings(&self) -> &remote::Settings {
        &self.settings
    }

    fn sharing(&self) -> Option<Sharing> {
        #[cfg(feature = "redis-cluster")]
        if self.deployment.cluster().is_some() {
            // Checks are grouped by key, and not by hash slot. While a slot moves, a call fails if some of
            // its keys have moved and others have not.
            return Some(Sharing::Key);
        }
        let honours_hash_tags = self.honours_hash_tags.load(Relaxed);
        let sharing = if honours_hash_tags { Sharing::Key } else { Sharing::Counter };
        self.settings.is_sharded.then_some(sharing)
    }

    fn partitions(&self) -> usize {
        #[cfg(feature = "redis-cluster")]
        if let Some(cluster) = self.deployment.cluster() {
            return cluster.shards();
        }
        1
    }

    #[cfg_attr(not(feature = "redis-cluster"), allow(unused_variables))]
    fn partition_of(&self, key: &Key) -> usize {
        #[cfg(feature = "redis-cluster")]
        if let Some(cluster) = self.deployment.cluster() {
            return cluster.shard_of(key);
        }
        0
    }

    async fn connect(&self, partition: usize) -> Result<(), Error> {
        self.deployment.connect(partition).await.map(drop)
    }

    async fn probe(&self, partition: usize) -> Result<Duration, Error> {
        self.watcher.get_or_init(|| {
            let (deployment, mut watcher) = (self.deployment.clone(), JoinSet::new());
            watcher.spawn(async move { deployment.watch().await });
            watcher
        });
        // The shard may have a new primary.
        #[cfg(feature = "redis-cluster")]
        if let Some(cluster) = self.deployment.cluster() {
            cluster.refresh().await?;
        }
        let node = self.deployment.connect(partition).await?;
        let (written, routed) = join(self.write(&node, partition), self.check_routing(&node)).await;
        written.and_then(|round_trip| routed.map(|()| round_trip))
    }

    async fn run(&self, partition: usize, requests: &[Request]) -> Result<Reply, Disconnected> {
        let (node, invoker) =
            (self.deployment.node(partition).ok_or(Disconnected)?, self.invoker());
        let calls = self.calls(requests);
        let mut commands = Pipeline::with_capacity(calls.len());
        for call in &calls {
            commands.add_command(invoker.command(Script::ByHash, &call.groups));
        }
        let mut values = node.send(&commands).await?.map(Vec::into_iter);

        let mut whole = Reply { answers: vec![Answers::new(); requests.len()], has_written: false };
        let mut accept = |call: &ScriptCall, reply: Reply| {
            if self.settings.is_sharded && reply.answers[0][0].is_err() {
                let tag = call.groups[0].steps[0].check.key.id();
                *self.last_failed_tag.lock().unwrap_or_else(PoisonError::into_inner) = tag;
            }
            whole.has_written |= reply.has_written;
            for (&position, answers) in call.positions.iter().zip(reply.answers) {
                whole.answers[position] = answers;
            }
        };
        let (mut refused, mut recoveries) = (Vec::new(), Vec::new());
        for call in &calls {
            let value = values.as_mut().map(|values| values.next().unwrap_or(redis::Value::Nil));
            match value.map_err(|cause| cause.clone()).and_then(node::read) {
                Ok(bytes) => accept(call, call::read(&node, Ok(bytes), &call.groups)),
                Err(refusal) => {
                    refused.push(call);
                    recoveries.push(invoker.recover(&node, refusal, &call.groups));
                }
            }
        }
        for (call, reply) in refused.into_iter().zip(join_all(recoveries).await) {
            accept(call, reply);
        }
        Ok(whole)
    }
}

impl fmt::Display for RedisDriver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
