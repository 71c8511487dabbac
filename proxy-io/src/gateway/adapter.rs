//! Channels over an adapter's datagrams, where peers of uDAPL listen too. It does no I/O.
//!
//! A raw address does not say what kind of daemon is there. So a REQ that may go to either kind
//! goes out bare, with a mark that uDAPL ignores. One of our daemons answers the mark with an
//! invitation, and gets the REQ again through a channel. Frames are no longer than an MCM message,
//! and so fit the smallest MTU and any peer's buffers.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use mcm_proto::{Dialect, Extension, Gid, Packet, PortId, Reach, Route, Tenant, mcm};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::channel::{Carrier, Channels, Received};
use super::event::NetworkEvent;
use super::keyring::Keyring;
use super::wire::{Kind, Message};

const MAX_FRAME: usize = mcm::Message::LEN - size_of::<ReturnAddress>();
/// How long a message waits for its channel. After that it is the connection manager's to resend.
const PATIENCE: Duration = Duration::from_secs(5);
const MAX_HELD: usize = 1 << 16;

/// Follows each frame, since on InfiniBand the fabric does not tell us a datagram's source.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct ReturnAddress {
    lid: U16,
    qpn: U32,
    gid: [u8; 16],
}

/// Both ends of a datagram on an adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Hop {
    pub port: PortId,
    pub dialect: Dialect,
    pub local: Route,
    pub remote: Route,
    /// Whether the link goes by LID. Any other goes by GID.
    pub infiniband: bool,
}

/// A [`Hop`], reduced to what identifies the peer on its link.
type Endpoint = (PortId, Dialect, Route);

impl Hop {
    fn endpoint(&self) -> Endpoint {
        let route = match self.infiniband {
            true => Route { gid: Gid::default(), ..self.remote },
            false => Route { lid: 0, ..self.remote },
        };
        (self.port, self.dialect, route)
    }
}

/// A message that waits for its channel.
struct Held {
    since: Instant,
    bytes: Packet,
    extension: Extension,
    reach: Reach,
}

/// The messages for one channel.
struct Queue {
    hop: Hop,
    held: VecDeque<Held>,
    /// Whether we send Hellos. Until invited, we do only for what cannot go bare.
    dialing: bool,
}

/// The channels of a daemon on the verbs fabric.
pub struct AdapterChannels {
    channels: Channels<Endpoint>,
    queues: HashMap<(Endpoint, Tenant), Queue>,
    held: usize,
    outgoing: VecDeque<(Hop, Vec<u8>)>,
}

impl AdapterChannels {
    /// The channels of a daemon with these keys.
    pub fn new(keyring: Keyring) -> Self {
        let channels = Channels::new(keyring, Carrier::Verbs, false);
        Self { channels, queues: HashMap::new(), held: 0, outgoing: VecDeque::new() }
    }

    /// The next datagram for the adapter to send.
    pub fn poll_transmit(&mut self) -> Option<(Hop, Vec<u8>)> {
        self.outgoing.pop_front()
    }

    fn transmit(&mut self, hop: Hop, mut frame: Vec<u8>) {
        let Route { lid, gid, qpn } = hop.local;
        frame.extend_from_slice(
            ReturnAddress { lid: lid.into(), qpn: qpn.into(), gid: gid.0 }.as_bytes(),
        );
        self.outgoing.push_back((hop, frame));
    }

    /// Sends a message through its channel, and says whether that was open.
    fn try_send(&mut self, now: Instant, hop: Hop, bytes: &[u8], extension: &Extension) -> bool {
        let mut message = Message::new(Kind::of(hop.dialect), bytes);
        extension.encode(&mut message.rest);
        let message = message.to_bytes(hop.local.lid);
        let frames = self.channels.seal(now, hop.endpoint(), extension.tenant, &message, MAX_FRAME);
        let Some(frames) = frames else { return false };
        for frame in frames {
            self.transmit(hop, frame);
        }
        true
    }

    /// Sends a CM message to whoever `reach` allows. Call [`Self::poll`] after it.
    pub fn send(
        &mut self,
        now: Instant,
        hop: Hop,
        bytes: Packet,
        extension: Extension,
        reach: Reach,
    ) {
        if reach == Reach::Bare {
            return self.outgoing.push_back((hop, bytes.to_vec()));
        }
        let key = (hop.endpoint(), extension.tenant);
        // The peer may have opened the channel meanwhile, and what waits must go first.
        self.flush(now, key);
        if self.try_send(now, hop, &bytes, &extension) {
            return;
        }
        if reach == Reach::Either {
            let mut marked = bytes.clone();
            mcm_proto::mark_request(hop.dialect, &mut marked);
            self.outgoing.push_back((hop, marked.to_vec()));
        }
        if self.held < MAX_HELD {
            let queue = self.queues.entry(key).or_insert(Queue {
                hop,
                held: VecDeque::new(),
                dialing: false,
            });
            queue.dialing |= reach == Reach::Proven;
            queue.held.push_back(Held { since: now, bytes, extension, reach });
            self.held += 1;
        }
    }

