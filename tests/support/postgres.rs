use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use tempfile::TempDir;
use tower_quota::{PostgresBackend, PostgresBuilder};

use super::{Port, block_until};

/// Postgres and PgBouncer refuse to run as root, so root runs them as `nobody`.
const NOBODY: u32 = 65_534;

/// A real Postgres, from the directory `POSTGRES_BIN` or else the newest that is installed. It is
/// stopped when dropped. The user `postgres` needs no password, and any other does.
pub(crate) struct Postgres {
    pub(crate) port: Port,
    directory: TempDir,
    process: Option<Child>,
    frozen: String,
}

impl Postgres {
    /// For tests that keep to their own prefix or table, and leave the server alone.
    pub(crate) fn shared() -> &'static Self {
        static SHARED: LazyLock<Postgres> = LazyLock::new(|| {
            let server = Postgres::with("fsync = off\nmax_connections = 400");
            server.stop_at_exit();
            server
        });
        &SHARED
    }

    pub(crate) fn with(config: &str) -> Self {
        let mut server = Self::stopped(config);
        server.restart();
        server
    }

    pub(crate) fn stopped(config: &str) -> Self {
        let (port, directory) = (Port::free(), TempDir::new().unwrap());
        let server = Self { port, directory, process: None, frozen: String::new() };
        server.hand_over(server.directory.path());
        let mut initdb = server.unprivileged(program("initdb"));
        initdb.args([
            "--no-sync",
            "--no-locale",
            "-E",
            "UTF8",
            "-A",
            "trust",
            "-U",
            "postgres",
            "data",
        ]);
        let output =
            initdb.output().expect("cannot run initdb; run scripts/test, or set POSTGRES_BIN");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

        let port = server.port.number;
        let place =
            format!("listen_addresses = '127.0.0.1'\nport = {port}\nunix_socket_directories = ''");
        server.write(
            "data/postgresql.auto.conf",
            &format!("{place}\npassword_encryption = 'scram-sha-256'\n{config}\n"),
        );
        let access =
            "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n";
        server.write("data/pg_hba.conf", access);
        server
    }

    /// Crashes the server if it is running. Returns when it answers.
    pub(crate) fn restart(&mut self) {
        self.crash();
        let log =
            std::fs::File::options().create(true).append(true).open(self.path("log")).unwrap();
        let mut postgres = self.unprivileged(program("postgres"));
        self.process = Some(postgres.args(["-D", "data"]).stderr(log).spawn().unwrap());
        block_until("Postgres answers", || {
            if let Some(status) = self.process.as_mut().unwrap().try_wait().unwrap() {
                panic!("{status}: {}", self.log());
            }
            self.try_run("SELECT").is_ok()
        });
    }

    /// Every process exits at once, and what is only in shared memory is lost.
    pub(crate) fn crash(&mut self) {
        self.thaw();
        if let Some(mut process) = self.process.take() {
            signal("QUIT", &process.id().to_string());
            process.wait().unwrap();
        }
    }

    pub(crate) fn freeze(&mut self) {
        let children = self.run("SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid()");
        let parent = self.process.as_ref().unwrap().id();
        self.frozen = format!("{parent} {}", children.replace('\n', " "));
        signal("STOP", &self.frozen);
    }

    pub(crate) fn thaw(&mut self) {
        if !self.frozen.is_empty() {
            signal("CONT", &std::mem::take(&mut self.frozen));
        }
    }

    /// A static is never dropped, so a shell waits for this process to close a pipe.
    fn stop_at_exit(&self) {
        let mut janitor = Command::new("sh");
        janitor.args(["-c", r#"read -r _; kill -QUIT "$0"; sleep 1; rm -rf "$1""#]);
        janitor.arg(self.process.as_ref().unwrap().id().to_string()).arg(self.directory.path());
        janitor.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        std::mem::forget(janitor.spawn().unwrap());
    }

    pub(crate) fn url(&self) -> String {
        postgres_url(&self.port)
    }

    pub(crate) fn backend(&self) -> PostgresBuilder {
        PostgresBackend::builder(self.url())
    }

    /// The rows, a line each, with `|` between the columns.
    pub(crate) fn try_run(&self, sql: &str) -> Result<String, String> {
        let mut psql = Command::new(program("psql"));
        let output = psql.args(["-XAtq", "-c", sql, &self.url()]).env_clear().output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    #[track_caller]
    pub(crate) fn run(&self, sql: &str) -> String {
        self.try_run(sql).unwrap()
    }

    #[track_caller]
    pub(crate) fn number(&self, sql: &str) -> u64 {
        self.run(sql).parse().unwrap()
    }

    pub(crate) fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.path("log")).unwrap()).into_owned()
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Makes a file that only the server's user can read.
    pub(crate) fn write(&self, name: &str, text: &str) {
        use std::os::unix::fs::PermissionsExt;
        std::fs::write(self.path(name), text).unwrap();
        std::fs::set_permissions(self.path(name), PermissionsExt::from_mode(0o600)).unwrap();
        self.hand_over(&self.path(name));
    }

    fn hand_over(&self, path: &Path) {
        if is_root() {
            std::os::unix::fs::chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
        }
    }

    pub(super) fn unprivileged(&self, program: PathBuf) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.directory.path()).env("LC_ALL", "C").env_remove("PGPORT");
        if is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.crash();
    }
}

/// For whatever speaks Postgres's protocol on this port.
pub(crate) fn postgres_url(port: &Port) -> String {
    format!("postgres://postgres@127.0.0.1:{}/postgres", port.number)
}

fn is_root() -> bool {
    static IS_ROOT: LazyLock<bool> =
        LazyLock::new(|| tempfile::tempfile().unwrap().metadata().unwrap().uid() == 0);
    *IS_ROOT
}

/// Debian keeps the server's programs off the path, in a directory for each version.
fn program(name: &str) -> PathBuf {
    if let Some(directory) = std::env::var_os("POSTGRES_BIN") {
        return std::path::absolute(directory).unwrap().join(name);
    }
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let on_the_path: Vec<_> =
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
    let has_server = |directory: &PathBuf| directory.join("initdb").exists();
    let debians = versions.map(|version| version.path().join("bin")).filter(has_server).max();
    debians.or_else(|| on_the_path.into_iter().find(has_server)).unwrap_or_default().join(name)
}

/// Some of the processes may have ended.
fn signal(signal: &str, processes: &str) {
    let command = format!("for process in {processes}; do kill -{signal} $process; done");
    Command::new("sh").args(["-c", &command]).stderr(Stdio::null()).status().unwrap();
}
