//! Calendar quotas: their text, and their windows.
