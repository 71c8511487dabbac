//! The three messages that open a stream, without I/O. `docs/tcp-fabric.md` describes them.
//!
//! They are a Noise handshake with a pre-shared key, and the first message of its transport phase,
//! which a recorded opening cannot be followed by. Every stream begins so. One that needs no
//! encryption then drops the cipher.

use std::net::{IpAddr, SocketAddr};

use snow::resolvers::{DefaultResolver, FallbackResolver, RingResolver};
use snow::{HandshakeState, TransportState};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::gateway::{KeySet, Keys, Origin};

/// The version of the handshake and the frames.
pub const VERSION: u8 = 2;
/// The Noise protocol.
pub const NOISE: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";

const MAGIC: [u8; 8] = *b"MPXYDTCP";
const PURPOSE: &str = "mpxyd tcp stream, version 2";
/// Bytes of an authentication tag, and what a handshake message adds to its payload.
const TAG: usize = 16;
const OVERHEAD: usize = 32 + TAG;

/// Why two daemons cannot open a stream. It speaks of the other one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Mismatch {
    /// Wrong magic.
    #[error("it does not speak the tcp fabric's protocol")]
    Protocol,
    /// No version in common.
    #[error(
        "it is another release of mpxyd, without version {VERSION} of the tcp fabric's protocol; \
         run the same release on both"
    )]
    Version,
    /// No key in common, given where our keys and its own come from.
    #[error("key mismatch: it {}", .0.mismatch(*.1))]
    Key(Origin, Origin),
    /// Only one side encrypts.
    #[error(
        "it has `encryption {}` and we have not; give both the same setting",
        if *.we_encrypt { "off" } else { "on" }
    )]
    Encryption {
        /// Which.
        we_encrypt: bool,
    },
    /// A message after the first is not authentic.
    #[error("its handshake was altered or replayed")]
    Forged,
}

/// Why a listener refuses. It cannot prove that, so this only chooses the dialer's words.
mod refusal {
    pub const KEY: u8 = 1;
    pub const ENCRYPTION: u8 = 2;
}

/// The start of the first two messages. The magic and versions stand where version 1 has them, so
/// that each release can tell the other.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Preamble {
    magic: [u8; 8],
    /// The versions that the sender speaks.
    oldest: u8,
    newest: u8,
    origin: u8,
    /// 1 if the sender encrypts what leaves its host.
    encrypts: u8,
    refusal: u8,
    reserved: [u8; 3],
}

impl Preamble {
    fn new(keys: &Keys, encrypt: bool) -> Self {
        Self {
            magic: MAGIC,
            oldest: VERSION,
            newest: VERSION,
            origin: keys.origin() as u8,
            // The other keys are known to everybody, or only on this host.
            encrypts: (encrypt && keys.origin() == Origin::File).into(),
            refusal: 0,
            reserved: [0; 3],
        }
    }

    fn key_mismatch(&self, theirs: &Self) -> Mismatch {
        match (Origin::from_wire(self.origin), Origin::from_wire(theirs.origin)) {
            (Some(ours), Some(theirs)) => Mismatch::Key(ours, theirs),
            _ => Mismatch::Protocol,
        }
    }
}

/// Checks as much as has come of an [`Opening`] or a [`Reply`]. Another protocol's or release's
/// message may be shorter, and must not be waited for.
pub fn check_start(bytes: &[u8]) -> Result<(), Mismatch> {
    let (magic, rest) = bytes.split_at(bytes.len().min(MAGIC.len()));
    match *rest {
        _ if !MAGIC.starts_with(magic) => Err(Mismatch::Protocol),
        [oldest, newest, ..] if !(oldest..=newest).contains(&VERSION) => Err(Mismatch::Version),
        _ => Ok(()),
    }
}

/// The addresses of a TCP connection, as one end sees them.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Ends {
    pub dialer: SocketAddr,
    pub listener: SocketAddr,
}

