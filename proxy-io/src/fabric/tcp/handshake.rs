//! The three messages that open a stream. `docs/tcp-fabric.md` describes them.
//!
//! Each side's proof covers both sides' nonces and both queue pair numbers, so a recorded one is
//! good for no other stream.

use std::io;

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::fabric::soft::random;
use crate::gateway::{Keys, PROOF_LEN, Proof};

/// What both sides begin with.
pub const MAGIC: [u8; 8] = *b"MPXYDTCP";
/// The version of the handshake and the frames.
pub const VERSION: u8 = 1;

const KEYED: u8 = 1;
const LISTENER: &str = "mpxyd tcp stream, listener";
const DIALER: &str = "mpxyd tcp stream, dialer";

/// Why two daemons cannot open a stream, as either would say it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Mismatch {
    /// Wrong magic.
    #[error("it does not speak the tcp fabric's protocol")]
    Protocol,
    /// No version in common.
    #[error("it cannot speak version {VERSION} of the tcp fabric's protocol")]
    Version,
    /// Only we have a key.
    #[error("key mismatch: it has no key_file, and we have one")]
    TheyLackKey,
    /// Only they have a key.
    #[error("key mismatch: it has a key_file, and we have none")]
    WeLackKey,
    /// Their proof is wrong.
    #[error("key mismatch: its key_file has no key in common with ours")]
    Key,
}

fn flags(keys: Option<&Keys>) -> u8 {
    if keys.is_some() { KEYED } else { 0 }
}

fn check_keyed(keys: Option<&Keys>, their_flags: u8) -> Result<(), Mismatch> {
    match (keys.is_some(), their_flags & KEYED != 0) {
        (true, false) => Err(Mismatch::TheyLackKey),
        (false, true) => Err(Mismatch::WeLackKey),
        _ => Ok(()),
    }
}

/// The dialer's first message.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Hello {
    magic: [u8; 8],
    oldest: u8,
    newest: u8,
    flags: u8,
    reserved: [u8; 5],
    from: U32,
    to: U32,
    nonce: [u8; 16],
}

/// The listener's only message. The dialer answers it with a [`Proof`].
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Challenge {
    magic: [u8; 8],
    /// 0 if there is none in common.
    version: u8,
    flags: u8,
    reserved: [u8; 6],
    nonce: [u8; 16],
    proof: Proof,
}

impl Hello {
    /// Asks to join our queue pair `from` to the listener's `to`.
    pub fn new(from: u32, to: u32, keys: Option<&Keys>) -> io::Result<Self> {
        Ok(Self {
            magic: MAGIC,
            oldest: VERSION,
            newest: VERSION,
            flags: flags(keys),
            reserved: [0; 5],
            from: from.into(),
            to: to.into(),
            nonce: random()?,
        })
    }

    /// The dialer's queue pair number and the listener's.
    pub fn numbers(&self) -> (u32, u32) {
        (self.from.get(), self.to.get())
    }

    /// The listener's check. It sends its challenge either way, so that the dialer learns why.
    pub fn check(&self, keys: Option<&Keys>) -> Result<(), Mismatch> {
        if self.magic != MAGIC {
            return Err(Mismatch::Protocol);
        }
        if !(self.oldest..=self.newest).contains(&VERSION) {
            return Err(Mismatch::Version);
        }
        check_keyed(keys, self.flags)
    }
}

impl Challenge {
    /// The listener's reply to `hello`.
    pub fn new(hello: &Hello, keys: Option<&Keys>) -> io::Result<Self> {
        let mut challenge = Self {
            magic: MAGIC,
            version: if hello.check(keys) == Err(Mismatch::Version) { 0 } else { VERSION },
            flags: flags(keys),
            reserved: [0; 6],
            nonce: random()?,
            proof: [0; PROOF_LEN],
        };
        challenge.proof = challenge.prove(LISTENER, hello, keys);
        Ok(challenge)
    }

