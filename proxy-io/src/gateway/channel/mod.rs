//! The encrypted channel that two daemons share for each tenant. It does no I/O, and is told the
//! time.
//!
//! A Noise handshake with the tenant's key opens a *session*, much as in WireGuard. A Hello can be
//! replayed, so the responder sends on a session only once a Data frame has come on it. A session
//! is bound to the address that it was opened with: nothing but handshakes ever goes to an address
//! that has not proved the key. No answer to a stranger is longer than what caused it.

mod cipher;
mod frame;
mod handshake;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mcm_proto::Tenant;
use zerocopy::{FromBytes, IntoBytes};

pub use self::cipher::OVERHEAD;
use self::cipher::{Cipher, Rejected};
pub use self::frame::{Carrier, Mismatch};
use self::frame::{Header, Kind, Profile, VERSION};
use self::handshake::{Acceptance, Initiator, Opening, Responder, Secret};
use super::budget::Budget;
use super::keyring::{KeySet, Keyring};

/// A session is sent on for this long. Then the next message opens a new one.
const SEND_FOR: Duration = Duration::from_secs(120);
/// By then its keys are dropped, and nobody can read what was recorded of it.
const KEEP_FOR: Duration = Duration::from_secs(180);
/// Beyond this the oldest goes, which costs its peer one handshake.
const MAX_SESSIONS: usize = 1 << 15;
/// The wait after the first Hello, which doubles three times.
const FIRST_WAIT: Duration = Duration::from_millis(50);
/// A handshake that nobody has asked about for this long is forgotten.
const ABANDON_AFTER: Duration = Duration::from_secs(10);

/// What a frame amounts to.
#[derive(Debug, PartialEq, Eq)]
pub enum Received {
    /// It is no frame of ours.
    Malformed,
    /// It was altered, or seen before, or is for a session or handshake that is gone. If there is
    /// an answer, send it back.
    Stale(Option<Vec<u8>>),
    /// It was a part of a message, or a Hello that has to come again.
    Nothing,
    /// Send this back.
    Answer(Vec<u8>),
    /// We turn a Hello down. If there is an answer, send it back.
    Refusing(Mismatch, Option<Vec<u8>>),
    /// The peer has turned our Hello down.
    Refused(Tenant, Mismatch),
    /// The channel has opened: try what waits for it.
    Changed(Tenant),
    /// The peer has forgotten a session, and so dropped what came on it. Likewise.
    Reset(Tenant),
    /// The peer would take a Hello.
    Invited,
    /// A message from a daemon that has this tenant's key.
    Message(Tenant, Vec<u8>),
}

/// What to do for a channel that is not open.
#[derive(Debug)]
pub struct Dial {
    /// A frame to send now.
    pub hello: Option<Vec<u8>>,
    /// How many have gone unanswered before it.
    pub unanswered: u32,
    /// Names the handshake in [`Channels::abandon`].
    pub number: u32,
    /// When to ask again.
    pub due: Instant,
}

struct Session<E> {
    peer: E,
    tenant: Tenant,
    secret: Secret,
    cipher: Cipher,
    opened: Instant,
    /// On the responder, the initiator's ephemeral key.
    ephemeral: Option<[u8; 32]>,
    /// On the responder until the first Data frame, the answer to a repeated Hello.
    welcome: Option<Vec<u8>>,
    /// The peer has said that it has forgotten it.
    reset: bool,
}

/// The sessions, and every index on them.
struct Sessions<E> {
    by_number: HashMap<u32, Session<E>>,
    by_ephemeral: HashMap<[u8; 32], u32>,
    /// The one to send on.
    current: HashMap<(E, Tenant), u32>,
    /// Oldest first. It may name sessions that are gone.
    ages: VecDeque<(Instant, u32)>,
}

impl<E: Copy + Eq + Hash> Sessions<E> {
    fn insert(&mut self, number: u32, session: Session<E>) {
        if self.ages.len() >= MAX_SESSIONS {
            self.remove_oldest();
        }
        self.ages.push_back((session.opened, number));
        self.by_ephemeral.extend(session.ephemeral.map(|ephemeral| (ephemeral, number)));
        self.by_number.insert(number, session);
    }

    fn remove(&mut self, number: u32) {
        let Some(session) = self.by_number.remove(&number) else { return };
        if let Some(ephemeral) = &session.ephemeral {
            self.by_ephemeral.remove(ephemeral);
        }
        if self.current.get(&(session.peer, session.tenant)) == Some(&number) {
            self.current.remove(&(session.peer, session.tenant));
        }
    }

    fn remove_oldest(&mut self) {
        if let Some((_, number)) = self.ages.pop_front() {
            self.remove(number);
        }
    }

