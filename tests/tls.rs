//! TLS, with certificates made on the spot. rustls is used whenever its feature is on.

#![cfg(any(feature = "tokio-rustls-comp", feature = "tokio-native-tls-comp"))]

mod support;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use support::{Example, Port, Server, until};
use tempfile::TempDir;

/// An authority, and one certificate from it that serves the servers and the client alike.
struct Certificates(TempDir);

impl Certificates {
    fn new() -> Self {
        Self::naming("127.0.0.1")
    }

    fn naming(host: &str) -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "test authority");
        let authority =
            CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let leaf =
            CertificateParams::new([host.into()]).unwrap().signed_by(&key, &authority).unwrap();

        let certificates = Self(TempDir::new().unwrap());
        for (name, pem) in
            [("ca", authority.pem()), ("cert", leaf.pem()), ("key", key.serialize_pem())]
        {
            std::fs::write(certificates.path(name), pem).unwrap();
        }
        certificates
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    /// The server keeps its plain port for the test's own commands.
    fn serve(&self, config: &str) -> (Server, Port, String) {
        let (port, [ca, cert, key]) =
            (Port::free(), ["ca", "cert", "key"].map(|name| self.path(name)));
        let tls = format!(
            "tls-port {}\ntls-ca-cert-file {ca}\ntls-cert-file {cert}\ntls-key-file {key}",
            port.number
        );
        let url = format!("rediss://127.0.0.1:{}", port.number);
        (Server::with(&format!("{tls}\n{config}")), port, url)
    }
}

#[tokio::test]
async fn the_systems_roots_decide_whom_to_trust() {
    let (ours, strangers) = (Certificates::new(), Certificates::new());
    let (server, _port, url) = ours.serve("tls-auth-clients no");
    let playground = |trusted: &Certificates| {
        let flags = ["--listen", "127.0.0.1:0", "--on-failure", "reject", "--redis", &url];
        Example::start(
            Example::command("playground").args(flags).env("SSL_CERT_FILE", trusted.path("ca")),
        )
    };
    assert_eq!(playground(&strangers).get("/", &[]).await.status, 503);
    let trusting = playground(&ours);
    until("Redis counts", async || trusting.get("/", &[]).await.status == 200).await;
    assert_eq!(server.keys().len(), 1);
}

#[cfg(feature = "tokio-rustls-comp")]
#[tokio::test]
async fn own_roots_and_a_client_certificate_serve_every_deployment() {
    use support::{Cluster, block_until, limit, patient};
    use tower_quota::{RedisBackend, RedisBuilder};

    let certificates = Certificates::new();
    let pem = |name| std::fs::read(certificates.path(name)).unwrap();
    let secured =
        |redis: RedisBuilder| redis.tls_roots(pem("ca")).tls_identity(pem("cert"), pem("key"));

    let (_server, port, url) = certificates.serve("");
    assert!(RedisBackend::connect(&url).await.is_err());
    assert!(RedisBackend::builder(&url).tls_roots(pem("ca")).connect().await.is_err());

    let monitor = format!("tls-replication yes\nsentinel monitor main 127.0.0.1 {} 1", port.number);
    let (sentinel, _sentinel_port, sentinel_url) = certificates.serve(&monitor);
    block_until("the sentinel sees the primary", || {
        sentinel.info_has("INFO sentinel", "status=ok")
    });

    let (node, _node_port, node_url) = certificates
        .serve(&format!("{}tls-cluster yes\ncluster-announce-ip 127.0.0.1", Cluster::CONFIG));
    Cluster::of_one(&node);

    for (redis, remaining) in [
        (RedisBackend::builder(url), 8),
        (RedisBackend::sentinel([sentinel_url], "main"), 7),
        (RedisBackend::cluster([node_url]), 8),
    ] {
        let decision = patient(secured(redis)).await.check(&limit("9/day"), 1).await;
        assert_eq!((decision.remaining(), decision.is_fallback()), (Some(remaining), false));
    }
}

