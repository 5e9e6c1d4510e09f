//! The text form of the trusted proxies: `none`, `N hops` or ranges, and then perhaps `header NAME`.

use std::{fmt, str::FromStr};

use super::forwarding::X_FORWARDED_FOR;
use super::proxies::{Proxies, Trust};
use crate::error::{Error, quoted};

const EXAMPLES: &str = "write none, \"2 hops\" or \"10.0.0.0/8, ::1 header x-real-ip\"";

impl fmt::Display for Proxies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.trust {
            Trust::Hops(1) => f.write_str("1 hop")?,
            Trust::Hops(count) => write!(f, "{count} hops")?,
            Trust::Networks(networks) if networks.is_empty() => f.write_str("none")?,
            Trust::Networks(networks) => f.write_str(&networks.to_list())?,
        }
        if self.header == X_FORWARDED_FOR { Ok(()) } else { write!(f, " header {}", self.header) }
    }
}

impl FromStr for Proxies {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse(&text.to_lowercase()).map_err(|why| {
            Error::invalid(format!("invalid proxies {}: {why}; {EXAMPLES}", quoted(text)))
        })
    }
}

fn parse(text: &str) -> Result<Proxies, Error> {
    let words = text.split(|c: char| c.is_whitespace() || ",;=".contains(c));
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    let (trust, header) = match &words[..] {
        [trust @ .., "header" | "header:", name] => (trust, *name),
        trust => (trust, "x-forwarded-for"),
    };
    let proxies = match trust {
        // An unset variable must not turn the trust off in silence.
        [] => return Err(Error::invalid("it names none")),
        ["none"] => Proxies::none(),
        [count, "hop" | "hops"] | ["hops" | "hops:", count] => {
            Proxies::hops(count.parse().map_err(|_| Error::invalid("hops run from 0 to 255"))?)
        }
        cidrs => Proxies::cidrs(cidrs)?,
    };
    proxies.header(header)
}

serde_as_text!(Proxies);
