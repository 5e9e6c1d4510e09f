//! Ways to take a [`Key`] from a request's head.
//!
//! **Text that the client invents is not an identity**: each new value is a new budget. Key on what
//! authentication verified, with [`extension`], and put a per-address rule beside any rule on a
//! [`header`], a [`bearer_token`], a [`query`] parameter or a [`path`].
//!
//! ```
//! use tower_quota::{Key, key};
//!
//! #[derive(Clone)]
//! struct Account {
//!     id: u64,
//! }
//!
//! let who = key::extension(|account: &Account| account.id).or(key::peer_ip());
//!
//! let request = http::Request::builder().extension(Account { id: 7 }).body(())?;
//! assert_eq!(who.extract(&request.into_parts().0)?, Some(Key::from(7)));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod address;
mod extractor;
mod forwarding;
mod networks;
mod peer;
mod proxies;
mod proxies_text;
mod proxy_warnings;
#[cfg(feature = "axum")]
mod route;

use std::borrow::Cow;

pub use address::{client_ip, client_network, peer_ip};
pub use extractor::Extractor;
use http::header::{AUTHORIZATION, FORWARDED};
use http::{HeaderName, Method, request::Parts};
pub use networks::Networks;
pub(crate) use peer::NoPeer;
pub use peer::PeerAddr;
use percent_encoding::percent_decode_str;
pub use proxies::Proxies;
#[cfg(feature = "axum")]
pub use route::{matched_route, path_param};

use crate::error::{Error, quoted};
use crate::identity::{Key, Shape, Source};

/// A header's value, without the spaces around it. An empty or repeated header is a missing key.
///
/// A name that is not a header's is an error when the layer is built.
///
/// A client can invent a new value for each request, so keep a rule by address beside this.
///
/// ```
/// use http::Request;
/// use tower_quota::{Key, key};
///
/// let (head, ()) = Request::get("/").header("x-tenant", " acme ").body(())?.into_parts();
/// assert_eq!(key::header("X-Tenant").extract(&head)?, Some(Key::header("x-tenant", "acme")));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn header(name: impl AsRef<str>) -> Extractor {
    let name = match header_name(name.as_ref()) {
        Ok(name) => name,
        Err(error) => return Extractor::invalid(error),
    };
    if name == forwarding::X_FORWARDED_FOR || name == FORWARDED {
        tracing::warn!(
            target: "tower_quota",
            "proxies keep what a client writes in {name}, so with key::header each client chooses \
             its own key; use key::client_ip"
        );
    }
    let (shape, is_repeated) =
        (Shape::Named(Source::Header, name.to_string()), repeats_header(name.clone()));
    from_fn(move |request| {
        Some(Key::named(Source::Header, name.as_str(), sole_header(request, &name)?))
    })
    .built_in(shape)
    .repeated_if(is_repeated)
}

/// The token of an `Authorization: Bearer` header. It is not verified.
///
/// ```
/// use http::Request;
/// use tower_quota::{Key, key};
///
/// let (head, ()) = Request::get("/").header("authorization", "bearer sk-1").body(())?.into_parts();
/// assert_eq!(key::bearer_token().extract(&head)?, Some(Key::bearer_token("sk-1")));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn bearer_token() -> Extractor {
    from_fn(|request| {
        let (scheme, token) = sole_header(request, &AUTHORIZATION)?.split_at_checked(6)?;
        let is_bearer =
            scheme.eq_ignore_ascii_case(b"bearer") && token.first()?.is_ascii_whitespace();
        is_bearer.then(|| Key::bearer_token(token.trim_ascii()))
    })
    .built_in(Shape::Plain(Source::BearerToken))
    .repeated_if(repeats_header(AUTHORIZATION))
}

/// A query parameter, percent-decoded. An empty or repeated parameter is a missing key.
///
/// ```
/// use http::Request;
/// use tower_quota::{Key, key};
///
/// let (head, ()) = Request::get("/search?user=ada%20l").body(())?.into_parts();
/// assert_eq!(key::query("user").extract(&head)?, Some(Key::query("user", "ada l")));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn query(name: impl Into<String>) -> Extractor {
    let name = name.into();
    let settings = name.clone();
    from_fn(move |request| {
        let value = sole(query_values(request, &name))?;
        (!value.is_empty()).then(|| Key::query(&name, &value))
    })
    .built_in(Shape::Named(Source::Query, settings.clone()))
    .repeated_if(move |request| query_values(request, &settings).nth(1).is_some())
}

