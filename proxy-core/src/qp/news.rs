//! What a queue pair hears from the connection service, the fabric and the copy engine.

use std::time::Duration;

use mcm_proto::ring::{Doorbell, PeerRing};
use mcm_proto::{Kind, Notice, Phase, RingInfo};
use mix_proto::model::{Event, Status};

use super::{Qp, Stage};
use crate::context::{CopyToken, Cx, World, limited};
use crate::proxy_in::Engine;
use crate::staging::Share;
use crate::traffic::{Fault, Stall};
use crate::wire::{Poster, Role};
use crate::{Link, Memory, fabric};

/// A peer that leaves in order may close its queue pair before its DREQ reaches us.
const FAREWELL: Duration = Duration::from_millis(250);

impl<M: Memory> Qp<M> {
    pub fn notice<W: World<Memory = M>>(&mut self, cx: &mut Cx<W>, notice: Notice) {
        let Some(connection) = &mut self.connection else { return };
        if matches!(notice, Notice::Failed { .. } | Notice::Disconnected) {
            cx.env.owners.remove(&connection.owner.id);
        }
        match notice {
            Notice::Reply { peer } => self.replied(cx, &peer),
            Notice::Established { wc_ring } => self.open(cx, wc_ring),
            Notice::Failed { error, image } => self.stop(cx, Some(Box::new((error, image)))),
            Notice::Disconnected => self.stop(cx, None),
            Notice::DisconnectRequested(_) => match &mut connection.stage {
                Stage::Connected => self.drain(cx, true),
                Stage::Draining { asked, .. } => *asked = true,
                _ => self.stop(cx, None),
            },
            Notice::Listening(_) | Notice::Request { .. } | Notice::Withdrawn { .. } => {}
        }
    }

    /// Opens the gate. This is the only place that does.
    fn open<W: World<Memory = M>>(&mut self, cx: &mut Cx<W>, in_rtu: Option<RingInfo>) {
        let Some(connection) = self.connection.as_deref_mut() else { return };
        let (Stage::Completing, Some(paths)) = (&connection.stage, connection.paths) else {
            return;
        };
        if self.home.kind.uses_rings() {
            // Any other RTU holds an echo of our own ring.
            let from_rtu = !connection.active && paths.peer_kind == Kind::Host;
            let ring = match PeerRing::wc(if from_rtu { in_rtu } else { paths.wc_ring }) {
                Ok(ring) => ring,
                Err(error) => return self.abandon(cx, Phase::AwaitingRtu, error.to_string()),
            };
            let (share, extended) =
                (Share::new(self.handle, self.home.fabric), paths.route.extended);
            connection.inbound.engine =
                Some(Engine::open(self.handle, self.home.domain, share, ring, extended));
        }
        connection.open = true;
        connection.stage = Stage::Connected;
        cx.client.counters.connections_established += 1;
        tracing::info!("client {} is connected to {}", cx.client.identity.id, connection.name);
        if let Some(peer) = connection.peer.take() {
            cx.client.link.event(Event::Established { qp: self.handle, peer });
        }
        if connection.leave_when_open {
            self.drain(cx, false);
        }
    }

    /// Counts inbound work that has overtaken the RTU, once for a connection.
    fn pause<W: World>(&mut self, cx: &mut Cx<W>) {
        let Some(connection) = self.connection.as_deref_mut() else { return };
        if !connection.open && !std::mem::replace(&mut connection.paused, true) {
            cx.client.counters.paused_before_rtu += 1;
            connection.traffic.stall(&mut cx.client.counters, Stall::Rtu);
            limited!(
                cx.env,
                pause,
                warn,
                "data from {} came before its RTU, and waits for it",
                connection.name
            );
        }
    }

    #[inline]
    pub fn fabric_event<W: World<Memory = M>>(
        &mut self,
        cx: &mut Cx<W>,
        role: Role,
        event: fabric::Event,
    ) {
        let Some(connection) = self.connection.as_deref_mut() else { return };
        let Some(wire) = &mut connection.wires[role as usize] else { return };
        let (count, value) = match event {
            fabric::Event::Done { count, .. } => (count, None),
            fabric::Event::AtomicDone { value, .. } => (1, Some(value)),
            fabric::Event::Immediate { data, .. } => return self.doorbell(cx, role, data),
            fabric::Event::Received { id, status, len, immediate, .. } => {
                if let Some(buffer) = self.receives.landed(cx, id) {
                    (buffer.status, buffer.len, buffer.immediate) = (status, len, immediate);
                }
                if status.is_ok() {
                    let bytes = if immediate.is_none() { len.into() } else { 0 };
                    connection.traffic.moved(&mut cx.client.counters, true, bytes);
                } else if status != Status::FLUSHED {
                    connection.fault =
                        Some(Fault::new("receiving", status, format!("{len} bytes came")));
                }
                return if connection.open {
                } else {
                    self.pause(cx)
                };
            }
            fabric::Event::Stopped { status, vendor_error, cause, .. } => {
                wire.stopped = true;
                // An access error of proxy-in's read is not the fault of any request of ours.
                let ours = wire.oldest() != Some(Poster::ProxyIn)
                    && connection.paths.is_some_and(|p| p.out == role);
                let fault = Fault { vendor_error, ..Fault::new("the fabric", status, cause) };
                if matches!(status, Status::FLUSHED | Status::RETRIES_EXCEEDED) || !connection.open
                {
                    connection.lost.get_or_insert((cx.env.now + FAREWELL, fault));
                } else if !(ours && self.out.fail_undelivered(&fault)) {
                    connection.fault.get_or_insert(fault);
                }
                return;
            }
            fabric::Event::Registered { .. } | fabric::Event::Deregistered { .. } => return,
        };
        wire.done(count, |poster, count| match (poster, &mut connection.inbound.engine) {
            (Poster::Direct, _) => self.out.deliver(count as usize, value),
            (Poster::ProxyIn, Some(engine)) => engine.fabric_done(count),
            _ => {}
        });
    }

    /// The peer has written an entry into one of our rings.
    #[inline]
    fn doorbell<W: World<Memory = M>>(&mut self, cx: &mut Cx<W>, role: Role, data: [u8; 4]) {
        let Some(connection) = self.connection.as_deref_mut() else { return };
        let (Some(rings), Some(paths)) = (&connection.rings, &connection.paths) else { return };
        let takes_entries = self.home.kind.uses_rings() && paths.inbound == Some(role);
        let takes_answers = paths.route.ring.is_some() && paths.out == role;
        let result = match Doorbell::from_bytes(data) {
            _ if connection.fault.is_some() => Ok(()),
            Some(Doorbell::Wr(slot)) if takes_entries && slot <= rings.end => {
                cx.client.counters.ring_entries_in += 1;
                connection.inbound.arrive(slot, rings.end)
            }
            Some(Doorbell::Wc(slot)) if takes_answers && slot <= rings.end => {
                self.out.answered(&paths.route, slot, &rings.wc(slot))
            }
            _ => {
                limited!(
                    cx.env,
                    stray,
                    warn,
                    "ignored ring immediate {data:02x?} from {}",
                    connection.name
                );
                return;
            }
        };
        if let Err(fault) = result {
            connection.fault = Some(fault);
        }
        if !connection.open {
            self.pause(cx);
        }
    }

    #[inline]
    pub fn copied(&mut self, token: CopyToken, result: Result<(), i32>) {
        if !token.inbound {
            self.out.copied(token, result);
        } else if let Some(engine) =
            self.connection.as_mut().and_then(|c| c.inbound.engine.as_mut())
        {
            engine.copied(token, result);
        }
    }
}
