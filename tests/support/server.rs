use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use redis::{FromRedisValue, RedisResult};
use tempfile::TempDir;
use tower_quota::{RedisBackend, RedisBuilder};

use super::{PATIENCE, Port, block_until};

/// A real `redis-server`, or whatever `REDIS_SERVER` names. It is killed when dropped.
pub(crate) struct Server {
    pub(crate) port: Port,
    directory: TempDir,
    is_sentinel: bool,
    process: Option<Child>,
}

impl Server {
    /// For tests that keep to their own prefix and leave the server alone.
    pub(crate) fn shared() -> &'static Self {
        static SHARED: LazyLock<Server> = LazyLock::new(|| {
            let server = Server::start();
            server.stop_at_exit();
            server
        });
        &SHARED
    }

    pub(crate) fn start() -> Self {
        Self::with("")
    }

    pub(crate) fn with(config: &str) -> Self {
        let mut server = Self::stopped(config);
        server.restart();
        server
    }

    pub(crate) fn stopped(config: &str) -> Self {
        let (port, directory) = (Port::free(), TempDir::new().unwrap());
        let is_sentinel = config.contains("sentinel monitor");
        let storage = if is_sentinel { "" } else { "save \"\"\nrepl-diskless-sync-delay 0" };
        let config =
            format!("bind 127.0.0.1\nport {}\nlogfile log\n{storage}\n{config}\n", port.number);
        std::fs::write(directory.path().join("config"), config).unwrap();
        Self { port, directory, is_sentinel, process: None }
    }

    /// Returns when the server answers.
    pub(crate) fn restart(&mut self) {
        self.kill();
        let binary = std::env::var("REDIS_SERVER").unwrap_or_else(|_| "redis-server".into());
        let binary =
            if binary.contains('/') { std::path::absolute(binary).unwrap() } else { binary.into() };
        let process = Command::new(&binary)
            .arg(self.directory().join("config"))
            .args(self.is_sentinel.then_some("--sentinel"))
            .current_dir(self.directory())
            .spawn();
        let process = process.unwrap_or_else(|error| {
            panic!("cannot run {binary:?}: {error}; run scripts/test, or set REDIS_SERVER")
        });
        self.process = Some(process);
        block_until("Redis answers", || {
            if let Some(status) = self.process.as_mut().unwrap().try_wait().unwrap() {
                panic!("{status}: {:?}", std::fs::read_to_string(self.directory().join("log")));
            }
            self.try_run::<()>("PING").err().is_none_or(|error| error.code() == Some("NOAUTH"))
        });
    }

    pub(crate) fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    pub(crate) fn signal(&self, signal: &str) {
        let command = format!("kill -{signal} {}", self.process.as_ref().unwrap().id());
        assert!(Command::new("sh").args(["-c", &command]).status().unwrap().success());
    }

    /// A static is never dropped, so a shell waits for this process to close a pipe.
    pub(super) fn stop_at_exit(&self) {
        let mut janitor = Command::new("sh");
        janitor.args(["-c", r#"read -r _; kill -KILL "$0"; rm -rf "$1""#]);
        janitor.arg(self.process.as_ref().unwrap().id().to_string()).arg(self.directory());
        std::mem::forget(janitor.stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
    }

    pub(crate) fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub(crate) fn url(&self) -> String {
        self.port.url()
    }

    pub(crate) fn backend(&self) -> RedisBuilder {
        RedisBackend::builder(self.url())
    }

    pub(crate) fn connection(&self) -> RedisResult<redis::Connection> {
        let connection = redis::Client::open(self.url())?.get_connection_with_timeout(PATIENCE)?;
        connection.set_read_timeout(Some(PATIENCE))?;
        Ok(connection)
    }

    pub(crate) fn try_run<T: FromRedisValue>(&self, command: &str) -> RedisResult<T> {
        redis::Cmd::new()
            .arg(command.split_whitespace().collect::<Vec<_>>())
            .query(&mut self.connection()?)
    }

    #[track_caller]
    pub(crate) fn get<T: FromRedisValue>(&self, command: &str) -> T {
        self.try_run(command).unwrap()
    }

    #[track_caller]
    pub(crate) fn run(&self, command: &str) {
        self.get::<()>(command);
    }

    pub(crate) fn info_has(&self, command: &str, text: &str) -> bool {
        self.try_run::<String>(command).is_ok_and(|info| info.contains(text))
    }

    /// The counters' keys, sorted.
    pub(crate) fn keys(&self) -> Vec<String> {
        let mut keys: Vec<String> = self.get("KEYS *");
        keys.retain(|key| !key.contains(":(probe):"));
        keys.sort();
        keys
    }

    /// How often a command has run, from a client or from a script.
    pub(crate) fn calls(&self, command: &str) -> u64 {
        let stats: String = self.get("INFO commandstats");
        let calls = stats.split_once(&format!("cmdstat_{command}:calls="));
        calls.map_or(0, |(_, rest)| rest.split(',').next().unwrap().parse().unwrap())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