impl Ends {
    /// Whether both are this host's. A relay may still carry the bytes further.
    pub fn are_local(&self) -> bool {
        let [dialer, listener] = [self.dialer, self.listener].map(|end| end.ip().to_canonical());
        dialer == listener || (dialer.is_loopback() && listener.is_loopback())
    }

    fn to_wire(self) -> [Address; 2] {
        [self.dialer, self.listener].map(|end| {
            let ip = match end.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            };
            Address { ip: ip.octets(), port: end.port().into() }
        })
    }
}

#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Address {
    ip: [u8; 16],
    port: U16,
}

/// What a stream is for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Request {
    /// The number of the dialer's queue pair.
    pub from: u32,
    /// The number of the listener's.
    pub to: u32,
    /// Whose they are. Only its first 255 bytes are sent, so a longer name matches none.
    pub tenant: String,
}

/// The payload of the first Noise message.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct WireRequest {
    from: U32,
    to: U32,
    ends: [Address; 2],
    tenant_len: u8,
    tenant: [u8; u8::MAX as usize],
}

/// The dialer's first message: the start of one handshake for each of its keys.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Opening {
    preamble: Preamble,
    attempts: [[u8; OVERHEAD + size_of::<WireRequest>()]; 2],
}

/// The listener's only message. Its payload is 1 if the stream will be encrypted.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Reply {
    preamble: Preamble,
    message: [u8; OVERHEAD + 1],
}

/// The dialer's last message.
pub type Confirmation = [u8; TAG];

/// The cipher of a stream that is to be encrypted.
pub type Cipher = Option<TransportState>;

/// A handshake's settings. The prologue makes it fail if the opening's preamble was altered.
fn noise<'a>(secret: &'a [u8; 32], opening: &'a Preamble) -> snow::Builder<'a> {
    // Only ring has AES in hardware everywhere, and only the default has X25519.
    let resolver = FallbackResolver::new(Box::new(RingResolver), Box::new(DefaultResolver));
    snow::Builder::with_resolver(NOISE.parse().expect("a valid name"), Box::new(resolver))
        .psk(0, secret)
        .and_then(|builder| builder.prologue(opening.as_bytes()))
        .expect("each is set once")
}

const SUPPORTED: &str = "snow is built with this protocol's algorithms";
/// Given that, and buffers of the right size, only the system's random numbers could fail.
const WRITABLE: &str = "the system gives random numbers";

/// The dialer's side, after its opening.
pub struct Initiator {
    preamble: Preamble,
    attempts: Vec<HandshakeState>,
    local: bool,
}

impl Initiator {
    /// Begins with the keys of the request's tenant. `encrypt` is the `encryption` setting.
    pub fn new(keys: &Keys, encrypt: bool, request: &Request, ends: Ends) -> (Self, Opening) {
        let tenant = &request.tenant.as_bytes()[..request.tenant.len().min(u8::MAX.into())];
        let mut payload = WireRequest {
            from: request.from.into(),
            to: request.to.into(),
            ends: ends.to_wire(),
            tenant_len: tenant.len() as u8,
            ..WireRequest::new_zeroed()
        };
        payload.tenant[..tenant.len()].copy_from_slice(tenant);
        let preamble = Preamble::new(keys, encrypt);
        let mut opening = Opening { preamble, ..Opening::new_zeroed() };
        let attempt = |(secret, message): ([u8; 32], &mut [u8; _])| {
            let mut state = noise(&secret, &preamble).build_initiator().expect(SUPPORTED);
            state.write_message(payload.as_bytes(), message).expect(WRITABLE);
            state
        };
        let attempts = keys.secrets(PURPOSE).zip(&mut opening.attempts).map(attempt).collect();
        (Self { preamble, attempts, local: ends.are_local() }, opening)
    }