    fn sendable(&mut self, now: Instant, peer: E, tenant: Tenant) -> Option<&mut Session<E>> {
        let session = self.by_number.get_mut(self.current.get(&(peer, tenant))?)?;
        (now < session.opened + SEND_FOR && !session.cipher.is_spent()).then_some(session)
    }
}

/// A handshake that we have begun.
struct Attempt<E> {
    peer: E,
    tenant: Tenant,
    /// One for each of the tenant's keys.
    initiators: Vec<Initiator>,
    hello: Vec<u8>,
    sent: u32,
    due: Instant,
}

/// One daemon's channels to its peers, whose addresses are of type `E`.
pub struct Channels<E> {
    carrier: Carrier,
    encrypts: bool,
    keyring: Keyring,
    /// What `keyring` held when last looked at, and its secrets.
    keys: Arc<KeySet>,
    secrets: Vec<Secret>,
    sessions: Sessions<E>,
    attempts: HashMap<u32, Attempt<E>>,
    dialing: HashMap<(E, Tenant), u32>,
    /// Apart, so that strangers cannot use up the handshakes of those who have a key.
    answers: Budget,
    handshakes: Budget,
}

impl<E: Copy + Eq + Hash> Channels<E> {
    /// The channels of a daemon on this fabric, with this `encryption` setting.
    pub fn new(keyring: Keyring, carrier: Carrier, encrypts: bool) -> Self {
        let keys = keyring.current();
        let (by_number, by_ephemeral, current, ages) = Default::default();
        Self {
            carrier,
            encrypts,
            keyring,
            secrets: keys.all().flat_map(Secret::all_of).collect(),
            keys,
            sessions: Sessions { by_number, by_ephemeral, current, ages },
            attempts: HashMap::new(),
            dialing: HashMap::new(),
            answers: Budget::default(),
            handshakes: Budget::default(),
        }
    }

    /// Whether `bytes` begin as a frame does.
    pub fn is_frame(bytes: &[u8]) -> bool {
        Header::parse(bytes).is_some()
    }

    fn profile(&self, tenant: Tenant) -> Profile {
        let origin = self.keys.keys(tenant.as_str()).origin();
        Profile { carrier: self.carrier, origin, encrypts: self.encrypts }
    }

    fn is_key_of(&self, tenant: Tenant, secret: Secret) -> bool {
        Secret::all_of(self.keys.keys(tenant.as_str())).any(|ours| ours == secret)
    }

    /// After a reload, ends what was opened with a key that is no longer its tenant's.
    fn follow_keyring(&mut self) {
        let keys = self.keyring.current();
        if Arc::ptr_eq(&keys, &self.keys) {
            return;
        }
        (self.secrets, self.keys) = (keys.all().flat_map(Secret::all_of).collect(), keys.clone());
        let sessions = self.sessions.by_number.iter();
        let revoked =
            sessions.filter(|(_, session)| !self.is_key_of(session.tenant, session.secret));
        for number in revoked.map(|(number, _)| *number).collect::<Vec<_>>() {
            self.sessions.remove(number);
        }
        self.attempts.clear();
        self.dialing.clear();
    }

    /// A number for a session. Frames without a proof must echo it, so it must not be guessable.
    fn new_number(&self) -> Option<u32> {
        let number = getrandom::u32().ok()?;
        let taken =
            self.sessions.by_number.contains_key(&number) || self.attempts.contains_key(&number);
        (!taken).then_some(number)
    }

    /// The frames of a message, each of at most `max_frame` bytes; `None` unless the channel is open.
    pub fn seal(
        &mut self,
        now: Instant,
        peer: E,
        tenant: Tenant,
        message: &[u8],
        max_frame: usize,
    ) -> Option<Vec<Vec<u8>>> {
        self.follow_keyring();
        self.sessions.sendable(now, peer, tenant)?.cipher.seal(message, max_frame)
    }

    /// Begins or goes on with opening a channel.
    pub fn dial(&mut self, now: Instant, peer: E, tenant: Tenant) -> Dial {
        self.follow_keyring();
        let number =
            self.dialing.get(&(peer, tenant)).copied().or_else(|| self.begin(now, peer, tenant));
        let Some((number, attempt)) = number.and_then(|n| Some((n, self.attempts.get_mut(&n)?)))
        else {
            return Dial { hello: None, unanswered: 0, number: 0, due: now + FIRST_WAIT };
        };
        let (unanswered, hello) =
            (attempt.sent, (attempt.due <= now).then(|| attempt.hello.clone()));
        if hello.is_some() {
            let wait = FIRST_WAIT * (1 << attempt.sent.min(3));
            attempt.due = now + wait.mul_f32(0.75 + fastrand::f32() / 2.0);
            attempt.sent += 1;
        }
        Dial { hello, unanswered, number, due: attempt.due }
    }

