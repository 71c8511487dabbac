//! This crate's plain values, to and from the state that an upgrade hands over.

use saved_state as saved;

use crate::{
    Addr, Dialect, Features, Gid, Kind, Offer, Owner, Peer, Principal, Purpose, QpAddr, Reach,
    RequestId, RingInfo, Target,
};

/// Converts both ways between a type and its twin, whose variants or fields have the same names.
macro_rules! twins {
    (enum $name:ident { $($variant:ident $({ $($field:ident),* })?),* $(,)? }) => {
        twins!(@enum $name => saved::$name { $($variant $({ $($field),* })?),* });
        twins!(@enum saved::$name => $name { $($variant $({ $($field),* })?),* });
    };
    (@enum $from:ty => $to:ty { $($variant:ident $({ $($field:ident),* })?),* }) => {
        impl From<$from> for $to {
            fn from(value: $from) -> Self {
                type Twin = $from;
                match value {
                    $(Twin::$variant $({ $($field),* })? => Self::$variant $({ $($field),* })?,)*
                }
            }
        }
    };
}

twins!(
    enum Dialect {
        Mcm,
        Scm,
        Ucm,
    }
);
twins!(
    enum Reach {
        Proven,
        Either,
        Bare,
    }
);
twins!(enum Purpose { Service, Id, Pair { from, to }, Datagrams { to } });

impl From<QpAddr> for saved::Address {
    fn from(QpAddr { lid, gid, qpn }: QpAddr) -> Self {
        Self { lid, gid: gid.0.into(), qpn }
    }
}

impl From<saved::Address> for QpAddr {
    fn from(saved::Address { lid, gid, qpn }: saved::Address) -> Self {
        Self { lid, gid: Gid(gid.octets()), qpn }
    }
}

impl From<Owner> for saved::Owner {
    fn from(Owner { worker, id }: Owner) -> Self {
        Self(worker, id)
    }
}

impl From<saved::Owner> for Owner {
    fn from(saved::Owner(worker, id): saved::Owner) -> Self {
        Self { worker, id }
    }
}

impl From<Target> for saved::Target {
    fn from(target: Target) -> Self {
        match target {
            Target::Ip(address) => Self::Ip(address),
            Target::Raw(addr) => Self::Raw(addr.to_bytes()),
        }
    }
}

impl From<saved::Target> for Target {
    fn from(target: saved::Target) -> Self {
        match target {
            saved::Target::Ip(address) => Self::Ip(address),
            saved::Target::Raw(bytes) => Self::Raw(Addr::from_bytes(&bytes)),
        }
    }
}

/// Plain clients are not handed over.
impl From<Principal> for saved::Principal {
    fn from(Principal { uid, user, tenant, local, plain: _ }: Principal) -> Self {
        Self { uid, user, tenant, local }
    }
}

impl From<saved::Principal> for Principal {
    fn from(saved::Principal { uid, user, tenant, local }: saved::Principal) -> Self {
        Self { uid, user, tenant, local, plain: false }
    }
}

/// Saves an MCM request that `peer` has made, and that has not been answered.
pub fn save_request(RequestId(id): RequestId, peer: &Peer) -> saved::Request {
    let ring = |RingInfo { addr, key, stride, end }| saved::Ring { addr, key, stride, end };
    let offer = peer.offer.clone();
    saved::Request {
        id,
        route: peer.route.into(),
        service: peer.service,
        name: peer.name.clone(),
        kind: offer.kind as u8,
        rx: offer.rx.into(),
        tx: offer.tx.into(),
        mtu: offer.mtu,
        reads_in: offer.reads_in,
        segment_log2: offer.segment_log2,
        wr_ring: offer.wr_ring.map(ring),
        wc_ring: offer.wc_ring.map(ring),
        features: offer.features.bits(),
        private: offer.private.to_vec(),
        purpose: offer.purpose.into(),
        principal: offer.principal.map(Into::into),
    }
}

/// The reverse of [`save_request`], unless `saved` is damaged.
pub fn restore_request(saved: saved::Request) -> Option<(RequestId, Peer)> {
    let ring = |saved::Ring { addr, key, stride, end }| RingInfo { addr, key, stride, end };
    let offer = Offer {
        kind: Kind::from_wire(saved.kind)?,
        rx: saved.rx.into(),
        tx: saved.tx.into(),
        mtu: saved.mtu,
        reads_in: saved.reads_in,
        segment_log2: saved.segment_log2,
        wr_ring: saved.wr_ring.map(ring),
        wc_ring: saved.wc_ring.map(ring),
        features: Features::from_bits_truncate(saved.features),
        private: saved.private[..].try_into().ok()?,
        purpose: saved.purpose.into(),
        principal: saved.principal.map(Into::into),
    };
    let saved::Request { id, route, service, name, .. } = saved;
    let (dialect, route) = (Dialect::Mcm, route.into());
    Some((RequestId(id), Peer { dialect, route, service, name, offer, image: None }))
}
