//! A request to the core, and what its reply is for.

use mix_proto::model::Request;
use mix_proto::v5::{self, Header};

use crate::device::Device;

/// A request to the core.
pub struct Call<M> {
    pub request: Request<M>,
    pub pending: Pending,
}

impl<M> Call<M> {
    pub fn new(request: Request<M>, pending: Pending) -> Self {
        Self { request, pending }
    }

    /// One whose reply the client does not expect.
    pub fn silent(request: Request<M>) -> Self {
        Self::new(request, Pending::Silent)
    }
}

/// The message whose request is with the core.
pub enum Pending {
    Open(v5::Open),
    /// The second step of an IA_OPEN.
    Domain(v5::Open, Box<Device>),
    /// The third.
    Window(v5::Open, Box<Device>),
    QueryPort(Header),
    MrCreate(v5::Mr),
    MrFree(v5::Mr),
    QpCreate(v5::Qp),
    QpFree(Header),
    Listen(v5::Listen),
    ListenFree(Header),
    Connect(Box<v5::Cm>),
    Accept {
        qp: u32,
    },
    Silent,
}
