use std::net::IpAddr;
use tower_quota::{Error, RateLimitLayer, key::PeerAddr};

pub(crate) async fn unblock(layer: &RateLimitLayer, address: IpAddr) -> Result<(), Error> {
    let (mut head, ()) = http::Request::new(()).into_parts();
    head.extensions.insert(PeerAddr::from(address));

    for rule in layer.explain(&head).await?.outcomes() {
        let (name, id, used, quota) = (rule.name(), rule.key_id(), rule.used(), rule.quota());
        println!("{name} {id}: {used} of {quota}, locked for {:?}", rule.locked_for());
        if rule.is_denied() {
            layer.reset_rule(name, &head).await?;
        }
    }
    Ok(())
}