    fn begin(&mut self, now: Instant, peer: E, tenant: Tenant) -> Option<u32> {
        let number = self.new_number()?;
        let header = Header::new(Kind::Hello, self.profile(tenant), number, 0);
        let (mut hello, mut initiators) = (header.as_bytes().to_vec(), Vec::new());
        for secret in Secret::all_of(self.keys.keys(tenant.as_str())) {
            let (initiator, opening) = Initiator::new(secret, &header, tenant).ok()?;
            hello.extend_from_slice(opening.as_bytes());
            initiators.push(initiator);
        }
        self.attempts
            .insert(number, Attempt { peer, tenant, initiators, hello, sent: 0, due: now });
        self.dialing.insert((peer, tenant), number);
        Some(number)
    }

    /// Ends the handshake with `peer` that has this number, and says whose it was.
    pub fn abandon(&mut self, peer: E, number: u32) -> Option<Tenant> {
        self.take_attempt(peer, number).map(|attempt| attempt.tenant)
    }

    /// Forgets the handshakes with `peer`, so that the next one starts without a wait.
    pub fn abandon_all(&mut self, peer: E) {
        self.attempts.retain(|_, attempt| attempt.peer != peer);
        self.dialing.retain(|(other, _), _| *other != peer);
    }

    fn take_attempt(&mut self, peer: E, number: u32) -> Option<Attempt<E>> {
        self.attempts.get(&number).filter(|attempt| attempt.peer == peer)?;
        let attempt = self.attempts.remove(&number)?;
        self.dialing.remove(&(peer, attempt.tenant));
        Some(attempt)
    }

    /// A frame that asks its receiver for a Hello, unless strangers have had too many answers.
    pub fn invitation(&mut self, now: Instant) -> Option<Vec<u8>> {
        self.notice(now, Kind::Invitation, Tenant::default(), 0)
    }

    /// A frame that is only a header, likewise.
    fn notice(&mut self, now: Instant, kind: Kind, tenant: Tenant, to: u32) -> Option<Vec<u8>> {
        let header = Header::new(kind, self.profile(tenant), 0, to);
        self.answers.allow(now).then(|| header.as_bytes().to_vec())
    }

    /// Takes a frame from `peer`.
    pub fn receive(&mut self, now: Instant, peer: E, frame: &[u8]) -> Received {
        self.follow_keyring();
        let Some((header, body)) = Header::parse(frame) else { return Received::Malformed };
        let (from, to) = (header.from.get(), header.to.get());
        let version = Mismatch::Version { theirs: header.version };
        match (header.kind(), header.profile().filter(|_| header.version == VERSION)) {
            (Some(Kind::Hello), Some(theirs)) => self.greeted(now, peer, &header, theirs, body),
            (Some(Kind::Hello), None) if header.version != VERSION => Received::Refusing(
                version,
                self.notice(now, Kind::Refusal, Tenant::default(), from),
            ),
            (Some(Kind::Refusal), theirs) if theirs.is_some() || header.version != VERSION => {
                self.abandon(peer, to).map_or(Received::Stale(None), |tenant| {
                    let ours = self.profile(tenant);
                    Received::Refused(
                        tenant,
                        theirs.map_or(version, |theirs| ours.mismatch(theirs)),
                    )
                })
            }
            (Some(Kind::Welcome), Some(_)) => {
                self.welcomed(now, peer, to, body).map_or(Received::Stale(None), Received::Changed)
            }
            (Some(Kind::Data), Some(_)) => self.open(now, peer, &header, body),
            (Some(Kind::Reset), Some(_)) => {
                // It has no proof, so it ends only our sending, and a forged one costs a handshake.
                let session = self.sessions.by_number.get_mut(&to);
                let Some(session) =
                    session.filter(|session| session.peer == peer && !session.reset)
                else {
                    return Received::Nothing;
                };
                session.reset = true;
                let key = (peer, session.tenant);
                if self.sessions.current.get(&key) == Some(&to) {
                    self.sessions.current.remove(&key);
                }
                Received::Reset(key.1)
            }
            (Some(Kind::Invitation), Some(_)) => Received::Invited,
            _ => Received::Malformed,
        }
    }

