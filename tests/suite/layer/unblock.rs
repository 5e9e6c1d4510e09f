use std::net::IpAddr;
use tower_quota::{Error, RateLimitLayer, key::PeerAddr};

pub(crate) async fn unblock(layer: &RateLimitLayer, address: IpAddr) -> Result<(), Error> {
    let (mut head, ()) = http::Request::post("/login").body(()).unwrap().into_parts();
    head.extensions.insert(PeerAddr::from(address));

    let decision = layer.explain(&head).await?;
    for (rule, done) in layer.limiter().unblock(decision.outcomes(), &[]).await? {
        println!("{rule}: {done}");
    }
    Ok(())
}
