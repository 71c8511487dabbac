//! The local link's greeting and the ring extension.
#![allow(missing_docs)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Rings = 1,
    Plain = 2,
    Admin = 3,
}
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub version: u16,
    pub role: Role,
    pub name: String,
}
