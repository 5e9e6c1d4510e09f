//! Extractors of what axum's router matched.

use axum::extract::{FromRequestParts, MatchedPath, RawPathParams};
use futures_util::FutureExt;

use super::{Extractor, from_fn};
use crate::identity::{Key, Shape, Source};

/// The route's pattern, such as `/users/{id}`.
///
/// axum knows it under `Router::layer` and `route_layer`. In a fallback, or with the layer around a
/// whole router, it is a missing key.
pub fn matched_route() -> Extractor {
    from_fn(|request| {
        let route = request.extensions.get::<MatchedPath>()?;
        Some(Key::part(Source::Route, route.as_str().as_bytes()))
    })
    .built_in(Shape::Plain(Source::Route))
}

/// A parameter of the route, percent-decoded. It is known wherever [`matched_route`] is.
pub fn path_param(name: impl Into<String>) -> Extractor {
    let name = name.into();
    let shape = Shape::Named(Source::PathParam, name.clone());
    from_fn(move |request| {
        // axum hands these out only to an extractor, which wants a head that it may change.
        let (mut head, ()) = http::Request::new(()).into_parts();
        head.extensions = request.extensions.clone();
        let params = RawPathParams::from_request_parts(&mut head, &()).now_or_never()?.ok()?;
        let (_, value) = params.iter().find(|(found, _)| *found == name)?;
        Some(Key::named(Source::PathParam, &name, value.as_bytes()))
    })
    .built_in(shape)
}
