//! One listener's requests: sorted into peers, accepted in the background, and held for the program.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use mix_proto::Principal;
use rustc_hash::FxHashMap;

use super::error::Error;
use super::greeting::{CONNECTIONS, Greeting, PeerUser};
use super::promise::Promise;
use crate::PeerInfo;

/// Peers that are accepted before the program asks for them. Later ones wait for their answer.
const BACKLOG: usize = 64;
/// How long the first request of a peer waits for the others.
const PATIENCE: Duration = Duration::from_secs(60);

/// The requests of one peer, by [`Greeting::index`].
pub(super) type Requests = [u32; CONNECTIONS];

/// A request to reject, and what to tell its sender in at most 64 bytes.
pub(super) type Rejection = (u32, &'static str);

/// `L` is an accepted peer.
pub(super) struct Acceptor<L> {
    peer_user: PeerUser,
    partial: FxHashMap<u64, (Instant, [Option<u32>; CONNECTIONS])>,
    complete: VecDeque<Requests>,
    /// Accepted, and perhaps still in their handshakes.
    pub accepted: Vec<L>,
    /// Why a peer could not be accepted, for the program's next call.
    pub failure: Option<Error>,
    /// Why no more will come.
    pub ended: Option<Error>,
    /// Shared by all who wait for a peer.
    pub awaited: Option<Promise>,
}

impl<L> Acceptor<L> {
    pub fn new(peer_user: PeerUser) -> Self {
        Self {
            peer_user,
            partial: FxHashMap::default(),
            complete: VecDeque::new(),
            accepted: Vec::new(),
            failure: None,
            ended: None,
            awaited: None,
        }
    }

    pub fn request(
        &mut self,
        now: Instant,
        request: u32,
        peer: &PeerInfo,
        ours: Option<&Principal>,
    ) -> Vec<Rejection> {
        if self.ended.is_some() {
            return vec![(request, "")];
        }
        if self.peer_user.check(ours, peer.principal.as_ref()).is_err() {
            return vec![(request, "the listener's peer_user does not allow your user")];
        }
        let Some(Greeting { group, index, .. }) = Greeting::decode(&peer.private) else {
            return vec![(request, "this service speaks the transfer protocol of mpxy")];
        };
        let stale = self.partial.extract_if(|_, (since, _)| now - *since > PATIENCE);
        let mut rejected: Vec<_> =
            stale.flat_map(|(_, (_, requests))| requests).flatten().collect();
        let (_, requests) = self.partial.entry(group).or_insert((now, [None; CONNECTIONS]));
        rejected.extend(requests[index].replace(request));
        if let [Some(stream), Some(shared), Some(ordinary)] = *requests {
            self.partial.remove(&group);
            self.complete.push_back([stream, shared, ordinary]);
        }
        rejected
            .into_iter()
            .map(|request| (request, "the other connections did not come"))
            .collect()
    }

    pub fn is_due(&self) -> bool {
        self.accepted.len() < BACKLOG && !self.complete.is_empty()
    }

    /// The next peer to accept, if there is room.
    pub fn take_due(&mut self) -> Option<Requests> {
        self.is_due().then(|| self.complete.pop_front())?
    }

    /// Gives up the requests that wait.
    pub fn end(&mut self, cause: Error) -> Vec<Rejection> {
        self.ended.get_or_insert(cause);
        let partial = self.partial.drain().flat_map(|(_, (_, requests))| requests).flatten();
        partial.chain(self.complete.drain(..).flatten()).map(|request| (request, "")).collect()
    }
}
