use std::sync::{Arc, Mutex};

use tower_quota::{Limiter, RedisBuilder, RedisCredentials};

use crate::support::{Cluster, Server, closings_are_noticed, limit, patient, until};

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
