//! The routes and methods that a rule applies to.

use http::{Method, request::Parts};

use crate::error::{Error, quoted};
use crate::key;

/// With no routes and no methods, it includes every request.
#[derive(Clone, Default)]
pub(super) struct Routes(Option<Box<Chosen>>);

#[derive(Clone, Default)]
struct Chosen {
    /// A router for each route, since one router would refuse two that overlap.
    routes: Vec<matchit::Router<()>>,
    /// The routes as they were written.
    #[cfg(feature = "axum")]
    texts: Vec<String>,
    methods: Vec<Method>,
    /// Reported when the layer is built.
    fault: Option<Error>,
}

impl Routes {
    pub(super) fn add(&mut self, route: &str) {
        let chosen = self.0.get_or_insert_default();
        #[cfg(feature = "axum")]
        chosen.texts.push(route.trim().to_owned());
        match router(route.trim()) {
            Ok(router) => chosen.routes.push(router),
            Err(why) => {
                let fault = Error::invalid(format!("invalid route {}: {why}", quoted(route)));
                chosen.fault.get_or_insert(fault);
            }
        }
    }

    pub(super) fn add_methods(&mut self, methods: impl IntoIterator<Item = Method>) {
        let chosen = self.0.get_or_insert_default();
        chosen.methods.extend(methods);
        if chosen.methods.contains(&Method::GET) {
            chosen.methods.push(Method::HEAD);
        } else if chosen.methods.is_empty() {
            let fault = "the list of methods is empty; name one, such as Method::POST";
            chosen.fault.get_or_insert(Error::invalid(fault));
        }
    }

    pub(super) fn fault(&self) -> Option<&Error> {
        self.0.as_ref()?.fault.as_ref()
    }

    /// The application's route that served the request, if that is one of these with a prefix before it.
    #[cfg(feature = "axum")]
    pub(super) fn under_a_prefix<'a>(&self, request: &'a Parts) -> Option<&'a str> {
        let served = request.extensions.get::<axum::extract::MatchedPath>()?.as_str();
        let chosen = self.0.as_ref().filter(|chosen| chosen.has_method_of(request))?;
        chosen.texts.iter().any(|it| it.len() > 1 && served.ends_with(it)).then_some(served)
    }

    #[cfg(not(feature = "axum"))]
    pub(super) fn under_a_prefix<'a>(&self, _: &'a Parts) -> Option<&'a str> {
        None
    }

    #[inline]
    pub(super) fn include(&self, request: &Parts) -> bool {
        self.0.as_ref().is_none_or(|chosen| chosen.include(request))
    }
}

impl Chosen {
    fn has_method_of(&self, request: &Parts) -> bool {
        self.methods.is_empty() || self.methods.contains(&request.method)
    }

    /// Paths are compared as they were sent, with no decoding, as axum and tonic route them.
    fn include(&self, request: &Parts) -> bool {
        let is_route = |path| self.routes.iter().any(|route| route.at(path).is_ok());
        self.has_method_of(request)
            && (self.routes.is_empty()
                || is_route(request.uri.path())
                || is_route(key::whole_path(request)))
    }
}

/// Refuses the spellings that would be taken literally, and so would never match.
fn router(route: &str) -> Result<matchit::Router<()>, String> {
    if !route.starts_with('/') {
        return Err("begin it with a slash, as in /users/{id} or /package.Service/Method".into());
    }
    if route.split('/').any(|segment| segment.starts_with([':', '*'])) {
        return Err("write one segment as {id}, and all that follow as {*rest}".into());
    }
    if !route.bytes().all(|byte| byte.is_ascii_graphic() && !b"?#".contains(&byte)) {
        return Err("write only the path, percent-encoded, as in /caf%C3%A9/{id}".into());
    }
    let mut router = matchit::Router::new();
    router.insert(route, ()).map_err(|error| format!("{error}; write it like /users/{{id}}"))?;
    Ok(router)
}
