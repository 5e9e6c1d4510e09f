use std::net::TcpStream;
use std::process::{Child, Stdio};

use super::{Port, Postgres, block_until};

/// A real PgBouncer in transaction mode. It is killed when dropped.
pub(crate) struct PgBouncer {
    pub(crate) port: Port,
    process: Child,
}

impl PgBouncer {
    /// Transactions take turns on its server connections, which are wiped after each. So nothing that
    /// relies on a session can work by luck.
    pub(crate) fn before(server: &Postgres) -> Self {
        let port = Port::free();
        let config = format!(
            "[databases]\npostgres = host=127.0.0.1 port={}\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {}\nunix_socket_dir =\n\
             auth_type = trust\nauth_file = users\npool_mode = transaction\ndefault_pool_size = 4\n\
             server_round_robin = 1\nserver_reset_query_always = 1\nserver_login_retry = 0.2\n",
            server.port.number, port.number
        );
        server.write("pgbouncer.ini", &config);
        server.write("users", "\"postgres\" \"\"\n");
        let path = format!("{}:/usr/sbin", std::env::var("PATH").unwrap_or_default());
        let mut command = server.unprivileged("pgbouncer".into());
        let process = command.arg("pgbouncer.ini").env("PATH", path).stderr(Stdio::null()).spawn();
        let bouncer =
            Self { port, process: process.expect("cannot run pgbouncer; run scripts/test") };
        block_until("PgBouncer listens", || {
            TcpStream::connect(("127.0.0.1", bouncer.port.number)).is_ok()
        });
        bouncer
    }
}

impl Drop for PgBouncer {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}