    /// Sends what waits for a channel, if that is open.
    fn flush(&mut self, now: Instant, key: (Endpoint, Tenant)) {
        let Some(mut queue) = self.queues.remove(&key) else { return };
        while let Some(held) = queue.held.front() {
            if !self.try_send(now, queue.hop, &held.bytes, &held.extension) {
                self.queues.insert(key, queue);
                return;
            }
            queue.held.pop_front();
            self.held -= 1;
        }
    }

    /// Takes a datagram that came to `local`. `from` is its true source, which is known off
    /// InfiniBand. Returns what the connection service is to be told.
    pub fn receive(
        &mut self,
        now: Instant,
        port: PortId,
        dialect: Dialect,
        local: Route,
        from: Option<Route>,
        bytes: Vec<u8>,
    ) -> Option<NetworkEvent> {
        let hop = |claimed: Route| {
            let remote = from.map_or(claimed, |from| Route { lid: claimed.lid, ..from });
            Hop { port, dialect, local, remote, infiniband: from.is_none() }
        };
        if !Channels::<Endpoint>::is_frame(&bytes) {
            let Some(claimed) = mcm_proto::marked_sender(dialect, &bytes) else {
                return Some(NetworkEvent::Datagram { port, dialect, from, bytes });
            };
            let invitation = self.channels.invitation(now)?;
            self.transmit(hop(claimed), invitation);
            return None;
        }
        let (frame, back) = ReturnAddress::ref_from_suffix(&bytes).ok()?;
        let hop = hop(Route { lid: back.lid.get(), gid: Gid(back.gid), qpn: back.qpn.get() });
        let endpoint = hop.endpoint();
        match self.channels.receive(now, endpoint, frame) {
            Received::Answer(answer)
            | Received::Stale(Some(answer))
            | Received::Refusing(_, Some(answer)) => {
                self.transmit(hop, answer);
            }
            Received::Invited => {
                self.queues.get_mut(&(endpoint, Tenant::default()))?.dialing = true
            }
            Received::Changed(tenant) | Received::Reset(tenant) => {
                self.flush(now, (endpoint, tenant))
            }
            Received::Refused(tenant, why) => {
                let queue = self.queues.remove(&(endpoint, tenant))?;
                self.held -= queue.held.len();
                // Unmarked, it is judged there as any message from a peer without the key.
                let bare = queue.held.iter().filter(|held| held.reach == Reach::Either);
                self.outgoing.extend(bare.map(|held| (queue.hop, held.bytes.to_vec())));
                let route @ Route { lid, gid, qpn } = queue.hop.remote;
                let place = match hop.infiniband {
                    true => format!("lid {lid} qp {qpn:#x}"),
                    false => format!("gid {} qp {qpn:#x}", gid.ip()),
                };
                return Some(NetworkEvent::Refused { route, tenant, cause: why.describe(place) });
            }
            Received::Message(tenant, bytes) => {
                let (Message { body: bytes, rest, .. }, _) = Message::parse(&bytes)?;
                let extension =
                    Extension::decode(&rest).ok().filter(|more| more.tenant == tenant)?;
                let (extension, from) = (Box::new(extension), Some(hop.remote));
                return Some(NetworkEvent::Extended { port, dialect, from, bytes, extension });
            }
            Received::Malformed
            | Received::Nothing
            | Received::Stale(None)
            | Received::Refusing(_, None) => {}
        }
        None
    }

