//! The links to clients.
