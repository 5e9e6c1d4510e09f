//! The type of every key extractor, and how they combine.

use std::{cell::OnceCell, fmt, sync::Arc};

use http::request::Parts;

use super::NoPeer;
use crate::error::Error;
use crate::identity::{Key, Shape};

/// Fills the empty cell, if the request has a key. A key is too large to return cheaply.
type Extract = dyn Fn(&Parts, &OnceCell<Key>) -> Result<(), NoPeer> + Send + Sync;

type IsRepeated = dyn Fn(&Parts) -> bool + Send + Sync;

/// Takes a [`Key`] from a request's head. The functions of [this module](super) make them.
#[derive(Clone)]
#[must_use]
pub struct Extractor {
    extract: Arc<Extract>,
    /// Reported when a layer is built, so that extractors combine without a `?` after each.
    pub(crate) fault: Option<Error>,
    may_be_missing: bool,
    /// For each header or parameter that it reads, whether a request gives that more than once.
    repeats: Vec<Arc<IsRepeated>>,
    pub(crate) shape: Shape,
    /// All that decides its keys, as text. `None` if the application's own code has a part in that.
    pub(super) recipe: Option<String>,
}

impl Extractor {
    pub(super) fn new(
        extract: impl Fn(&Parts) -> Result<Option<Key>, NoPeer> + Send + Sync + 'static,
    ) -> Self {
        Self::filling(move |request, key| {
            extract(request)?.into_iter().for_each(|found| drop(key.set(found)));
            Ok(())
        })
    }

    pub(super) fn filling(
        extract: impl Fn(&Parts, &OnceCell<Key>) -> Result<(), NoPeer> + Send + Sync + 'static,
    ) -> Self {
        Self {
            extract: Arc::new(extract),
            fault: None,
            may_be_missing: true,
            repeats: Vec::new(),
            shape: Shape::Any,
            recipe: None,
        }
    }

    pub(super) fn never_missing(self) -> Self {
        Self { may_be_missing: false, ..self }
    }

    pub(super) fn repeated_if(self, test: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        Self { repeats: vec![Arc::new(test)], ..self }
    }

    /// Whether the request gives its key, or a part of it, more than once. The key is then missing, though
    /// the application may well accept one of the values.
    pub(crate) fn is_repeated_in(&self, request: &Parts) -> bool {
        self.repeats.iter().any(|is_repeated| is_repeated(request))
    }

    /// For an extractor whose keys depend only on their shape.
    pub(super) fn built_in(self, shape: Shape) -> Self {
        Self { recipe: Some(format!("{shape:?}")), shape, ..self }
    }

    /// True only if both give the same key for every request.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.extract, &other.extract)
            || (self.recipe.is_some() && self.recipe == other.recipe)
    }

    fn joint_recipe(&self, word: &str, other: &Self) -> Option<String> {
        Some(format!("({} {word} {})", self.recipe.as_ref()?, other.recipe.as_ref()?))
    }

    pub(super) fn invalid(fault: Error) -> Self {
        Self { fault: Some(fault), ..Self::new(|_| Ok(None)) }
    }

    /// This key if the request has it, and otherwise `other`'s.
    ///
    /// ```
    /// # use http::Request;
    /// # use tower_quota::key::{self, PeerAddr};
    /// # use tower_quota::Key;
    /// let caller = key::bearer_token().or(key::peer_ip());
    ///
    /// let peer = std::net::IpAddr::from([192, 0, 2, 1]);
    /// let (head, ()) = Request::get("/").extension(PeerAddr::from(peer)).body(())?.into_parts();
    /// assert_eq!(caller.extract(&head)?, Some(Key::from(peer)));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn or(self, other: Self) -> Self {
        let fault = self.fault.clone().or(other.fault.clone());
        let may_be_missing = self.may_be_missing && other.may_be_missing;
        if !self.may_be_missing {
            tracing::warn!(
                target: "tower_quota",
                "the first key of an `or` is never missing, so the second is never used; put the \
                 one that can be missing first, as in account.or(key::peer_ip())"
            );
        }
        let shape = Shape::Either(Box::new([self.shape.clone(), other.shape.clone()]));
        let recipe = self.joint_recipe("or", &other);
        let repeats = [&self.repeats[..], &other.repeats].concat();
        let either = move |request: &Parts| match self.key_of(request)? {
            None => other.key_of(request),
            found => Ok(found),
        };
        Self { fault, may_be_missing, repeats, shape, recipe, ..Self::new(either) }
    }

    /// Both keys as one, which equals the key of the tuple of both. It is missing if either is.
    ///
    /// ```
    /// # use http::Request;
    /// # use tower_quota::{Key, key};
    /// let both = key::header("x-tenant").and(key::query("model"));
    ///
    /// let (head, ()) = Request::get("/?model=small").header("x-tenant", "acme").body(())?.into_parts();
    /// let expected = Key::from((Key::header("x-tenant", "acme"), Key::query("model", "small")));
    /// assert_eq!(both.extract(&head)?, Some(expected));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn and(self, other: Self) -> Self {
        let fault = self.fault.clone().or(other.fault.clone());
        let may_be_missing = self.may_be_missing || other.may_be_missing;
        let shape = Shape::Both(Box::new([self.shape.clone(), other.shape.clone()]));
        let recipe = self.joint_recipe("and", &other);
        let repeats = [&self.repeats[..], &other.repeats].concat();
        let both = move |request: &Parts| {
            Ok(self.key_of(request)?.zip(other.key_of(request)?).map(Key::from))
        };
        Self { fault, may_be_missing, repeats, shape, recipe, ..Self::new(both) }
    }

    /// The request's key, for a direct call on the counters that a layer uses. `None` if missing.
    ///
    /// # Errors
    ///
    /// If the extractor is invalid, or needs a peer address that the server does not provide.
    pub fn extract(&self, request: &Parts) -> Result<Option<Key>, Error> {
        match &self.fault {
            Some(fault) => Err(fault.clone()),
            None => Ok(self.key_of(request)?),
        }
    }

    fn key_of(&self, request: &Parts) -> Result<Option<Key>, NoPeer> {
        let key = OnceCell::new();
        self.key_in(&key, request)?;
        Ok(key.into_inner())
    }

    /// The key in `cell`, where it is put first unless it is there already.
    #[inline]
    pub(crate) fn key_in<'a>(
        &self,
        cell: &'a OnceCell<Key>,
        request: &Parts,
    ) -> Result<Option<&'a Key>, NoPeer> {
        if cell.get().is_none() {
            (self.extract)(request, cell)?;
        }
        Ok(cell.get())
    }
}

impl fmt::Debug for Extractor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Extractor").finish_non_exhaustive()
    }
}