fn query_values<'a>(request: &'a Parts, name: &'a str) -> impl Iterator<Item = Cow<'a, str>> {
    let pairs = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
    pairs.filter_map(move |(found, value)| (found == name).then_some(value))
}

/// What `key` makes of the request's extension of type `T`, such as the account that an
/// authentication layer in front has put there.
///
/// ```
/// use http::Request;
/// use tower_quota::{Key, key};
///
/// #[derive(Clone)]
/// struct Account {
///     id: u64,
/// }
///
/// let (head, ()) = Request::get("/").extension(Account { id: 7 }).body(())?.into_parts();
/// assert_eq!(key::extension(|account: &Account| account.id).extract(&head)?, Some(Key::from(7)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn extension<T, K>(key: impl Fn(&T) -> K + Send + Sync + 'static) -> Extractor
where
    T: Send + Sync + 'static,
    K: Into<Key>,
{
    from_fn(move |request| request.extensions.get().map(&key))
}

/// The request's method. `HEAD` counts as `GET`, since it runs the same handler.
pub fn method() -> Extractor {
    from_fn(|request| {
        let method = if request.method == Method::HEAD { &Method::GET } else { &request.method };
        Some(Key::part(Source::Method, method.as_str().as_bytes()))
    })
    .built_in(Shape::Plain(Source::Method))
    .never_missing()
}

/// The request's path, percent-decoded. For gRPC it names the service and the method.
///
/// It is the whole path, even in an axum router that is nested under a prefix.
pub fn path() -> Extractor {
    from_fn(|request| {
        let path = Cow::from(percent_decode_str(whole_path(request)));
        Some(Key::part(Source::Path, &path))
    })
    .built_in(Shape::Plain(Source::Path))
    .never_missing()
}

/// axum's `nest` strips its prefix from the URI.
pub(crate) fn whole_path(request: &Parts) -> &str {
    #[cfg(feature = "axum")]
    if let Some(axum::extract::OriginalUri(uri)) = request.extensions.get() {
        return uri.path();
    }
    request.uri.path()
}

/// The same key for every request, which makes one budget for all.
pub fn constant(key: impl Into<Key>) -> Extractor {
    let key = key.into();
    from_fn(move |_| Some(key.clone())).never_missing()
}

/// Whatever `extract` returns. `None` is a missing key.
///
/// To key on text in the request, return `Some(Key::from(text))`.
///
/// ```
/// use http::Request;
/// use tower_quota::{Key, key};
///
/// let tenant = key::from_fn(|request| request.uri.host()?.split('.').next().map(Key::from));
///
/// let (head, ()) = Request::get("https://acme.example.com/").body(())?.into_parts();
/// assert_eq!(tenant.extract(&head)?, Some(Key::from("acme")));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn from_fn<K: Into<Key>>(
    extract: impl Fn(&Parts) -> Option<K> + Send + Sync + 'static,
) -> Extractor {
    Extractor::new(move |request| Ok(extract(request).map(Into::into)))
}

fn header_name(name: &str) -> Result<HeaderName, Error> {
    name.trim().parse().map_err(|_| {
        Error::invalid(format!("invalid header name {}: write it like x-api-key", quoted(name)))
    })
}

/// Servers disagree on which of several values counts, so several are as good as none.
fn sole<T>(mut values: impl Iterator<Item = T>) -> Option<T> {
    values.next().filter(|_| values.next().is_none())
}

fn repeats_header(name: HeaderName) -> impl Fn(&Parts) -> bool {
    move |request| request.headers.get_all(&name).iter().nth(1).is_some()
}

fn sole_header<'a>(request: &'a Parts, name: &HeaderName) -> Option<&'a [u8]> {
    let value = sole(request.headers.get_all(name).iter())?.as_bytes().trim_ascii();
    (!value.is_empty()).then_some(value)
}
