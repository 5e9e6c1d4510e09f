//! Which node of a cluster holds which keys.

use std::io::Write;
use std::net::IpAddr;

use redis::Value;

use super::node::read;
use crate::identity::{Key, KeyId};

const SLOTS: usize = 16_384;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Address {
    pub(super) host: String,
    pub(super) port: u16,
}

pub(super) struct SlotMap {
    /// At least one. They are in the order of their first hash slots, so that a shard keeps its number
    /// through a failover.
    pub(super) primaries: Vec<Address>,
    pub(super) replicas: Vec<Address>,
    /// For each hash slot, an index into `primaries`. A slot that no node serves goes to the first.
    owners: Box<[u16]>,
}

impl Address {
    /// A node's address. An empty host, or one such as `0.0.0.0`, means the host that answered. The host
    /// `?` is left as it is: that node cannot be reached, but it keeps its slots, so only its own keys
    /// fail.
    pub(super) fn announced(host: &str, port: u16, announcer: &Address) -> Self {
        let host = host.trim_matches(['[', ']']);
        let is_announcer =
            host.is_empty() || host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified());
        Self { host: if is_announcer { &announcer.host } else { host }.to_owned(), port }
    }
}

impl SlotMap {
    /// Each row of `CLUSTER SLOTS` is the first slot, the last slot, the primary and its replicas.
    pub(super) fn new(rows: Vec<Vec<Value>>, announcer: &Address) -> Option<Self> {
        let address = |node: Value| {
            let mut fields = node.into_sequence().ok()?.into_iter();
            let host: Option<String> = read(fields.next()?).ok()?;
            Some(Address::announced(
                &host.unwrap_or_default(),
                read(fields.next()?).ok()?,
                announcer,
            ))
        };
        let mut replicas = Vec::new();
        let range = |row: Vec<Value>| {
            let mut row = row.into_iter();
            let slots = read::<usize>(row.next()?).ok()?..=read(row.next()?).ok()?;
            let primary = address(row.next()?)?;
            replicas.extend(row.filter_map(address));
            Some((slots, primary))
        };
        let mut ranges: Vec<_> = rows.into_iter().take(SLOTS).filter_map(range).collect();
        ranges.sort_by_key(|(slots, _)| *slots.start());

        let (mut primaries, mut owners) = (Vec::new(), vec![0; SLOTS].into_boxed_slice());
        for (slots, primary) in ranges {
            let known = primaries.iter().position(|known| *known == primary);
            owners.get_mut(slots)?.fill(known.unwrap_or(primaries.len()) as u16);
            primaries.extend(known.is_none().then_some(primary));
        }
        (!primaries.is_empty()).then_some(Self { primaries, replicas, owners })
    }

    /// The place in `primaries` of the node that holds the keys with this hash tag.
    pub(super) fn shard_of(&self, tag: KeyId) -> usize {
        let mut text = [0; 32];
        let _a_digest_fits = write!(&mut text[..], "{tag}");
        let slot = usize::from(crc16::State::<crc16::XMODEM>::calculate(&text)) % SLOTS;
        self.owners[slot].into()
    }

    /// Searches for a hash tag that this shard holds. For a shard with a single slot, the search fails
    /// once in e^64 tries.
    pub(super) fn tag_on(&self, shard: usize) -> KeyId {
        let mut tags = (0..64 * SLOTS as u64).map(|number| Key::from(number).id());
        tags.find(|&tag| self.shard_of(tag) == shard).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::Address;

    /// On loopback every one of these would reach the server, so no real cluster can tell them apart.
    #[test]
    fn only_a_missing_or_unspecified_host_is_the_announcers() {
        let announcer = Address { host: "seed".into(), port: 1 };
        let hosts = ["", "0.0.0.0", "::", "[::]", "?", "[::1]", "node"];
        let read = hosts.map(|host| Address::announced(host, 2, &announcer).host);
        assert_eq!(read, ["seed", "seed", "seed", "seed", "?", "::1", "node"]);
    }
}
