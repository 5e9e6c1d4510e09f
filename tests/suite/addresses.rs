//! The addresses that hosts hand out, and the ways in which they get mangled. Each leads to a server of the
//! test's own, or is never dialled.

use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use tower_quota::{Error, PostgresBackend, RedisBackend};

use crate::support::{Logs, PATIENCE, Postgres, Server};

const SECRET: &str = "hunter2";

/// All that a result can show.
fn shown(result: &Result<impl Debug, Error>) -> String {
    let first = result.as_ref().err().map(|error| error as &dyn std::error::Error);
    let chain = std::iter::successors(first, |error| error.source());
    chain.fold(format!("{result:?}"), |all, error| format!("{all} {error} {error:?}"))
}

/// What the work returns, and what any crate logs on this thread meanwhile.
fn with_every_log<T>(work: impl FnOnce() -> T) -> (T, String) {
    struct Writer(Arc<Mutex<Vec<u8>>>);

    impl std::io::Write for Writer {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0.lock().unwrap().write(bytes)
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }

    // With a global subscriber beside this one, tracing asks each whether it wants an event.
    Logs::capture();
    let bytes = Arc::new(Mutex::new(Vec::new()));
    let written = bytes.clone();
    let subscriber =
        tracing_subscriber::fmt().with_ansi(false).with_writer(move || Writer(written.clone()));
    let result = tracing::subscriber::with_default(subscriber.finish(), work);
    (result, String::from_utf8(bytes.lock().unwrap().clone()).unwrap())
}

#[test]
fn no_form_of_an_address_shows_its_password() {
    let forms = [
        "hunter2",
        "hunter2.hunter2.hunter2",
        "127.0.0.1:1,password=hunter2,ssl=True,abortConnect=False",
        "127.0.0.1,password=hunter2,ssl=True",
        "127.0.0.1:1,password=x@hunter2",
        "127.0.0.1:1:hunter2",
        "127.0.0.1:1 password=hunter2",
        "ada:hunter2",
        "ada:hunter2:127.0.0.1:1",
        "127.0.0.1@ada:hunter2",
        ":x@hunter2#y@127.0.0.1:1",
        ":x@hunter2?y@127.0.0.1:1",
        ":x@hunter2?y=z@127.0.0.1:1",
        ":x@hunter2/y@127.0.0.1:1",
        "127.0.0.1:1/0;password=hunter2",
        "127.0.0.1:1/0&password=hunter2",
        "127.0.0.1:1/0?password=hunter2",
        "127.0.0.1:1/0?Password=hunter2&sslpassword=hunter2&pwd=hunter2&api_key=hunter2",
        "127.0.0.1:1/0?password=x&ssl-hunter2=y",
        "127.0.0.1:1/0?sslmode=require;password=hunter2",
        "127.0.0.1:1/0?sslmode=hunter2",
        "127.0.0.1:1/0?protocol=3;password=hunter2",
        "/0?host=127.0.0.1%20password=hunter2",
        "/tmp/none,password=hunter2",
        "Server=127.0.0.1;Port=1;User Id=ada;Password=hunter2;Ssl Mode=Require",
        "host=127.0.0.1 port=1 user=ada@shop password=hunter2",
        "-h 127.0.0.1 -a hunter2 --tls",
    ];
    let beginnings = [
        "",
        "redis://",
        "rediss://",
        "redis+unix://",
        "postgres://",
        "jdbc:postgresql://",
        "URL=\"redis://",
    ];
    for (beginning, form) in beginnings.iter().flat_map(|it| forms.map(|form| (it, form))) {
        // After a scheme, a lone word is a sound host.
        if !beginning.is_empty() && form.starts_with(SECRET) {
            continue;
        }
        let url = format!("{beginning}{form}");
        let (results, log) = with_every_log(|| {
            [
                shown(&RedisBackend::builder(&url).connect_lazy()),
                shown(&RedisBackend::cluster([&url]).connect_lazy()),
                shown(&RedisBackend::sentinel([&url], "main").connect_lazy()),
                shown(&PostgresBackend::builder(&url).connect_lazy()),
            ]
        });
        assert!(!format!("{results:?}{log}").contains(SECRET), "{url}: {results:#?} {log}");
    }
}

#[test]
fn a_redis_address_that_asks_for_tls_in_another_way_is_told_the_right_form() {
    for url in [
        "127.0.0.1:1,password=hunter2,ssl=True",
        "redis://:hunter2@127.0.0.1:1?ssl=true",
        "redis://:hunter2@127.0.0.1:1/0?protocol=2&TLS=1",
        "redis://:hunter2@127.0.0.1:1?ssl_cert_reqs=required",
        "redis://:hunter2@127.0.0.1:1?family=0?ssl=true",
        "redis://:hunter2@127.0.0.1:1#tls",
    ] {
        let error = RedisBackend::builder(url).connect_lazy().unwrap_err();
        assert!(error.is_invalid() && error.to_string().contains("rediss://:password@"), "{error}");
    }
}

