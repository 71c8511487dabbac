//! What two peers say in their handshakes, and whom they accept.

use mix_proto::Principal;

use super::error::{Error, Result};

/// A peer's connections: the control stream, then the data for shared and for ordinary memory.
pub(super) const CONNECTIONS: usize = 3;

const MAGIC: &[u8; 8] = b"mpxy-tr1";

/// The private data of each request and reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Greeting {
    /// Random, and the same for the connections of one peer.
    pub group: u64,
    /// Which of them this is.
    pub index: usize,
    /// The longest request that the speaker's daemon takes.
    pub max_message: u32,
}

impl Greeting {
    pub fn encode(self) -> Vec<u8> {
        let (group, most) = (self.group.to_le_bytes(), self.max_message.to_le_bytes());
        [&MAGIC[..], &group, &most, &[self.index as u8]].concat()
    }

    pub fn decode(private: &[u8]) -> Option<Self> {
        let (group, rest) = private.strip_prefix(MAGIC)?.split_first_chunk()?;
        let (most, rest) = rest.split_first_chunk()?;
        let (group, max_message) = (u64::from_le_bytes(*group), u32::from_le_bytes(*most));
        let index = usize::from(*rest.first()?);
        // Tiny requests would let a peer make our lists of them huge.
        (index < CONNECTIONS && max_message >= 4096).then_some(Self { group, index, max_message })
    }
}

/// Whose programs to talk to, by what the daemons vouch for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum PeerUser {
    /// The user with our name, or our uid if we have no name.
    #[default]
    Same,
    /// The user with this name, or this uid if they have no name.
    Named(String),
    /// Anybody whom the daemon lets in.
    Any,
}

impl PeerUser {
    pub(super) fn check(&self, ours: Option<&Principal>, theirs: Option<&Principal>) -> Result<()> {
        let name = |principal: &Principal| match principal.user.as_str() {
            "" => principal.uid.to_string(),
            name => name.to_owned(),
        };
        let wanted = match self {
            Self::Same => ours.map(name),
            Self::Named(name) => Some(name.clone()),
            Self::Any => return Ok(()),
        };
        let found = theirs.map(name);
        if found.is_some() && found == wanted {
            return Ok(());
        }
        let words = |name: Option<String>, unknown: &str| {
            name.map_or(unknown.into(), |name| format!("user {name:?}"))
        };
        Err(Error::WrongUser {
            found: words(found, "a user whom its daemon does not vouch for"),
            wanted: words(wanted, "our own user"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greeting_may_be_padded_but_not_cut_or_foreign() {
        let greeting = Greeting { group: u64::MAX - 1, index: 2, max_message: 1 << 20 };
        let bytes = greeting.encode();
        assert_eq!(Greeting::decode(&[&bytes[..], &[0; 40]].concat()), Some(greeting));
        assert_eq!(Greeting::decode(&bytes[..bytes.len() - 1]), None);
        assert_eq!(Greeting::decode(&[7; 64]), None);
        assert_eq!(Greeting::decode(&Greeting { index: 3, ..greeting }.encode()), None);
        assert_eq!(Greeting::decode(&Greeting { max_message: 0, ..greeting }.encode()), None);
    }

    #[test]
    fn users_match_by_name_and_by_uid_only_without_one() {
        let user =
            |uid, name: &str| Some(Principal { uid, user: name.into(), ..Default::default() });
        for (rule, ours, theirs, accepted) in [
            (PeerUser::Same, user(1, "ann"), user(2, "ann"), true),
            (PeerUser::Same, user(1, "ann"), user(1, "bob"), false),
            (PeerUser::Same, user(1, ""), user(1, ""), true),
            (PeerUser::Same, user(1, ""), user(2, ""), false),
            (PeerUser::Same, user(1, "ann"), None, false),
            (PeerUser::Same, None, None, false),
            (PeerUser::Named("bob".into()), user(1, "ann"), user(2, "bob"), true),
            (PeerUser::Named("bob".into()), user(1, "ann"), user(1, "ann"), false),
            (PeerUser::Any, user(1, "ann"), None, true),
        ] {
            let outcome = rule.check(ours.as_ref(), theirs.as_ref());
            assert_eq!(outcome.is_ok(), accepted, "{rule:?} {ours:?} {theirs:?}");
        }
    }
}
