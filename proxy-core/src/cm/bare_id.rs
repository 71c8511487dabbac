//! A connection id that drives no queue pair: a handshake, its private data, and word of its end.

use mcm_proto::{
    Command, Dialect, DisconnectReason, Features, Kind, Notice, Offer, Owner, Peer, PortId,
    PortInfo, PrivateData, Purpose, RequestId,
};
use mix_proto::model::{Error, ErrorCode, Event, PeerInfo};
use saved_state::{self as saved, IdState};

use super::handshake::Dial;
use super::peers::{departure, peer_info};
use crate::context::Context;
use crate::env::{Owned, Platform};
use crate::handover::Saves;
use crate::link::Link;

enum State {
    /// The REQ is out.
    Connecting,
    /// The client has been shown the REP.
    Replied(Box<PeerInfo>),
    /// Our REP or RTU is on its way.
    Completing(Box<PeerInfo>),
    /// With the peer's name.
    Established(String),
    /// Our DREQ is out.
    Leaving,
    /// The client has been told of the peer's. The DREP waits until it disconnects too.
    PeerLeft,
}

pub struct BareId {
    handle: u32,
    port: PortId,
    connection: Option<(Owner, State)>,
}

impl BareId {
    pub fn new(handle: u32, port: PortId) -> Self {
        Self { handle, port, connection: None }
    }

    /// Enters `state` with a new owner, and returns that and our offer.
    fn begin<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        state: State,
        private: PrivateData,
    ) -> Result<(Owner, Offer), Error> {
        if self.connection.is_some() {
            return Err(Error::new(ErrorCode::Invalid, "the id already has a connection"));
        }
        let port = cx.env.active_port(self.port)?;
        let owner = cx.env.new_owner(Owned::Connection(cx.object(self.handle)));
        self.connection = Some((owner, state));
        Ok((owner, Self::offer(cx, &port, private)))
    }

    fn offer<P: Platform>(cx: &Context<P>, port: &PortInfo, private: PrivateData) -> Offer {
        let nothing = mcm_proto::QpAddr { lid: port.lid, gid: port.gid, qpn: 0 };
        Offer {
            kind: Kind::FullOffload,
            rx: nothing,
            tx: nothing,
            mtu: port.mtu,
            reads_in: Some(0),
            segment_log2: 0,
            wr_ring: None,
            wc_ring: None,
            features: Features::EXTENDED_RINGS,
            private,
            purpose: Purpose::Id,
            principal: Some(cx.client.identity.principal.clone()),
        }
    }

    pub fn connect<P: Platform>(&mut self, cx: &mut Context<P>, dial: Dial) -> Result<(), Error> {
        let Dial { dialect, target, service, private, timeout, .. } = dial;
        if dialect != Dialect::Mcm {
            return Err(Error::new(ErrorCode::Unsupported, "a bare id connects only by mcm"));
        }
        let (owner, offer) = self.begin(cx, State::Connecting, private)?;
        cx.env.command(Command::Connect {
            owner,
            port: self.port,
            dialect,
            target,
            service,
            offer,
            timeout,
        });
        Ok(())
    }

    pub fn accept<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        (request, peer): (RequestId, &Peer),
        private: PrivateData,
    ) -> Result<(), Error> {
        let (owner, offer) =
            self.begin(cx, State::Completing(peer_info(peer, None, false)), private)?;
        cx.env.command(Command::Accept { owner, request, offer });
        Ok(())
    }

    /// Has the RTU sent, if that is what it waits for.
    pub fn ready<P: Platform>(&mut self, cx: &mut Context<P>) {
        if let Some((owner, State::Replied(peer))) =
            self.connection.take_if(|(_, state)| matches!(state, State::Replied(_)))
        {
            let mtu = cx.env.port(self.port).map_or(0, |port| port.mtu);
            cx.env.command(Command::Ready { owner, mtu });
            self.connection = Some((owner, State::Completing(peer)));
        }
    }

    /// Ends its connection. `Disconnected` follows, unless the client has had it.
    pub fn disconnect<P: Platform>(&mut self, cx: &mut Context<P>, reason: DisconnectReason) {
        match &mut self.connection {
            None | Some((_, State::Leaving)) => {}
            Some((_, State::PeerLeft)) => self.release(cx, reason),
            Some((owner, state)) => {
                *state = State::Leaving;
                cx.env.command(Command::Disconnect { owner: *owner, reason });
            }
        }
    }

    /// Ends its connection with no event.
    pub fn release<P: Platform>(&mut self, cx: &mut Context<P>, reason: DisconnectReason) {
        if let Some((owner, _)) = self.connection.take() {
            cx.env.release(owner, reason);
        }
    }

    pub fn save(&self) -> saved::Endpoint {
        let save = |state: &State| match state {
            State::Connecting => IdState::Connecting,
            State::Replied(peer) => IdState::Replied(peer.save()),
            State::Completing(peer) => IdState::Completing(peer.save()),
            State::Established(peer) => IdState::Established(peer.clone()),
            State::Leaving => IdState::Leaving,
            State::PeerLeft => IdState::PeerLeft,
        };
        let connection = self.connection.as_ref().map(|(owner, state)| (owner.id, save(state)));
        saved::Endpoint::Id { port: self.port.0, connection }
    }

    pub fn restore<P: Platform>(
        cx: &mut Context<P>,
        handle: u32,
        port: u16,
        connection: Option<(u64, IdState)>,
    ) -> Self {
        let restore = |state| match state {
            IdState::Connecting => State::Connecting,
            IdState::Replied(peer) => State::Replied(Saves::restore(peer)),
            IdState::Completing(peer) => State::Completing(Saves::restore(peer)),
            IdState::Established(peer) => State::Established(peer),
            IdState::Leaving => State::Leaving,
            IdState::PeerLeft => State::PeerLeft,
        };
        let owned = Owned::Connection(cx.object(handle));
        let connection =
            connection.map(|(id, state)| (cx.env.restore_owner(id, owned), restore(state)));
        Self { handle, port: PortId(port), connection }
    }

    pub fn notice<P: Platform>(&mut self, cx: &mut Context<P>, notice: Notice) {
        let Some((owner, state)) = self.connection.take() else { return };
        let qp = self.handle;
        let (state, event) = match (state, notice) {
            (State::Connecting, Notice::Reply { peer }) => {
                let peer = peer_info(&peer, None, false);
                (Some(State::Replied(peer.clone())), Some(Event::Replied { qp, peer: *peer }))
            }
            (State::Completing(peer), Notice::Established { .. }) => (
                Some(State::Established(peer.name.clone())),
                Some(Event::Established { qp, peer: *peer }),
            ),
            (State::Established(peer), Notice::DisconnectRequested(reason)) => (
                Some(State::PeerLeft),
                Some(Event::Disconnected { qp, error: departure(reason, &peer) }),
            ),
            (State::PeerLeft, Notice::Disconnected) => (None, None),
            (State::Leaving, Notice::Failed { .. })
            | (_, Notice::Disconnected | Notice::DisconnectRequested(_)) => {
                (None, Some(Event::Disconnected { qp, error: None }))
            }
            (_, Notice::Failed { error, .. }) => {
                (None, Some(Event::Failed { qp, error, image: None }))
            }
            (state, _) => (Some(state), None),
        };
        match state {
            Some(state) => self.connection = Some((owner, state)),
            None => cx.env.release(owner, DisconnectReason::Orderly),
        }
        if let Some(event) = event {
            cx.client.channel.link.event(event);
        }
    }
}