#[cfg(feature = "tokio-rustls-comp")]
#[tokio::test]
async fn nodes_that_announce_an_address_are_checked_against_the_name_that_is_given() {
    use support::{Cluster, limit, patient};
    use tower_quota::RedisBackend;

    let certificates = Certificates::naming("localhost");
    let config = "tls-cluster yes\ncluster-announce-ip 127.0.0.1\ntls-auth-clients no";
    let (node, port, _) = certificates.serve(&format!("{}{config}", Cluster::CONFIG));
    Cluster::of_one(&node);
    let cluster = || {
        RedisBackend::cluster([format!("rediss://localhost:{}", port.number)])
            .tls_roots(std::fs::read(certificates.path("ca")).unwrap())
    };

    for redis in [cluster(), cluster().tls_server_name("other.invalid")] {
        let error = redis.connect().await.unwrap_err().to_string();
        assert!(error.contains("certificate") && error.contains("tls_server_name"), "{error}");
    }
    let limiter = patient(cluster().tls_server_name("localhost")).await;
    let decision = limiter.check(&limit("9/day"), 1).await;
    assert_eq!((decision.remaining(), decision.is_fallback()), (Some(8), false));
    assert!(node.backend().tls_server_name("localhost").connect_lazy().unwrap_err().is_invalid());
}

#[tokio::test]
async fn postgres_is_verified_and_given_a_client_certificate() {
    use support::{PATIENCE, Postgres, limit, patient_on};
    use tower_quota::PostgresBackend;

    let (ours, strangers) = (Certificates::new(), Certificates::new());
    let mut server =
        Postgres::stopped("ssl = on\nssl_ca_file = ca\nssl_cert_file = cert\nssl_key_file = key");
    for name in ["ca", "cert", "key"] {
        server.write(&format!("data/{name}"), &std::fs::read_to_string(ours.path(name)).unwrap());
    }
    let access = "hostssl all limiter 127.0.0.1/32 trust clientcert=verify-ca";
    server.write("data/pg_hba.conf", &format!("{access}\nhost all postgres 127.0.0.1/32 trust\n"));
    server.restart();
    server.run("CREATE ROLE limiter LOGIN SUPERUSER");

    let identity = format!("sslcert={}&sslkey={}", ours.path("cert"), ours.path("key"));
    let backend = |trusted: &Certificates, identity: &str| {
        let tls = format!("sslmode=verify-full&sslrootcert={}&{identity}", trusted.path("ca"));
        PostgresBackend::builder(format!("{}?user=limiter&{tls}", server.url()))
    };
    for refused in [backend(&strangers, &identity), backend(&ours, "")] {
        let error = refused.deadline(PATIENCE).connect().await.unwrap_err().to_string();
        assert!(error.contains("certificate"), "{error}");
    }
    let with = |options: &str| {
        let url = format!("{}?user=limiter&{identity}&{options}", server.url());
        PostgresBackend::builder(url).deadline(PATIENCE).connect()
    };
    let required =
        |trusted: &Certificates| format!("sslmode=require&sslrootcert={}", trusted.path("ca"));
    let pool =
        sqlx::PgPool::connect_lazy(&format!("{}?{}", server.url(), required(&strangers))).unwrap();
    for refused in [
        with(&required(&strangers)).await,
        with("sslrootcert=system").await,
        PostgresBackend::sqlx(&pool).deadline(PATIENCE).connect().await,
    ] {
        assert!(refused.unwrap_err().to_string().contains("certificate"));
    }
    let missing = with("sslmode=verify-full&sslrootcert=/no/such/file").await.unwrap_err();
    assert!(missing.to_string().contains("sslrootcert"), "{missing}");
    // The role is let in only over TLS.
    for options in [&required(&ours), "ssl=true", "sslmode=require&channel_binding=require"] {
        with(options).await.unwrap();
    }
    let url = format!("{}?user=limiter&{identity}&sslrootcert=system", server.url());
    let flags = ["--listen", "127.0.0.1:0", "--on-failure", "reject", "--postgres", &url];
    let trusting = Example::start(
        Example::command("playground").args(flags).env("SSL_CERT_FILE", ours.path("ca")),
    );
    until("the system's roots serve", async || trusting.get("/", &[]).await.status == 200).await;

    let decision = patient_on(backend(&ours, &identity)).await.check(&limit("9/day"), 1).await;
    assert_eq!((decision.remaining(), decision.is_fallback()), (Some(8), false));
}
