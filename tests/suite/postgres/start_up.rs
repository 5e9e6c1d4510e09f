//! A wrong setting is an error at start-up, which names its cause and holds no password.

use futures_util::future::join_all;
use tower_quota::{Error, PostgresBackend, PostgresBuilder};

use crate::support::{PATIENCE, Port, Postgres, limit, patient_on};

#[track_caller]
fn assert_names(error: &Error, cause: &str) {
    let chain = std::iter::successors(Some(error as &dyn std::error::Error), |it| it.source());
    let all: String = chain.map(|error| format!("{error} {error:?}")).collect();
    assert!(error.to_string().contains(cause) && !all.contains("secret"), "{all}");
}

async fn refusal(postgres: PostgresBuilder) -> Error {
    assert!(!format!("{postgres:?}").contains("secret"));
    postgres.deadline(PATIENCE).connect().await.unwrap_err()
}

fn url(login: &str, port: &Port, database: &str) -> String {
    format!("postgres://{login}@127.0.0.1:{}/{database}", port.number)
}

#[test]
fn a_url_or_a_name_that_cannot_work_is_invalid() {
    for (url, cause) in [
        ("", "postgres://"),
        ("db.invalid:5432", "postgres://"),
        ("host=db.invalid password=secret", "postgres://"),
        ("mysql://ada:secret@db.invalid/shop", "postgres://"),
        ("postgres://ada:secret@db.invalid:port/shop", "port"),
        ("postgres://ada:secret/shop", "port"),
        ("postgres://ada:1/secret@db.invalid/shop", "percent-encoded"),
        ("postgres://ada:1?secret@db.invalid/shop", "percent-encoded"),
        ("postgres://ada:#secret@db.invalid/shop", "percent-encoded"),
        ("postgres://db.invalid/shop?password=secret&sslmode=sure", "sure"),
    ] {
        let error = PostgresBackend::builder(url).connect_lazy().unwrap_err();
        assert!(error.is_invalid());
        assert_names(&error, cause);
    }
    let sound = || {
        PostgresBackend::builder(" PostgreSQL://db.invalid/shop?user=ada@shop&password=secret\n")
    };
    assert!(!format!("{:?}", sound().connect_lazy().unwrap()).contains("secret"));
    for table in ["", "a.b.c", "a b", "a;", "\"a\"\"b\"", "é", &"a".repeat(64)] {
        assert_names(&sound().table(table).connect_lazy().unwrap_err(), "invalid table name");
    }
}

#[tokio::test]
async fn a_wrong_address_password_or_database_is_named() {
    let (server, closed) = (Postgres::shared(), Port::free());
    server.run("CREATE ROLE ada LOGIN PASSWORD 'secret'");
    for (url, cause) in [
        (url("ada:secret", &closed, "postgres"), "refused"),
        (url("ada:not-secret", &server.port, "postgres"), "password authentication failed"),
        (url("ada:secret", &server.port, "shop"), "\"shop\" does not exist"),
        (url("ada:secret", &server.port, "postgres?sslmode=require"), "TLS"),
    ] {
        let error = refusal(PostgresBackend::builder(url)).await;
        assert_names(&error, cause);
        assert_names(&error, "Postgres at 127.0.0.1:");
    }
}

#[tokio::test]
async fn a_role_that_may_not_create_needs_the_documented_sql_and_all_of_it() {
    let server = Postgres::shared();
    server.run("CREATE ROLE limiter LOGIN PASSWORD 'secret'");
    server.run("CREATE SCHEMA locked");
    let backend = || {
        PostgresBackend::builder(url("limiter:secret", &server.port, "postgres"))
            .table("Locked.tower_quota")
    };
    assert_names(&refusal(backend()).await, "USAGE on its schema");
    server.run("GRANT USAGE ON SCHEMA locked TO limiter");
    assert_names(&refusal(backend()).await, "is missing, and cannot be created: permission denied");

    server.run(&format!("SET search_path = locked; {}", super::stored_format::documented_sql()));
    for privilege in ["SELECT", "INSERT", "UPDATE", "DELETE"] {
        server.run(&format!("REVOKE {privilege} ON locked.tower_quota FROM limiter"));
        assert_names(
            &refusal(backend()).await,
            "permission denied for table tower_quota; the role needs",
        );
        server.run(&format!("GRANT {privilege} ON locked.tower_quota TO limiter"));
    }
    let decision = patient_on(backend()).await.check(&limit("9/day"), "ada").await;
    assert_eq!((decision.remaining(), decision.is_fallback()), (Some(8), false));
}

#[tokio::test]
async fn a_table_of_another_form_is_named() {
    let server = Postgres::shared();
    for (table, columns, cause) in [
        ("orders", "id int", "column \"key\""),
        ("keyless", "key text, value bytea, expires timestamptz", "no unique"),
        ("textual", "key text PRIMARY KEY, value text, expires timestamptz", "text"),
        ("narrow", "key varchar(20) PRIMARY KEY, value bytea, expires timestamptz", "too long"),
    ] {
        server.run(&format!("CREATE TABLE {table} ({columns})"));
        assert_names(&refusal(server.backend().table(table)).await, cause);
        assert_eq!(server.number(&format!("SELECT count(*) FROM {table}")), 0);
    }
    assert_names(&refusal(server.backend().table("nowhere.quota")).await, "schema \"nowhere\"");
}

#[tokio::test]
async fn replicas_that_start_together_create_one_table_and_again_if_it_is_dropped() {
    let server = Postgres::shared();
    for round in 0..3 {
        let table = format!("\"Together-{round}\"");
        let replicas = join_all((0..8).map(|_| patient_on(server.backend().table(&table)))).await;
        server.run(&format!("DROP TABLE {table}"));
        let daily = limit("3/day");
        let decisions = join_all(replicas.iter().map(|it| it.check(&daily, "ada"))).await;
        assert!(decisions.iter().all(|decision| !decision.is_fallback()));
        assert_eq!(decisions.iter().filter(|decision| decision.is_admitted()).count(), 3);
    }
}
