//! Calendar quotas on every backend.
