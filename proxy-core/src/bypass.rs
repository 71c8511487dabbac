//! A further queue pair, on which a long send reaches a receive that is reserved for it.
//!
//! Anybody may empty an adapter's shared receive queue, so no count of its receives is a promise.
//! A sender with little locked memory therefore first uses a receive up, with a write that has no
//! data and can wait for any length of time. The receiver posts that receive again on the bypass,
//! where no other message can take it. Only then does the send need its memory locked.
//!
//! It is made when it is first needed, and serves both directions, since nothing on it ever waits.

use mix_proto::model::Status;

use crate::context::Context;
use crate::env::Platform;
use crate::fabric::{Path, QpSpec};
use crate::fabric_qp::FabricQp;
use crate::traffic::{Fault, Stage};

pub struct Bypass {
    spec: QpSpec,
    /// The way to the peer's, but for its number.
    path: Path,
    pub qp: Option<FabricQp>,
    connected: bool,
}

fn refusal(cause: &str) -> Fault {
    let detail = format!("no queue pair for long sends to a shared receive queue: {cause}");
    Fault::new(Stage::Fabric, Status::GENERAL, detail)
}

impl Bypass {
    pub fn new(spec: QpSpec, path: Path) -> Self {
        Self { spec, path, qp: None, connected: false }
    }

    /// Our end, which this creates if need be.
    pub fn open<P: Platform>(&mut self, cx: &mut Context<P>) -> Result<&mut FabricQp, Fault> {
        let mut create = || FabricQp::create(&mut *cx.env.fabric, &self.spec);
        let qp = self.qp.take().map_or_else(&mut create, Ok);
        Ok(self.qp.insert(qp.map_err(|error| refusal(&error.message))?))
    }

    /// The same, connected to the peer's, which has the number `peer`.
    pub fn connect<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        peer: u32,
    ) -> Result<&mut FabricQp, Fault> {
        if !self.connected {
            let mut path = self.path.clone();
            path.remote.qpn = peer;
            let qp = self.open(cx)?;
            qp.connect(&mut *cx.env.fabric, &cx.client.identity.budget, &path)
                .map_err(|error| refusal(&error.cause))?;
            self.connected = true;
        }
        self.open(cx)
    }
}