    fn transcript<'a>(&'a self, hello: &'a Hello) -> [&'a [u8]; 2] {
        [hello.as_bytes(), &self.as_bytes()[..size_of::<Self>() - PROOF_LEN]]
    }

    fn prove(&self, role: &str, hello: &Hello, keys: Option<&Keys>) -> Proof {
        keys.map_or([0; PROOF_LEN], |keys| keys.prove(role, &self.transcript(hello)))
    }

    fn verify(
        &self,
        role: &str,
        hello: &Hello,
        keys: Option<&Keys>,
        proof: &Proof,
    ) -> Result<(), Mismatch> {
        let good = keys.is_none_or(|keys| keys.verify(role, &self.transcript(hello), proof));
        if good { Ok(()) } else { Err(Mismatch::Key) }
    }

    /// The dialer's check of the listener.
    pub fn check(&self, hello: &Hello, keys: Option<&Keys>) -> Result<(), Mismatch> {
        if self.magic != MAGIC {
            return Err(Mismatch::Protocol);
        }
        if self.version != VERSION {
            return Err(Mismatch::Version);
        }
        check_keyed(keys, self.flags)?;
        self.verify(LISTENER, hello, keys, &self.proof)
    }

    /// The dialer's proof.
    pub fn answer(&self, hello: &Hello, keys: Option<&Keys>) -> Proof {
        self.prove(DIALER, hello, keys)
    }

    /// The listener's check of that.
    pub fn check_answer(
        &self,
        hello: &Hello,
        keys: Option<&Keys>,
        answer: &Proof,
    ) -> Result<(), Mismatch> {
        self.verify(DIALER, hello, keys, answer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Verdict = Result<(), Mismatch>;

    /// What the dialer and the listener conclude.
    fn shake(hello: Hello, dialer: Option<&Keys>, listener: Option<&Keys>) -> (Verdict, Verdict) {
        let challenge = Challenge::new(&hello, listener).unwrap();
        let answer = challenge.answer(&hello, dialer);
        let admitted = hello.check(listener).and(challenge.check_answer(&hello, listener, &answer));
        (challenge.check(&hello, dialer), admitted)
    }

    #[test]
    fn both_sides_name_a_mismatch() {
        let (a, b) = (Keys::generate().unwrap(), Keys::generate().unwrap());
        let with = |dialer, listener| shake(Hello::new(1, 2, dialer).unwrap(), dialer, listener);
        assert_eq!(with(None, None), (Ok(()), Ok(())));
        assert_eq!(with(Some(&a), Some(&a)), (Ok(()), Ok(())));
        assert_eq!(with(Some(&a), Some(&b)), (Err(Mismatch::Key), Err(Mismatch::Key)));
        assert_eq!(with(Some(&a), None), (Err(Mismatch::TheyLackKey), Err(Mismatch::WeLackKey)));
        assert_eq!(with(None, Some(&a)), (Err(Mismatch::WeLackKey), Err(Mismatch::TheyLackKey)));
    }

    #[test]
    fn a_newer_dialer_is_met_at_our_version_if_it_has_it() {
        let hello = Hello { newest: 9, flags: 0x80, ..Hello::new(1, 2, None).unwrap() };
        assert_eq!(shake(hello, None, None), (Ok(()), Ok(())));
        let refused = Err(Mismatch::Version);
        assert_eq!(shake(Hello { oldest: 2, ..hello }, None, None), (refused, refused));
    }

    #[test]
    fn a_proof_cannot_be_replayed_reflected_or_redirected() {
        let keys = Keys::generate().unwrap();
        let keys = Some(&keys);
        let hello = Hello::new(1, 2, keys).unwrap();
        let challenge = Challenge::new(&hello, keys).unwrap();
        let answer = challenge.answer(&hello, keys);
        let wrong = Err(Mismatch::Key);
        assert_eq!(
            Challenge::new(&hello, keys).unwrap().check_answer(&hello, keys, &answer),
            wrong
        );
        assert_eq!(challenge.check(&Hello::new(1, 2, keys).unwrap(), keys), wrong);
        assert_eq!(challenge.check_answer(&hello, keys, &challenge.proof), wrong);
        assert_eq!(challenge.check_answer(&Hello { to: 3.into(), ..hello }, keys, &answer), wrong);
    }
}