    /// Sends the Hellos that are due, and drops what is too old. Returns when to call it next.
    pub fn poll(&mut self, now: Instant) -> Option<Instant> {
        let mut due = self.channels.expire(now);
        for (key, mut queue) in std::mem::take(&mut self.queues) {
            while queue.held.pop_front_if(|held| now >= held.since + PATIENCE).is_some() {
                self.held -= 1;
            }
            let Some(oldest) = queue.held.front() else { continue };
            let (hop, dialing, mut next) = (queue.hop, queue.dialing, oldest.since + PATIENCE);
            self.queues.insert(key, queue);
            self.flush(now, key);
            if dialing && self.queues.contains_key(&key) {
                let dial = self.channels.dial(now, key.0, key.1);
                next = next.min(dial.due);
                if let Some(hello) = dial.hello {
                    self.transmit(hop, hello);
                }
            }
            due = Some(due.map_or(next, |due| due.min(next)));
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use mcm_proto::{Addr, Op};

    use super::*;
    use crate::gateway::keys::Keys;

    struct Daemon {
        channels: AdapterChannels,
        route: Route,
        events: Vec<NetworkEvent>,
    }

    fn daemon(lid: u8, digit: &str) -> Daemon {
        let keyring = Keyring::new(Keys::parse(&digit.repeat(64)).unwrap());
        let route = Route { lid: lid.into(), gid: Gid([lid; 16]), qpn: 0x40 };
        Daemon { channels: AdapterChannels::new(keyring), route, events: Vec::new() }
    }

    /// Has `a` send a REQ, and returns it and its extension.
    fn request(a: &mut Daemon, b: &Daemon, infiniband: bool, reach: Reach) -> (Vec<u8>, Extension) {
        let saddr1 = Addr::published(a.route, None).into();
        let message = mcm::Message {
            saddr1,
            s_id: 0xd800_0001.into(),
            sqpn: a.route.qpn.into(),
            ..mcm::Message::new(Op::Req)
        };
        let extension =
            Extension { user: "ann".into(), private: [7; 224].into(), ..Extension::default() };
        let hop = Hop {
            port: PortId(0),
            dialect: Dialect::Mcm,
            local: a.route,
            remote: b.route,
            infiniband,
        };
        a.channels.send(Instant::now(), hop, message.to_bytes().into(), extension.clone(), reach);
        (message.to_bytes().into(), extension)
    }

    fn settle<'a>(mut a: &'a mut Daemon, mut b: &'a mut Daemon, infiniband: bool) {
        for _ in 0..8 {
            let now = Instant::now();
            a.channels.poll(now);
            while let Some((hop, bytes)) = a.channels.poll_transmit() {
                assert!(
                    bytes.len() <= 256 && (hop.remote.lid, hop.remote.qpn) == (b.route.lid, 0x40)
                );
                let from = (!infiniband).then_some(Route { lid: 0, ..a.route });
                b.events.extend(b.channels.receive(
                    now,
                    hop.port,
                    hop.dialect,
                    b.route,
                    from,
                    bytes,
                ));
            }
            (a, b) = (b, a);
        }
    }

    #[test]
    fn a_daemon_with_the_key_gets_the_request_once_with_its_extension() {
        for (infiniband, reach) in [true, false]
            .into_iter()
            .flat_map(|link| [(link, Reach::Either), (link, Reach::Proven)])
        {
            let (mut a, mut b) = (daemon(1, "a"), daemon(2, "a"));
            let sent = request(&mut a, &b, infiniband, reach);
            settle(&mut a, &mut b, infiniband);
            let [NetworkEvent::Extended { bytes, extension, .. }] = &b.events[..] else {
                panic!("{:?}", b.events)
            };
            assert_eq!((bytes, &**extension), (&sent.0, &sent.1));
            assert_eq!((a.events.len(), a.channels.held), (0, 0));
        }
    }

    #[test]
    fn a_daemon_with_another_key_gets_it_bare_only_if_that_is_allowed() {
        for reach in [Reach::Either, Reach::Proven] {
            let (mut a, mut b) = (daemon(1, "a"), daemon(2, "b"));
            let (bytes, _) = request(&mut a, &b, true, reach);
            settle(&mut a, &mut b, true);
            let bare = NetworkEvent::Datagram {
                port: PortId(0),
                dialect: Dialect::Mcm,
                from: None,
                bytes,
            };
            assert_eq!(b.events, Vec::from_iter((reach == Reach::Either).then_some(bare)));
            assert!(
                matches!(&a.events[..], [NetworkEvent::Refused { cause, .. }] if cause.contains("key mismatch"))
            );
        }
    }

    #[test]
    fn a_peer_of_udapl_is_sent_one_request_that_differs_in_an_ignored_field() {
        let (mut a, b) = (daemon(1, "a"), daemon(2, "a"));
        let (bytes, _) = request(&mut a, &b, true, Reach::Either);
        a.channels.poll(Instant::now());
        let sent = mcm::Message::from_bytes(&a.channels.poll_transmit().unwrap().1).unwrap();
        assert_eq!(mcm::Message { sys_guid: [0; 8], ..sent }.to_bytes()[..], bytes);
        assert_eq!(a.channels.poll(Instant::now() + PATIENCE), None);
        assert_eq!((a.channels.poll_transmit(), a.channels.held), (None, 0));
    }
}
