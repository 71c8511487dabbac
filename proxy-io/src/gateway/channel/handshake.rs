//! The two messages of `Noise_NNpsk0_25519_AESGCM_SHA256`, with a shared key as the PSK.
//!
//! The Hello's header is the prologue and the Welcome's is the second payload, so nobody on the
//! path can change what either says.

use mcm_proto::Tenant;
use snow::resolvers::{DefaultResolver, FallbackResolver, RingResolver};
use snow::{Builder, HandshakeState, StatelessTransportState};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::frame::Header;
use crate::gateway::keys::Keys;

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const PUBLIC_KEY: usize = 32;
pub const TAG: usize = 16;

/// Names a key in the open, as a PSK identity does in TLS, so that a receiver with many need not
/// try them all for a stranger.
pub type KeyId = [u8; 4];

/// What this protocol uses of one key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Secret {
    pub id: KeyId,
    psk: [u8; 32],
}

impl Secret {
    pub fn all_of(keys: &Keys) -> impl Iterator<Item = Self> {
        let ids = keys.secrets("mpxyd 2 datagram key id").map(|[a, b, c, d, ..]| [a, b, c, d]);
        ids.zip(keys.secrets("mpxyd 2 datagram psk")).map(|(id, psk)| Self { id, psk })
    }

    fn start(&self, hello: &Header, initiator: bool) -> Result<HandshakeState, snow::Error> {
        // ring has the hardware's AES, and no X25519 in the form that snow needs.
        let resolver = FallbackResolver::new(Box::new(RingResolver), Box::new(DefaultResolver));
        let builder = Builder::with_resolver(PROTOCOL.parse()?, Box::new(resolver));
        let builder = builder.psk(0, &self.psk)?.prologue(hello.as_bytes())?;
        if initiator { builder.build_initiator() } else { builder.build_responder() }
    }
}

/// The part of a Hello that is made with one key. Its payload is the tenant's name, padded with
/// zeros.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Opening {
    pub key: KeyId,
    message: [u8; PUBLIC_KEY + Tenant::MAX_LEN + TAG],
}

impl Opening {
    /// The initiator's ephemeral key, by which a repeat is known.
    pub fn ephemeral(&self) -> [u8; PUBLIC_KEY] {
        std::array::from_fn(|index| self.message[index])
    }
}

/// The body of a Welcome.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Acceptance {
    pub key: KeyId,
    message: [u8; PUBLIC_KEY + Header::LEN + TAG],
}

/// The side that has sent an [`Opening`].
pub struct Initiator {
    pub secret: Secret,
    state: HandshakeState,
}

impl Initiator {
    pub fn new(
        secret: Secret,
        hello: &Header,
        tenant: Tenant,
    ) -> Result<(Self, Opening), snow::Error> {
        let mut name = [0; Tenant::MAX_LEN];
        name[..tenant.as_str().len()].copy_from_slice(tenant.as_str().as_bytes());
        let mut opening = Opening { key: secret.id, ..Opening::new_zeroed() };
        let mut state = secret.start(hello, true)?;
        state.write_message(&name, &mut opening.message)?;
        Ok((Self { secret, state }, opening))
    }

    /// The header that the responder sealed, if this is its answer. A forged one changes nothing.
    pub fn read(&mut self, acceptance: &Acceptance) -> Option<Header> {
        let mut welcome = Header::new_zeroed();
        self.state.read_message(&acceptance.message, welcome.as_mut_bytes()).ok()?;
        Some(welcome)
    }

    /// After a successful [`Self::read`].
    pub fn finish(self) -> Result<StatelessTransportState, snow::Error> {
        self.state.into_stateless_transport_mode()
    }
}

/// The side that has read an [`Opening`] made with its key, though perhaps long ago.
pub struct Responder {
    pub secret: Secret,
    pub tenant: Tenant,
    state: HandshakeState,
}

impl Responder {
    /// Costs only hashing, since the pattern has no Diffie-Hellman before the answer.
    pub fn new(secret: Secret, hello: &Header, opening: &Opening) -> Option<Self> {
        let (mut state, mut name) = (secret.start(hello, false).ok()?, [0; Tenant::MAX_LEN]);
        state.read_message(&opening.message, &mut name).ok()?;
        let tenant = Tenant::from_bytes(name.split(|byte| *byte == 0).next()?)?;
        Some(Self { secret, tenant, state })
    }

    pub fn finish(
        mut self,
        welcome: &Header,
    ) -> Result<(StatelessTransportState, Acceptance), snow::Error> {
        let mut acceptance = Acceptance { key: self.secret.id, ..Acceptance::new_zeroed() };
        self.state.write_message(welcome.as_bytes(), &mut acceptance.message)?;
        Ok((self.state.into_stateless_transport_mode()?, acceptance))
    }
}