#[tokio::test]
async fn sound_redis_addresses_connect_in_silence() {
    let server = Server::with("requirepass hunter2");
    for form in [
        ":hunter2@HOST",
        "default:hunter2@HOST/0",
        "default:hunter2@HOST?family=0",
        ":hunter2@HOST/1?ssl=false&timeout=5s",
    ] {
        let url = format!(
            "redis://{}",
            form.replace("HOST", &format!("127.0.0.1:{}", server.port.number))
        );
        let (backend, log) = with_every_log(|| RedisBackend::builder(&url).connect_lazy());
        assert!(backend.is_ok() && log.is_empty(), "{url}: {log}");
        RedisBackend::builder(url).deadline(PATIENCE).connect().await.unwrap();
    }
}

#[cfg(any(feature = "tokio-rustls-comp", feature = "tokio-native-tls-comp"))]
#[test]
fn redis_options_that_are_ignored_are_warned_of() {
    for (urls, fix) in [
        (&["rediss://127.0.0.1:1?ssl=true&ssl_cert_reqs=required"][..], None),
        (&["rediss://127.0.0.1:1?ssl_ca_certs=/ca.pem"], Some("tls_roots")),
        (&["redis://127.0.0.1:1?password=hunter2"], Some("user:password@host")),
        (&["redis://127.0.0.1:1", "rediss://127.0.0.1:2"], Some("begin them all with rediss://")),
    ] {
        let (backend, log) = with_every_log(|| RedisBackend::cluster(urls).connect_lazy());
        assert!(backend.is_ok() && log.contains(fix.unwrap_or_default()), "{urls:?}: {log}");
        assert_eq!(log.lines().count(), fix.iter().len(), "{log}");
    }
}

/// The server has no TLS, so whatever asks for it must fail.
#[tokio::test]
async fn postgres_options_that_ask_for_tls_never_connect_without_it() {
    for options in [
        "ssl=true",
        "ssl=1&sslmode=prefer",
        "ssl=require",
        "ssl=verify-full",
        "requiressl=1",
        "sslMode=require",
        "channel_binding=require",
        "sslrootcert=system",
        "sslmode=require&supa=base-pooler.x",
    ] {
        let backend = PostgresBackend::builder(format!("{}?{options}", Postgres::shared().url()));
        let error = backend.deadline(PATIENCE).connect().await.unwrap_err().to_string();
        assert!(error.contains("does not support TLS"), "{options}: {error}");
    }
}

#[tokio::test]
async fn sound_postgres_addresses_connect_in_silence() {
    for options in [
        "pgbouncer=true&connection_limit=1&schema=public",
        "target_session_attrs=read-write&connect_timeout=10",
        "sslmode=disable&channel_binding=prefer&gssencmode=disable",
        "ssl=false&options=-c%20search_path%3Dpublic&application_name=ada@shop",
    ] {
        let url = format!("{}?{options}", Postgres::shared().url());
        let (backend, log) = with_every_log(|| PostgresBackend::builder(url));
        assert_eq!(log, "", "{options}");
        backend.deadline(PATIENCE).connect().await.unwrap();
    }
}

#[test]
fn postgres_options_that_cannot_be_obeyed_are_warned_of_or_refused() {
    for (options, named) in [
        ("sslmode=require&channel_binding=require", Some("channel_binding")),
        ("sslmode=verify-full&channel_binding=require&sslnegotiation=direct", None),
        ("sslrootcert=/ca.pem", Some("sslrootcert")),
        ("sslmode=verify-full&sslcrl=/revoked.pem", Some("sslcrl")),
        ("sslaccept=strict", Some("sslaccept")),
        ("gssencmode=require", Some("gssencmode")),
        ("require_auth=scram-sha-256", Some("require_auth")),
    ] {
        let url = format!("postgres://127.0.0.1:1/shop?{options}");
        let (backend, log) = with_every_log(|| PostgresBackend::builder(url).connect_lazy());
        assert!(backend.is_ok() && log.lines().count() == named.iter().len(), "{options}: {log}");
        assert!(named.is_none_or(|it| log.contains(it) && log.contains("verify-full")), "{log}");
    }
    for (rest, cause) in [
        ("127.0.0.1:1,127.0.0.1:2/shop?target_session_attrs=read-write", "several hosts"),
        ("127.0.0.1:1,127.0.0.1/shop", "several hosts"),
        ("/shop?host=127.0.0.1,127.0.0.1", "several hosts"),
        ("127.0.0.1:1/shop?pgbouncer=true?sslmode=require", "an option follows"),
        ("127.0.0.1:1/shop?password=a#b&sslmode=require", "an option follows"),
        ("127.0.0.1:1/shop&sslmode=require", "an option follows"),
        ("127.0.0.1:1/shop?sslmode=no-verify", "verify-full"),
    ] {
        let error =
            PostgresBackend::builder(format!("postgres://{rest}")).connect_lazy().unwrap_err();
        assert!(error.is_invalid() && error.to_string().contains(cause), "{error}");
    }
}
