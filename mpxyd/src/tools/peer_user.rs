//! Whom a tool deals with: `--peer-user`.

use mcm_proto::Principal;
use mix_client::{Client, Incoming, PeerInfo};

use super::channel::printable;
use super::endpoint::{Cm, Endpoint};

/// What a peer that is turned away is told. It must fit the 64 bytes of a reject.
const REJECT: &[u8] = b"it does not take your user; it needs --peer-user NAME|any";

/// A peer that is not of the user that we want.
#[derive(Debug, thiserror::Error)]
#[error("{peer} {problem}; to allow it, use --peer-user NAME|any")]
pub struct WrongUser {
    peer: String,
    problem: String,
}

fn name_of(who: &Principal) -> String {
    if who.user.is_empty() { who.uid.to_string() } else { printable(who.user.as_bytes()) }
}

/// Why `theirs` is not the user whom we, being `ours`, have asked for.
fn objection(
    wanted: Option<&str>,
    cm: Cm,
    ours: Option<&Principal>,
    theirs: Option<&Principal>,
) -> Option<String> {
    let (fits, theirs, wanted) = match (wanted, ours, theirs) {
        (Some("any"), ..) => return None,
        // Whoever chooses one of uDAPL's managers wants its programs, for which no daemon vouches.
        (None, _, None) if cm != Cm::Mcm => return None,
        (_, _, None) => return Some("has no daemon that vouches for its user".into()),
        (None, None, _) => return Some("cannot be checked: our daemon is too old".into()),
        (Some(name), _, Some(theirs)) => {
            (theirs.user == name || name.parse() == Ok(theirs.uid), theirs, name.into())
        }
        (None, Some(ours), Some(theirs)) => {
            let nameless = ours.user.is_empty() || theirs.user.is_empty();
            let same = if nameless { ours.uid == theirs.uid } else { ours.user == theirs.user };
            (same, theirs, name_of(ours))
        }
    };
    (!fits).then(|| format!("is of user {}, not {wanted}", name_of(theirs)))
}

/// Fails unless `peer` is of the user that `endpoint` wants.
pub fn check(endpoint: &Endpoint, client: &Client, peer: &PeerInfo) -> Result<(), WrongUser> {
    let (wanted, ours) = (endpoint.peer_user.as_deref(), client.info().principal.as_ref());
    match objection(wanted, endpoint.cm, ours, peer.principal.as_ref()) {
        Some(problem) => Err(WrongUser { peer: peer.name.clone(), problem }),
        None => Ok(()),
    }
}

/// Passes on a request of the user that `endpoint` wants. Any other is rejected, and reported.
pub fn screen(
    endpoint: &Endpoint,
    client: &Client,
    incoming: Incoming,
) -> mix_client::Result<Option<Incoming>> {
    let Err(stranger) = check(endpoint, client, incoming.peer()) else { return Ok(Some(incoming)) };
    super::endpoint::say(false, &format!("mpxyd: turned away: {stranger}"));
    incoming.reject(REJECT).map(|()| None)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn who(user: &str, uid: u32) -> Principal {
        Principal { user: user.into(), uid, ..Principal::default() }
    }

    #[test]
    fn names_decide_and_numbers_only_where_there_is_no_name() {
        let fits = |wanted, theirs: Option<Principal>| {
            objection(wanted, Cm::Mcm, Some(&who("ann", 1)), theirs.as_ref()).is_none()
        };
        assert!(fits(None, Some(who("ann", 2))) && fits(None, Some(who("", 1))));
        assert!(!fits(None, Some(who("bob", 1))) && !fits(None, Some(who("", 2))));
        assert!(fits(Some("bob"), Some(who("bob", 2))) && fits(Some("2"), Some(who("bob", 2))));
        assert!(!fits(Some("bob"), Some(who("ann", 1))));
        assert!(!fits(None, None) && fits(Some("any"), None));
        assert!(objection(None, Cm::Scm, None, None).is_none());
        assert!(objection(Some("ann"), Cm::Scm, None, None).is_some());
    }
}
