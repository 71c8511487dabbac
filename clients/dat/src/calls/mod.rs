//! The functions of the provider's table, by the kind of object.

pub mod cno;
pub mod connect;
pub mod ep;
pub mod evd;
pub mod extension;
pub mod ia;
pub mod listen;
pub mod memory;
pub mod post;
pub mod srq;
