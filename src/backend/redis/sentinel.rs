//! Redis Sentinel: the primary is whichever server the sentinels name.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use redis::{ConnectionInfo, RedisConnectionInfo, Value};

use super::access::{Access, Dialer};
use super::node::{Node, read};
use super::race::first_success;
use crate::error::{Error, quoted};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Sentinels {
    sentinels: Vec<Node>,
    /// The sentinel that answered last, which is asked first.
    favourite: AtomicUsize,
    master_name: String,
    /// The login and TLS for the data nodes. The address is replaced with the one that a sentinel gives.
    dialer: Dialer,
    primary: ArcSwapOption<Primary>,
}

struct Primary {
    address: (String, u16),
    node: Arc<Node>,
}

impl Sentinels {
    pub(super) fn new(
        servers: Vec<ConnectionInfo>,
        master_name: String,
        access: &Access,
    ) -> Result<Self, Error> {
        let (Some(first), false) = (servers.first(), master_name.is_empty()) else {
            return Err(Error::invalid(
                "Sentinel needs a URL and a master name, such as redis://127.0.0.1:26379 and mymaster",
            ));
        };
        // A sentinel has no databases, so a number in its URL can only mean the data nodes'.
        let no_login = RedisConnectionInfo::default().set_db(first.redis_settings().db());
        let dialer = access.dialer(first.clone().set_redis_settings(no_login))?;
        let sentinel = |server: ConnectionInfo| {
            let login = server.redis_settings().clone().set_db(0);
            let dialer = access.certificates_only().dialer(server.set_redis_settings(login))?;
            Ok(Node::new("the sentinel at", dialer))
        };
        let sentinels = servers.into_iter().map(sentinel).collect::<Result<_, Error>>()?;
        Ok(Self {
            sentinels,
            favourite: 0.into(),
            master_name,
            dialer,
            primary: Default::default(),
        })
    }

    pub(super) fn primary(&self) -> Option<Arc<Node>> {
        self.primary.load().as_ref().map(|primary| primary.node.clone())
    }

    /// Tries the last known primary first, so that a closed connection is replaced without the
    /// sentinels.
    pub(super) async fn connect(&self) -> Result<Arc<Node>, Error> {
        let known = match self.primary() {
            Some(known) => known,
            None => self.find_primary().await?,
        };
        let Err(error) = connect_if_primary(&known).await else { return Ok(known) };
        match self.find_primary().await {
            Ok(named) if !Arc::ptr_eq(&named, &known) => {
                connect_if_primary(&named).await.map(|()| named)
            }
            _ => Err(error),
        }
    }

    /// A deposed primary takes writes until a sentinel reaches it, so no error would reveal a failover.
    pub(super) async fn watch(&self) {
        loop {
            tokio::time::sleep(WATCH_INTERVAL).await;
            let _the_known_primary_serves_meanwhile = self.find_primary().await;
        }
    }

    async fn find_primary(&self) -> Result<Arc<Node>, Error> {
        let (count, favourite) = (self.sentinels.len(), self.favourite.load(Relaxed));
        let in_turn = (0..count).map(|turn| self.ask((favourite + turn) % count));
        let address = first_success(in_turn.collect::<Vec<_>>()).await?;
        if let Some(known) = self.primary.load().as_ref().filter(|known| known.address == address) {
            return Ok(known.node.clone());
        }
        let role = format!("Redis {} at", quoted(&self.master_name));
        let node = Arc::new(Node::new(&role, self.dialer.at(&address.0, address.1)));
        self.primary.store(Some(Arc::new(Primary { address, node: node.clone() })));
        Ok(node)
    }

    async fn ask(&self, index: usize) -> Result<(String, u16), Error> {
        let (sentinel, mut command) = (&self.sentinels[index], redis::cmd("SENTINEL"));
        // The `redis` crate's client sends this command too, so existing ACLs on sentinels allow it.
        let masters =
            sentinel.query::<Vec<HashMap<String, String>>>(command.arg("MASTERS")).await?;
        let master = masters.iter().find(|master| master.get("name") == Some(&self.master_name));
        let address =
            master.and_then(|it| Some((it.get("ip")?.clone(), it.get("port")?.parse().ok()?)));
        let address = address.ok_or_else(|| {
            let name = quoted(&self.master_name);
            Error::unavailable(format!("{sentinel} knows no master named {name}"))
        })?;
        self.favourite.store(index, Relaxed);
        Ok(address)
    }
}

/// Checks the role, since a standby would go on answering denials, which write nothing.
async fn connect_if_primary(node: &Node) -> Result<(), Error> {
    node.reconnect().await?;
    let role = node.query::<Vec<Value>>(&redis::cmd("ROLE")).await?.into_iter().next();
    if role.and_then(|role| read::<String>(role).ok()).as_deref() == Some("master") {
        return Ok(());
    }
    Err(Error::unavailable(format!("{node} is not a primary")))
}
