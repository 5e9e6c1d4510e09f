use std::net::TcpStream;
use std::process::{Child, Command};

use tower_quota::{RedisBackend, RedisBuilder};

use super::{Port, Server, block_until};

/// A real twemproxy in front of three servers. It is killed when dropped.
pub(crate) struct Twemproxy {
    pub(crate) port: Port,
    pub(crate) shards: [Server; 3],
    process: Child,
    _stats_port: Port,
}

impl Twemproxy {
    pub(crate) const HASH_TAGS: &str = r#"hash_tag: "{}""#;

    /// `setting` is one more line for its pool.
    pub(crate) fn with(setting: &str) -> Self {
        let (port, stats_port, shards) =
            (Port::free(), Port::free(), [(); 3].map(|()| Server::start()));
        let servers =
            shards.each_ref().map(|shard| format!("   - 127.0.0.1:{}:1\n", shard.port.number));
        let config = format!(
            "pool:\n  listen: 127.0.0.1:{}\n  redis: true\n  {setting}\n  servers:\n{}",
            port.number,
            servers.concat()
        );
        let directory = shards[0].directory();
        std::fs::write(directory.join("proxy.yml"), config).unwrap();
        let stats = stats_port.number.to_string();
        let path = format!("{}:/usr/sbin", std::env::var("PATH").unwrap_or_default());
        let process = Command::new("nutcracker")
            .args(["-c", "proxy.yml", "-o", "proxy.log", "-a", "127.0.0.1", "-s", &stats])
            .current_dir(directory)
            .env("PATH", path)
            .spawn()
            .expect("cannot run nutcracker, which is twemproxy; run scripts/test");
        let proxy = Self { port, shards, process, _stats_port: stats_port };
        block_until("twemproxy listens", || {
            TcpStream::connect(("127.0.0.1", proxy.port.number)).is_ok()
        });
        proxy
    }

    pub(crate) fn backend(&self) -> RedisBuilder {
        RedisBackend::builder(self.port.url())
    }
}

impl Drop for Twemproxy {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}
