//! A set of address ranges.

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;

use crate::error::{Error, quoted};

/// A set of CIDR ranges, such as an internal network to
/// [exempt](crate::RateLimitLayerBuilder::exempt).
///
/// ```
/// use tower_quota::key::Networks;
///
/// let internal = Networks::cidrs(["10.0.0.0/8", "::1"])?;
/// assert!(internal.contains("::ffff:10.1.2.3".parse()?));
/// assert!(!internal.contains("203.0.113.7".parse()?));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Networks(Arc<[IpNet]>);

impl Networks {
    /// The ranges written like `10.0.0.0/8` or `2001:db8::/32`. A bare address is a range of one.
    ///
    /// # Errors
    ///
    /// If one is neither a range nor an address.
    pub fn cidrs(cidrs: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, Error> {
        cidrs.into_iter().map(|cidr| parse(cidr.as_ref())).collect::<Result<_, _>>().map(Self)
    }

    /// Whether the address is in any range. An IPv4-mapped address is its IPv4 address.
    pub fn contains(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        self.0.iter().any(|network| network.contains(&address))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a range holds every IPv4 or every IPv6 address.
    pub(super) fn has_everything(&self) -> bool {
        self.0.iter().any(|network| network.prefix_len() == 0)
    }

    pub(super) fn to_list(&self) -> String {
        self.0.iter().map(IpNet::to_string).collect::<Vec<_>>().join(", ")
    }
}

fn parse(cidr: &str) -> Result<IpNet, Error> {
    let text = cidr.trim();
    let network =
        text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).map_err(|_| {
            let cidr = quoted(cidr);
            Error::invalid(format!(
                "invalid CIDR {cidr}: write one like 10.0.0.0/8 or 2001:db8::/32"
            ))
        })?;
    // Addresses are compared in canonical form, which an IPv4-mapped range would never match.
    Ok(match (network.addr(), network.addr().to_canonical()) {
        (IpAddr::V6(_), ipv4 @ IpAddr::V4(_)) if network.prefix_len() >= 96 => {
            IpNet::new(ipv4, network.prefix_len() - 96).unwrap_or(network)
        }
        _ => network,
    })
}
