//! A store as the pipeline sees it: one partition, which takes one batch at a time.

use std::fmt;
use std::time::{Duration, Instant};

use super::batch::Change;
use super::checks::BatchChecks;
use super::thread::StoreThread;
use crate::backend::remote::{Disconnected, Driver, Reply, Request, Settings, stored_key};
use crate::clock::MINUTE;
use crate::error::Error;
use crate::identity::Key;
use crate::quota::Quota;

pub(super) struct StoreDriver {
    pub(super) thread: StoreThread,
    pub(super) settings: Settings,
}

impl Driver for StoreDriver {
    // Two transactions at once would wait for each other's keys, and could land out of order.
    const IS_SERIAL: bool = true;

    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn partitions(&self) -> usize {
        1
    }

    fn partition_of(&self, _key: &Key) -> usize {
        0
    }

    /// Connections are the store's own affair.
    async fn connect(&self, _partition: usize) -> Result<(), Error> {
        self.thread.wait_for_turn().await.map(drop)
    }

    /// It reads back what it wrote, since a store that keeps nothing would admit everyone.
    async fn probe(&self, _partition: usize) -> Result<Duration, Error> {
        // No limit can have this name, and no other replica this digest.
        let digest = Key::from(fastrand::u128(..)).id();
        let key = vec![stored_key(&self.settings.prefix, digest, "(probe)", &Quota::per_second(1))];
        const VALUE: &[u8] = b"\0\xff\\'probe";
        let write = || Change { key_index: 0, value: VALUE.into(), lifetime: MINUTE };
        self.thread.update(key.clone(), move |_, _| (vec![write()], ())).await?;

        let started = Instant::now();
        let read = self.thread.update(key, |_, found| (vec![Change::removal(0)], found == [VALUE]));
        match read.await? {
            true => Ok(started.elapsed()),
            false => Err(self.thread.failure("a value that it wrote was not read back".into())),
        }
    }

    async fn run(&self, _partition: usize, requests: &[Request]) -> Result<Reply, Disconnected> {
        let (keys, checks) = BatchChecks::new(requests, &self.settings);
        let reply = self.thread.update(keys, move |now, values| checks.run(now, values)).await;
        Ok(reply.unwrap_or_else(|failure| {
            let answers = requests.iter().map(|request| failure.for_each_of(request.len()));
            Reply { answers: answers.collect(), has_written: false }
        }))
    }
}

impl fmt::Display for StoreDriver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.thread.name)
    }
}