    /// Checks the listener's reply.
    pub fn finish(self, reply: &Reply) -> Result<(Confirmation, Cipher), Mismatch> {
        check_start(reply.as_bytes())?;
        let we_encrypt = self.preamble.encrypts != 0;
        match reply.preamble.refusal {
            0 => {}
            refusal::KEY => return Err(self.preamble.key_mismatch(&reply.preamble)),
            refusal::ENCRYPTION => return Err(Mismatch::Encryption { we_encrypt }),
            _ => return Err(Mismatch::Protocol),
        }
        // ring decrypts in place, so it wants room for the tag too.
        let mut payload = [0; 1 + TAG];
        let answered = self.attempts.into_iter().find_map(|mut state| {
            state.read_message(&reply.message, &mut payload).ok()?;
            state.into_transport_mode().ok()
        });
        let (mut cipher, encrypted) = (answered.ok_or(Mismatch::Forged)?, payload[0] != 0);
        if we_encrypt && !encrypted && !self.local {
            return Err(Mismatch::Encryption { we_encrypt });
        }
        let mut confirmation = Confirmation::default();
        cipher.write_message(&[], &mut confirmation).expect("an empty message fits its tag");
        Ok((confirmation, encrypted.then_some(cipher)))
    }
}

/// The listener's side, after its reply.
pub struct Responder {
    request: Request,
    cipher: TransportState,
    encrypted: bool,
}

/// Reads whichever attempt of `opening` was made with one of the keys of the tenant that it names.
fn unlock(keys: &KeySet, opening: &Opening) -> Option<(HandshakeState, Request, [Address; 2])> {
    let mut payload = [0; size_of::<WireRequest>() + TAG];
    let mut read = |secret: [u8; 32], message: &[u8]| {
        let mut state = noise(&secret, &opening.preamble).build_responder().expect(SUPPORTED);
        state.read_message(message, &mut payload).ok()?;
        let (wire, _) = WireRequest::ref_from_prefix(&payload).ok()?;
        let tenant = str::from_utf8(&wire.tenant[..wire.tenant_len.into()]).ok()?;
        let request = Request { from: wire.from.get(), to: wire.to.get(), tenant: tenant.into() };
        let entitled = keys.keys(tenant).secrets(PURPOSE).any(|own| own == secret);
        entitled.then_some((state, request, wire.ends))
    };
    let mut secrets = keys.all().flat_map(|keys| keys.secrets(PURPOSE));
    secrets.find_map(|secret| opening.attempts.iter().find_map(|message| read(secret, message)))
}

impl Responder {
    /// The reply to an opening that [`check_start`] has refused for its version.
    pub fn refuse_version(keys: &KeySet) -> Reply {
        Reply { preamble: Preamble::new(&keys.daemon, false), ..Reply::new_zeroed() }
    }

    /// Answers an opening. The reply is to be sent either way, so that the dialer learns why.
    pub fn new(
        keys: &KeySet,
        encrypt: bool,
        opening: &Opening,
        ends: Ends,
    ) -> (Reply, Result<Self, Mismatch>) {
        let mut reply = Self::refuse_version(keys);
        if let Err(mismatch) = check_start(opening.as_bytes()) {
            return (reply, Err(mismatch));
        }
        let Some((mut state, request, their_ends)) = unlock(keys, opening) else {
            reply.preamble.refusal = refusal::KEY;
            let mismatch = reply.preamble.key_mismatch(&opening.preamble);
            return (reply, Err(mismatch));
        };
        reply.preamble = Preamble::new(keys.keys(&request.tenant), encrypt);
        let we_encrypt = reply.preamble.encrypts != 0;
        if we_encrypt != (opening.preamble.encrypts != 0) {
            reply.preamble.refusal = refusal::ENCRYPTION;
            return (reply, Err(Mismatch::Encryption { we_encrypt }));
        }
        // Through a tunnel or a relay each end sees local addresses, but not the same ones.
        let stays_on_host = ends.are_local() && ends.to_wire() == their_ends;
        let encrypted = we_encrypt && !stays_on_host;
        state.write_message(&[encrypted.into()], &mut reply.message).expect(WRITABLE);
        let cipher = state.into_transport_mode().expect("the pattern has two messages");
        (reply, Ok(Self { request, cipher, encrypted }))
    }