    fn greeted(
        &mut self,
        now: Instant,
        peer: E,
        hello: &Header,
        theirs: Profile,
        body: &[u8],
    ) -> Received {
        let Ok(openings @ ([_] | [_, _])) = <[Opening]>::ref_from_bytes(body) else {
            return Received::Malformed;
        };
        let mut tenant = Tenant::default();
        for opening in openings {
            let mut known = self.secrets.iter().filter(|secret| secret.id == opening.key);
            let Some(responder) = known.find_map(|secret| Responder::new(*secret, hello, opening))
            else {
                continue;
            };
            tenant = responder.tenant;
            // Any of our keys reads a Hello, but only the tenant's own opens its channel.
            if self.is_key_of(tenant, responder.secret)
                && self.profile(tenant).difference(theirs).is_none()
            {
                return self.welcome(now, peer, hello.from.get(), opening.ephemeral(), responder);
            }
        }
        let refusal = self.notice(now, Kind::Refusal, tenant, hello.from.get());
        Received::Refusing(self.profile(tenant).mismatch(theirs), refusal)
    }

    fn welcome(
        &mut self,
        now: Instant,
        peer: E,
        theirs: u32,
        ephemeral: [u8; 32],
        responder: Responder,
    ) -> Received {
        if let Some(number) = self.sessions.by_ephemeral.get(&ephemeral) {
            let session =
                self.sessions.by_number.get(number).filter(|session| session.peer == peer);
            let welcome = session.and_then(|session| session.welcome.clone());
            return welcome.map_or(Received::Stale(None), Received::Answer);
        }
        let Responder { tenant, secret, .. } = responder;
        let allowed = self.handshakes.allow(now);
        let Some(number) = self.new_number().filter(|_| allowed) else { return Received::Nothing };
        let [header, data] = [Kind::Welcome, Kind::Data]
            .map(|kind| Header::new(kind, self.profile(tenant), number, theirs));
        let Ok((transport, acceptance)) = responder.finish(&header) else {
            return Received::Nothing;
        };
        let frame = [header.as_bytes(), acceptance.as_bytes()].concat();
        let (cipher, ephemeral, welcome) =
            (Cipher::new(transport, data), Some(ephemeral), Some(frame.clone()));
        self.sessions.insert(
            number,
            Session { peer, tenant, secret, cipher, opened: now, ephemeral, welcome, reset: false },
        );
        Received::Answer(frame)
    }

    fn welcomed(&mut self, now: Instant, peer: E, number: u32, body: &[u8]) -> Option<Tenant> {
        let acceptance = Acceptance::ref_from_bytes(body).ok()?;
        let attempt = self.attempts.get_mut(&number).filter(|attempt| attempt.peer == peer)?;
        let chosen = attempt.initiators.iter().position(|each| each.secret.id == acceptance.key)?;
        let theirs = attempt.initiators[chosen].read(acceptance)?.from.get();
        let Attempt { tenant, mut initiators, .. } = self.take_attempt(peer, number)?;
        let initiator = initiators.swap_remove(chosen);
        let (secret, header) =
            (initiator.secret, Header::new(Kind::Data, self.profile(tenant), number, theirs));
        let cipher = Cipher::new(initiator.finish().ok()?, header);
        let session = Session {
            peer,
            tenant,
            secret,
            cipher,
            opened: now,
            ephemeral: None,
            welcome: None,
            reset: false,
        };
        self.sessions.insert(number, session);
        self.sessions.current.insert((peer, tenant), number);
        Some(tenant)
    }

    fn open(&mut self, now: Instant, peer: E, header: &Header, body: &[u8]) -> Received {
        let number = header.to.get();
        let session = self.sessions.by_number.get_mut(&number);
        let Some(session) =
            session.filter(|session| session.peer == peer && now < session.opened + KEEP_FOR)
        else {
            return Received::Stale(self.notice(
                now,
                Kind::Reset,
                Tenant::default(),
                header.from.get(),
            ));
        };
        let (tenant, message) = match session.cipher.open(header, body) {
            Ok(message) => (session.tenant, message),
            Err(Rejected) => return Received::Stale(None),
        };
        if session.welcome.take().is_some() {
            // Only now is the Hello known to have been fresh, and from this address.
            self.sessions.current.insert((peer, tenant), number);
        }
        message.map_or(Received::Nothing, |message| Received::Message(tenant, message))
    }

    /// Drops the keys that are too old. Returns when to call it next.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        while self.sessions.ages.front().is_some_and(|(opened, _)| now >= *opened + KEEP_FOR) {
            self.sessions.remove_oldest();
        }
        self.attempts.retain(|_, attempt| now < attempt.due + ABANDON_AFTER);
        self.dialing.retain(|_, number| self.attempts.contains_key(number));
        self.sessions.ages.front().map(|(opened, _)| *opened + KEEP_FOR)
    }
}
