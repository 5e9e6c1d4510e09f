//! Vets a URL before sqlx reads it. sqlx ignores an option that it does not know, even one that asks for
//! TLS, and logs its value, even a password. So it is given only the options that it knows.

use percent_encoding::percent_decode_str;

use crate::backend::address::{self, asks_for_nothing, has_stray_option, shown_word};

/// The options that every supported version of sqlx reads, beside `options[name]`.
const KNOWN_TO_SQLX: [&str; 18] = [
    "application_name",
    "dbname",
    "host",
    "hostaddr",
    "options",
    "password",
    "port",
    "ssl-ca",
    "ssl-cert",
    "ssl-key",
    "ssl-mode",
    "ssl-root-cert",
    "sslcert",
    "sslkey",
    "sslmode",
    "sslrootcert",
    "statement-cache-capacity",
    "user",
];
const MODES: [&str; 6] = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];
/// Options about TLS whose loss makes a connection no less safe.
const HARMLESS: [&str; 3] = ["sslcompression", "sslnegotiation", "sslsni"];

const SEVERAL_HOSTS: &str = "it names several hosts, and only one is supported, so give a name or a \
    proxy that leads to the primary";
const STRAY_OPTION: &str = "an option follows something other than the first `?` or an `&`";

#[derive(Default)]
pub(super) struct Url {
    /// The URL to give to sqlx. It holds the password.
    pub(super) text: String,
    /// Whether an option other than `sslmode` asks for TLS.
    pub(super) needs_tls: bool,
    pub(super) needs_channel_binding: bool,
    pub(super) names_root_certificate: bool,
    /// `sslrootcert=system`, which to psql means `verify-full` against the system's roots.
    names_system_roots: bool,
    /// The names of the options that ask for safety, and cannot be obeyed.
    pub(super) ignored: Vec<String>,
}

impl Url {
    /// The error is the reason why the URL is invalid, and holds no password.
    pub(super) fn vet(url: &str) -> Result<Self, String> {
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        if !["postgres", "postgresql"].iter().any(|known| known.eq_ignore_ascii_case(scheme)) {
            return Err("it does not begin with postgres://".into());
        }
        if address::has_cut_password(rest, |name| is_known(name) || name.contains("password")) {
            return Err("it has a `/`, `?`, `#` or an option before its `@`".into());
        }
        let (rest, fragment) = rest.split_once('#').unwrap_or((rest, ""));
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, database) = place.split_at(place.find('/').unwrap_or(place.len()));
        let server = authority.rsplit('@').next().unwrap_or_default();
        let user = authority.split([':', '@']).next().unwrap_or_default();
        if fragment.contains('=')
            || [user, server, database].iter().any(|it| has_stray_option(&decoded(it)))
        {
            return Err(STRAY_OPTION.into());
        }
        let host =
            server.rsplit_once(':').filter(|_| !server.ends_with(']')).map_or(server, |it| it.0);
        check_host(&decoded(if server.contains(',') { server } else { host }))?;

        let (mut vetted, mut kept) =
            (Self::default(), form_urlencoded::Serializer::new(String::new()));
        let mut has_host_option = false;
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            has_host_option |= name == "host";
            if let Some(name) = vetted.read_option(&name, &value)? {
                kept.append_pair(name, &value);
            }
        }
        // This option is added last, since sqlx obeys the last `sslmode`.
        if vetted.names_system_roots {
            kept.append_pair("sslmode", "verify-full");
        }
        // psql takes `user@/database?host=/socket`, but to a URL parser a login needs a host.
        let stand_in = if has_host_option && authority.ends_with('@') { "localhost" } else { "" };
        vetted.text = format!("postgres://{authority}{stand_in}{database}?{}", kept.finish());
        Ok(vetted)
    }

    /// Notes what the option asks for. Returns the name under which sqlx is to have it, if any.
    fn read_option<'a>(&mut self, name: &'a str, value: &str) -> Result<Option<&'a str>, String> {
        let lower_case = name.to_ascii_lowercase();
        if !lower_case.contains("password") && has_stray_option(value) {
            return Err(STRAY_OPTION.into());
        }
        let is_mode = MODES.iter().any(|mode| mode.eq_ignore_ascii_case(value));
        match &*lower_case {
            "sslmode" | "ssl-mode" | "ssl_mode" if is_mode => return Ok(Some("sslmode")),
            "sslmode" | "ssl-mode" => {
                let (value, modes) = (shown_word(value), MODES.join(", "));
                return Err(format!("the sslmode \"{value}\" is none of {modes}"));
            }
            "ssl" | "tls" | "usessl" | "requiressl" if value.starts_with("verify") && is_mode => {
                self.needs_tls = true;
                return Ok(Some("sslmode"));
            }
            "ssl" | "tls" | "usessl" | "requiressl" => self.needs_tls |= !asks_for_nothing(value),
            "channel_binding" | "channelbinding" if !asks_for_nothing(value) => {
                (self.needs_tls, self.needs_channel_binding) = (true, true);
            }
            "sslrootcert" if value == "system" => self.names_system_roots = true,
            _ if is_known(name) => {
                if name == "host" {
                    check_host(value)?;
                }
                self.names_root_certificate |= name.contains("root") || name == "ssl-ca";
                return Ok(Some(name));
            }
            other if HARMLESS.contains(&other) || asks_for_nothing(value) => {}
            other if address::is_about_safety(other) => self.ignored.push(shown_word(name).into()),
            _ => {}
        }
        Ok(None)
    }
}

fn is_known(name: &str) -> bool {
    KNOWN_TO_SQLX.contains(&name) || name.starts_with("options[")
}

fn check_host(host: &str) -> Result<(), String> {
    match host {
        _ if host.contains(',') => Err(SEVERAL_HOSTS.into()),
        _ if host.starts_with('/') || address::is_host(host) => Ok(()),
        _ => Err("its host is neither a name, an address nor a socket's directory".into()),
    }
}

fn decoded(part: &str) -> String {
    percent_decode_str(part).decode_utf8_lossy().into_owned()
}
