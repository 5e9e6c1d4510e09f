use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, RwLock};
use std::time::Duration;

use tower_quota::{Limiter, RedisBuilder, RedisCredentials};

use crate::support::{Cluster, Logs, Server, closings_are_noticed, limit, patient, until};

/// Rotates the password of the user `app` twice, and replaces the connections each time.
pub(crate) async fn assert_rotation_is_followed(redis: RedisBuilder, servers: &[&Server]) {
    let password = Arc::new(Mutex::new(String::new()));
    let rotate = |next: &str| {
        *password.lock().unwrap() = next.to_owned();
        for server in servers {
            server.run(&format!("ACL SETUSER app on resetpass >{next} ~* +@all"));
            server.run("CLIENT KILL USER app");
        }
    };
    let current = password.clone();
    let hook = move || {
        let credentials = RedisCredentials::new(&*current.lock().unwrap()).username("app");
        async { Ok::<_, std::io::Error>(credentials) }
    };
    rotate("first");
    let (limiter, limit) = (patient(redis.credentials(hook)).await, limit("9/h"));
    for (next, remaining) in [("second", 8), ("third", 7)] {
        rotate(next);
        closings_are_noticed().await;
        for key in 0..10 {
            let decision = limiter.check(&limit, key).await;
            assert_eq!((decision.remaining(), decision.is_fallback()), (Some(remaining), false));
        }
        assert!(servers[0].info_has("CLIENT LIST", "user=app"));
    }
}

#[tokio::test]
async fn the_hook_supplies_a_rotated_password_to_a_server_and_to_a_cluster() {
    let (server, cluster) = (Server::start(), Cluster::start());
    assert_rotation_is_followed(server.backend(), &[&server]).await;
    assert_rotation_is_followed(cluster.backend(), &cluster.nodes.each_ref()).await;
}

#[tokio::test]
async fn a_hook_that_fails_or_panics_is_an_outage_that_ends_when_it_works() {
    let server = Server::with("requirepass hunter2");
    let failing = || async { Err::<RedisCredentials, _>("the vault is sealed") };
    let error = server.backend().credentials(failing).connect().await.unwrap_err();
    assert!(error.is_unavailable() && error.to_string().contains("the vault is sealed"), "{error}");

    let passwords = Mutex::new(vec![Some("hunter2"), None]);
    let hook = move || {
        let password = passwords.lock().unwrap().pop().flatten();
        async move { Ok::<_, &str>(RedisCredentials::new(password.expect("the hook's own bug"))) }
    };
    let limiter = Limiter::new(server.backend().credentials(hook).connect_lazy().unwrap());
    until("it is degraded", async || limiter.health().is_degraded()).await;
    until("it recovers", async || !limiter.health().is_degraded()).await;
    assert!(!format!("{:?}", RedisCredentials::new("hunter2")).contains("hunter2"));
}

#[tokio::test]
async fn a_hook_that_blocks_keeps_only_a_few_threads() {
    let (server, calls, gate) =
        (Server::start(), Arc::new(AtomicUsize::new(0)), Arc::new(RwLock::new(())));
    let (counted, shut, (open, opened)) =
        (calls.clone(), gate.clone(), std::sync::mpsc::channel::<()>());
    let (say_shut, is_shut) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let _shut = shut.write().unwrap();
        say_shut.send(()).unwrap();
        opened.recv().unwrap_err()
    });
    is_shut.recv().unwrap();
    let hook = move || {
        counted.fetch_add(1, SeqCst);
        drop(gate.read());
        async { Ok::<_, &str>(RedisCredentials::new("any").username("default")) }
    };
    let limiter = Limiter::new(server.backend().credentials(hook).connect_lazy().unwrap());
    until("it stops calling", async || {
        format!("{:?}", limiter.health()).contains("still blocking")
    })
    .await;
    assert!(calls.load(SeqCst) <= 4, "{calls:?}");
    drop(open);
    until("it recovers", async || !limiter.health().is_degraded()).await;
}

#[tokio::test]
async fn a_token_is_renewed_on_the_open_connection_even_after_a_failure() {
    let (logs, server, user) = (Logs::capture(), Server::start(), Arc::new(Mutex::new("first")));
    server.run("ACL SETUSER first on >hunter2 ~* +@all");
    let current = user.clone();
    let hook = move || {
        let credentials = RedisCredentials::new("hunter2").username(*current.lock().unwrap());
        async { Ok::<_, &str>(credentials.renew_after(Duration::ZERO)) }
    };
    let limiter = patient(server.backend().credentials(hook)).await;
    let connection_of = |user: &str| {
        let clients: String = server.get("CLIENT LIST");
        let client = clients.lines().find(|line| line.contains(&format!("user={user}")));
        client.map(|line| line.split(' ').next().unwrap().to_owned())
    };
    let before = connection_of("first").unwrap();

    *user.lock().unwrap() = "second";
    until("it is logged", async || logs.backend_lines_with(&server.port, "not renewed") > 0).await;
    assert!(!limiter.check(&limit("9/h"), 1).await.is_fallback());
    server.run("ACL SETUSER second on >hunter2 ~* +@all");
    until("it is renewed", async || connection_of("second").as_ref() == Some(&before)).await;
    assert_eq!(
        ["not renewed", "hunter2"].map(|it| logs.backend_lines_with(&server.port, it)),
        [1, 0]
    );

    drop(limiter);
    until("the renewals end", async || connection_of("second").is_none()).await;
}
