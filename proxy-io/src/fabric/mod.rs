//! The fabrics.
