//! What the URLs of Redis and Postgres have in common: how to show one without its password.
//!
//! A malformed address can have its password anywhere. So a message shows only the parts that look like
//! a scheme, a host, a port or a socket's path, and hides everything else.

use std::net::IpAddr;

const HIDDEN: &str = "***";

/// An address that was refused, as a message may show it.
pub(super) fn redacted(url: &str) -> String {
    let is_scheme = |text: &str| text.chars().all(|it| it.is_ascii_alphanumeric() || it == '+');
    let scheme = url.split_once("://").filter(|(scheme, _)| is_scheme(scheme));
    let (scheme, rest) = url.split_at(scheme.map_or(0, |(scheme, _)| scheme.len() + "://".len()));

    // A password may hold an `@`, a `?` or a `#`. The login and the query then overlap, and leave no place.
    let login_end = rest.rfind('@').map_or(0, |at| at + 1);
    let query_start = rest.find(['?', '#']).unwrap_or(rest.len());
    let is_list_of_settings = rest[..login_end].contains([',', ';', '=', ' ']);
    let place = rest.get(login_end..query_start).filter(|_| !is_list_of_settings);
    let Some(place) = place.and_then(|place| shown_place(place, !scheme.is_empty())) else {
        return format!("{scheme}{HIDDEN}");
    };
    let login = if login_end > 0 { "***@" } else { "" };
    let query = if query_start < rest.len() { "?***" } else { "" };
    format!("{scheme}{login}{place}{query}")
}

/// A host and a port, or a socket's path. `None` if the text may be something else.
fn shown_place(place: &str, has_scheme: bool) -> Option<String> {
    let (server, path) = place.split_at(place.find('/').unwrap_or(place.len()));
    if server.is_empty() {
        return (has_scheme && path.split('/').all(is_name)).then(|| path.to_owned());
    }
    let host = match server.rsplit_once(':') {
        Some((host, port)) if port.parse::<u16>().is_ok() => host,
        _ => server,
    };
    // Without a scheme, any other word may be a token that was given in place of the URL.
    let is_shown = host == "localhost" || is_ip(host) || (has_scheme && is_name(host));
    is_shown.then(|| format!("{server}{}", if path.is_empty() { "" } else { "/***" }))
}

/// A URL parser also takes `host,password=secret` for a host, which would then be shown and sent to DNS.
pub(super) fn is_host(text: &str) -> bool {
    is_name(text) || is_ip(text)
}

fn is_name(text: &str) -> bool {
    text.chars().all(|it| it.is_alphanumeric() || "-_.".contains(it))
}

fn is_ip(text: &str) -> bool {
    // An IPv6 address may be in brackets, and may end with the name of an interface.
    let text = text.trim_matches(['[', ']']);
    let (address, interface) = text.split_once('%').unwrap_or((text, ""));
    address.parse::<IpAddr>().is_ok() && is_name(interface)
}

/// Whether a password is cut short by a `/`, `?`, `#` or `@` in it. Its pieces would be taken for the host, the
/// port or the database, and shown. `rest` is the URL after its scheme.
///
/// An `@` is in its place in the value of an option for which `may_hold_at` is true.
pub(super) fn has_cut_password(rest: &str, may_hold_at: impl Fn(&str) -> bool) -> bool {
    let after_host = rest.find(['/', '?', '#']).map_or("", |end| &rest[end..]);
    let (path, query) = after_host.split_once('?').unwrap_or((after_host, ""));
    let is_misplaced = |option: &str| match option.split_once('=') {
        Some((name, value)) => name.contains('@') || (value.contains('@') && !may_hold_at(name)),
        None => option.contains('@'),
    };
    // In `host,password=a@b`, the `@` is the password's own.
    let login =
        rest[..rest.len() - after_host.len()].rsplit_once('@').map_or("", |(login, _)| login);
    login.to_ascii_lowercase().contains("password=")
        || path.contains('@')
        || query.split('&').any(is_misplaced)
}

/// Whether a part of a URL has swallowed a password or a demand for TLS, as after a wrong separator.
pub(super) fn has_stray_option(part: &str) -> bool {
    let part = part.to_ascii_lowercase();
    ["password=", "pwd=", "sslmode=", "ssl=", "tls="].iter().any(|option| part.contains(option))
}

/// Whether an option's name is about encryption, or about proving who the server is.
pub(super) fn is_about_safety(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let words =
        ["ssl", "tls", "cert", "verify", "secure", "encrypt", "gssenc", "require", "binding"];
    words.iter().any(|word| name.contains(word))
}

/// Whether an option's value turns it off, or leaves it optional.
pub(super) fn asks_for_nothing(value: &str) -> bool {
    let values = ["0", "false", "no", "off", "none", "cert_none", "disable", "allow", "prefer"];
    values.iter().any(|it| it.eq_ignore_ascii_case(value))
}

/// A word of the URL, such as an option's name, unless it looks like a piece of something else.
pub(super) fn shown_word(word: &str) -> &str {
    let is_word = word.chars().all(|it| it.is_ascii_alphabetic() || "-_".contains(it));
    if is_word { word } else { HIDDEN }
}