    /// Checks that the dialer is there now, and is no recording.
    pub fn finish(mut self, confirmation: &Confirmation) -> Result<(Request, Cipher), Mismatch> {
        self.cipher.read_message(confirmation, &mut [0; TAG]).map_err(|_| Mismatch::Forged)?;
        Ok((self.request, self.encrypted.then_some(self.cipher)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A key for each digit.
    fn keys(digits: &str) -> Keys {
        let lines: Vec<_> = digits.chars().map(|digit| digit.to_string().repeat(64)).collect();
        Keys::parse(&lines.join("\n")).unwrap()
    }

    fn ends(dialer: &str, listener: &str) -> Ends {
        Ends { dialer: dialer.parse().unwrap(), listener: listener.parse().unwrap() }
    }

    /// Whether a side will encrypt.
    type Verdict = Result<bool, Mismatch>;

    /// The dialer's settings, then the listener's.
    struct Pair {
        keys: (Keys, KeySet),
        encrypt: (bool, bool),
        ends: (Ends, Ends),
        tenant: &'static str,
    }

    impl Pair {
        fn new(dialer: Keys, listener: Keys) -> Self {
            let far = ends("10.0.0.1:5000", "10.0.0.2:7468");
            let keys = (dialer, listener.into());
            Self { keys, encrypt: (true, true), ends: (far, far), tenant: "" }
        }

        fn open(&self) -> (Initiator, Opening) {
            let request = Request { from: 1, to: 2, tenant: self.tenant.into() };
            Initiator::new(&self.keys.0, self.encrypt.0, &request, self.ends.0)
        }

        fn answer(&self, opening: &Opening) -> (Reply, Result<Responder, Mismatch>) {
            Responder::new(&self.keys.1, self.encrypt.1, opening, self.ends.1)
        }

        /// What each concludes if `alter` gets at each message, by its index, on the way.
        fn shake_with(&self, alter: impl Fn(usize, &mut [u8])) -> (Verdict, Verdict) {
            let (initiator, mut opening) = self.open();
            alter(0, opening.as_mut_bytes());
            let (mut reply, responder) = self.answer(&opening);
            alter(1, reply.as_mut_bytes());
            let dialed = initiator.finish(&reply);
            let mut confirmation = dialed.as_ref().map_or([0; TAG], |dialed| dialed.0);
            alter(2, &mut confirmation);
            let accepted = responder.and_then(|responder| responder.finish(&confirmation));
            if let Ok((request, _)) = &accepted {
                assert_eq!(*request, Request { from: 1, to: 2, tenant: self.tenant.into() });
            }
            (dialed.map(|dialed| dialed.1.is_some()), accepted.map(|accepted| accepted.1.is_some()))
        }

        fn shake(&self) -> (Verdict, Verdict) {
            self.shake_with(|_, _| {})
        }
    }

    const ENCRYPTED: (Verdict, Verdict) = (Ok(true), Ok(true));
    const PLAIN: (Verdict, Verdict) = (Ok(false), Ok(false));

    #[test]
    fn any_key_in_common_is_enough_and_both_sides_name_the_lack_of_one() {
        for (dialer, listener) in [("a", "a"), ("a", "ba"), ("ba", "a"), ("ab", "ba"), ("ab", "cb")]
        {
            assert_eq!(Pair::new(keys(dialer), keys(listener)).shake(), ENCRYPTED);
        }
        assert_eq!(Pair::new(Keys::public(), Keys::public()).shake(), PLAIN);
        let lack = |ours, theirs| Err(Mismatch::Key(ours, theirs));
        let (file, open) = (Origin::File, Origin::Open);
        assert_eq!(Pair::new(keys("ab"), keys("cd")).shake(), (lack(file, file), lack(file, file)));
        let keyless = Pair::new(Keys::public(), keys("a"));
        assert_eq!(keyless.shake(), (lack(open, file), lack(file, open)));
    }

    #[test]
    fn a_key_opens_streams_only_for_the_tenants_that_have_it() {
        let with = |key, tenant| {
            let mut pair = Pair { tenant, ..Pair::new(keys(key), keys("a")) };
            pair.keys.1.tenants.insert("red".into(), keys("b"));
            pair.shake().1.is_ok()
        };
        assert!(with("a", "") && with("a", "blue") && with("b", "red"));
        assert!(!with("b", "") && !with("b", "blue") && !with("a", "red"));
    }

    #[test]
    fn encryption_is_off_only_if_both_say_so() {
        let with = |encrypt| Pair { encrypt, ..Pair::new(keys("a"), keys("a")) }.shake();
        let named = |we_encrypt| Err(Mismatch::Encryption { we_encrypt });
        assert_eq!(with((false, false)), PLAIN);
        assert_eq!(with((true, false)), (named(true), named(false)));
        assert_eq!(with((false, true)), (named(false), named(true)));
    }

    #[test]
    fn only_a_stream_that_both_ends_see_stay_on_the_host_is_left_plain() {
        let with = |ends| Pair { ends, ..Pair::new(keys("a"), keys("a")) }.shake();
        let direct = ends("127.0.0.1:5000", "127.0.0.2:7468");
        assert_eq!(with((direct, direct)), PLAIN);
        let mapped = ends("[::ffff:10.0.0.1]:5000", "[::ffff:10.0.0.1]:7468");
        assert_eq!(with((ends("10.0.0.1:5000", "10.0.0.1:7468"), mapped)), PLAIN);
        assert_eq!(with((direct, ends("127.0.0.1:5001", "127.0.0.2:7468"))), ENCRYPTED);
        assert_eq!(with((ends("10.0.0.1:5000", "10.0.0.2:7468"), direct)), ENCRYPTED);
    }

    #[test]
    fn no_altered_byte_opens_a_plain_stream_and_none_that_matters_opens_any() {
        let pair = Pair::new(keys("a"), keys("a"));
        let one_attempt = size_of::<Opening>() - OVERHEAD - size_of::<WireRequest>();
        for (message, len) in [one_attempt, size_of::<Reply>(), TAG].into_iter().enumerate() {
            for at in 0..len {
                let (dialed, accepted) = pair.shake_with(|index, bytes| {
                    if index == message {
                        bytes[at] ^= 1;
                    }
                });
                assert!(dialed != Ok(false) && accepted != Ok(false));
                let only_words = message == 1 && at < size_of::<Preamble>();
                assert!(accepted.is_err() || only_words, "byte {at} of message {message}");
            }
        }
    }

    #[test]
    fn a_recorded_handshake_opens_nothing() {
        let pair = Pair::new(keys("a"), keys("a"));
        let (initiator, opening) = pair.open();
        let (reply, responder) = pair.answer(&opening);
        let (confirmation, _) = initiator.finish(&reply).unwrap();
        assert!(responder.unwrap().finish(&confirmation).is_ok());
        let replayed = pair.answer(&opening).1.unwrap().finish(&confirmation);
        assert_eq!(replayed.err(), Some(Mismatch::Forged));
        assert_eq!(pair.open().0.finish(&reply).err(), Some(Mismatch::Forged));
    }

    #[test]
    fn version_1_is_told_from_its_first_bytes_and_a_later_one_is_met_at_ours() {
        // Its hello, and its answer to ours.
        assert_eq!(check_start(b"MPXYDTCP\x01\x01"), Err(Mismatch::Version));
        assert_eq!(check_start(b"MPXYDTCP\x00\x01"), Err(Mismatch::Version));
        assert_eq!(check_start(b"MPXYDTCP\x02\x09"), Ok(()));
        assert_eq!(check_start(b"GET"), Err(Mismatch::Protocol));
        // Its dialer reads 64 bytes, and finds the version in the ninth.
        let refusal = Responder::refuse_version(&keys("a").into());
        assert!(refusal.as_bytes().len() >= 64 && refusal.as_bytes()[8] != 1);
    }
}
