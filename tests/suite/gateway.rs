//! The gateway example, end to end.
