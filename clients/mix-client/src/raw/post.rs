//! Posting work: the checks, the depths, and small ordinary payloads that travel inline.

use std::mem::MaybeUninit;
use std::time::Duration;

use mix_proto::ext::{MAX_SUBMISSION_WORDS, encode_post, encode_receive};
use parking_lot::MutexGuard;

use super::memory::gather;
use super::state::{Posted, Qp, Sent, State, unknown};
use super::{
    Client, Data, MAX_INLINE, MAX_SEGMENTS, Op, Post, QpState, Receive, ReceiveQueue, Segment,
};
use crate::{Error, ErrorKind, Opened, Result};

/// Why something was not posted.
enum Obstacle {
    /// Its queue is at its depth.
    Depth,
    /// The submission ring is full.
    Ring,
    Refused(Box<Error>),
}

impl From<Error> for Obstacle {
    #[cold]
    fn from(error: Error) -> Self {
        Self::Refused(Box::new(error))
    }
}

type Attempt = Result<(), Obstacle>;

#[inline]
fn total(segments: &[Segment]) -> Result<u64, Obstacle> {
    if segments.len() > MAX_SEGMENTS {
        return Err(Error::invalid("a request has at most 4 segments").into());
    }
    Ok(segments.iter().map(|segment| u64::from(segment.len)).sum())
}

/// Refuses what cannot work, and returns the request's length.
#[inline]
fn check(post: &Post<'_>, qp: &Qp, most: u32) -> Result<u64, Obstacle> {
    let len = match (post.op, post.data) {
        (Op::Atomic(..), _) => 0,
        (_, Data::Segments(segments)) => total(segments)?,
        (Op::Read(_), Data::Inline(_)) => {
            return Err(Error::invalid("a read needs registered memory to land in").into());
        }
        (_, Data::Inline(bytes)) if bytes.len() > MAX_INLINE => {
            let why = "at most 256 bytes can be sent from unregistered memory: use a buffer";
            return Err(Error::new(ErrorKind::TooLong, why).into());
        }
        (_, Data::Inline(bytes)) => bytes.len() as u64,
    };
    if len > u64::from(most) {
        let why =
            format!("{len} bytes exceed the daemon's {most}: split them, or raise max_message_mb");
        return Err(Error::new(ErrorKind::TooLong, why).into());
    }
    let (peer, what) = match (post.op, &qp.state) {
        (Op::Read(_), QpState::Connected(peer)) if !peer.can_read => (peer, "RDMA reads"),
        (Op::Atomic(..), QpState::Connected(peer)) if !peer.can_atomic => (peer, "atomics"),
        _ => return Ok(len),
    };
    let why = format!(
        "the peer {} did not offer {what} when connecting: it is an original daemon, or an adapter \
         on the way lacks them",
        peer.name
    );
    Err(Error::new(ErrorKind::Unsupported, why).into())
}

impl State {
    #[inline]
    fn try_post(&mut self, info: &Opened, post: &Post<'_>, tag: u32) -> Attempt {
        self.alive()?;
        let qp = self.qps.get_mut(&post.qp).ok_or_else(|| unknown("queue pair", post.qp))?;
        let len = check(post, qp, info.max_message)?;
        let depth = qp.options.send_depth;
        if qp.sent.len() as u32 + qp.untaken >= depth {
            return Err(Obstacle::Depth);
        }
        // A report now and then frees the slots of unsignaled requests.
        let signaled = post.signaled || qp.silent >= depth / 4;
        let mut wire = Post { id: qp.retired + qp.sent.len() as u64, signaled, ..*post };
        let mut inline = [MaybeUninit::uninit(); MAX_INLINE];
        // Behind a fence, the bytes may be those that an earlier read has yet to bring.
        if let (Op::Send | Op::Write(_) | Op::WriteImm(..), Data::Segments(segments)) =
            (post.op, post.data)
            && len <= u64::from(info.max_inline)
            && !post.fence
            && let Some(bytes) = gather(&self.ordinary, qp.domain, segments, &mut inline)
        {
            wire.data = Data::Inline(bytes);
        }
        let words = encode_post(&wire, &mut self.outgoing);
        if self.submissions.push(&self.outgoing[..words]) != Ok(true) {
            return Err(Obstacle::Ring);
        }
        qp.silent = if signaled { 0 } else { qp.silent + 1 };
        qp.sent.push_back(Sent {
            id: post.id,
            tag,
            opcode: post.op.opcode(),
            signaled: post.signaled,
        });
        Ok(())
    }

    #[inline]
    fn try_receive(&mut self, receive: &Receive<'_>, tag: u32) -> Attempt {
        self.alive()?;
        total(receive.segments)?;
        let (count, depth) = match receive.queue {
            ReceiveQueue::Qp(handle) => {
                let qp = self.qps.get_mut(&handle).ok_or_else(|| unknown("queue pair", handle))?;
                if qp.options.srq.is_some() {
                    let why =
                        "the queue pair takes its receives from a shared queue: post them there";
                    return Err(Error::invalid(why).into());
                }
                (&mut qp.receives, qp.options.receive_depth)
            }
            ReceiveQueue::Shared(handle) => {
                let srq = self.srqs.get_mut(&handle);
                let srq = srq.ok_or_else(|| unknown("shared receive queue", handle))?;
                (&mut srq.receives, srq.depth)
            }
        };
        if *count >= depth {
            return Err(Obstacle::Depth);
        }
        let wire = Receive { id: self.receives.vacant_key() as u64, ..*receive };
        let words = encode_receive(&wire, &mut self.outgoing);
        if self.submissions.push(&self.outgoing[..words]) != Ok(true) {
            return Err(Obstacle::Ring);
        }
        *count += 1;
        self.receives_posted += 1;
        let order = self.receives_posted;
        self.receives.insert(Posted { id: receive.id, tag, queue: receive.queue, order });
        Ok(())
    }
}

/// Where a record is built.
pub(super) type Outgoing = [u64; MAX_SUBMISSION_WORDS];

impl Client {
    /// Posts to a send queue. Before the connection is established, the request waits for it; after
    /// its end, it is flushed. It blocks only while the daemon is a whole ring behind.
    ///
    /// A slot is free again once its completion is taken. Those of unsignaled requests free
    /// themselves, a quarter of the depth at a time.
    ///
    /// # Errors
    /// `QueueFull`; `TooLong`; `Unsupported` for what the peer cannot do. A bad segment or key is
    /// reported by the completion.
    #[inline]
    pub fn post(&self, post: &Post<'_>) -> Result<()> {
        self.post_tagged(post, 0, true)
    }

    /// Posts in order, and wakes the daemon once. On failure, says how many were posted.
    pub fn post_batch(&self, posts: &[Post<'_>]) -> Result<(), (usize, Error)> {
        self.submit(posts, true, |state, post| state.try_post(&self.info, post, 0))
    }

    /// Posts a receive.
    #[inline]
    pub fn post_receive(&self, receive: &Receive<'_>) -> Result<()> {
        self.receive_tagged(receive, 0, true)
    }

    /// Posts receives in order. On failure, says how many were posted.
    pub fn post_receive_batch(&self, receives: &[Receive<'_>]) -> Result<(), (usize, Error)> {
        self.submit(receives, true, |state, receive| state.try_receive(receive, 0))
    }

    #[inline]
    pub(crate) fn post_tagged(&self, post: &Post<'_>, tag: u32, publish: bool) -> Result<()> {
        let attempt = |state: &mut State, (): &()| state.try_post(&self.info, post, tag);
        self.submit(&[()], publish, attempt).map_err(|(_, error)| error)
    }

    #[inline]
    pub(crate) fn receive_tagged(
        &self,
        receive: &Receive<'_>,
        tag: u32,
        publish: bool,
    ) -> Result<()> {
        let attempt = |state: &mut State, (): &()| state.try_receive(receive, tag);
        self.submit(&[()], publish, attempt).map_err(|(_, error)| error)
    }

    /// Shows the daemon what was posted without `publish`.
    pub(crate) fn publish(&self) {
        let _ = self.submit(&[], true, |_, (): &()| Ok(()));
    }

    #[inline]
    fn submit<T>(
        &self,
        requests: &[T],
        publish: bool,
        attempt: impl Fn(&mut State, &T) -> Attempt,
    ) -> Result<(), (usize, Error)> {
        let mut state = self.link().lock().map_err(|error| (0, error))?;
        let result = requests.iter().enumerate().try_for_each(|(index, request)| {
            attempt(&mut state, request).or_else(|obstacle| {
                let again = |state: &mut State| attempt(state, request);
                MutexGuard::unlocked(&mut state, || self.overcome(obstacle, &again))
                    .map_err(|error| (index, error))
            })
        });
        if publish && state.submissions.publish() && state.gone.is_none() {
            drop(state);
            self.link().attachment.engine.wake_daemon();
        }
        result
    }

    /// Looks at the notices, which may free slots, and waits for room in the ring.
    #[cold]
    fn overcome(&self, obstacle: Obstacle, attempt: &dyn Fn(&mut State) -> Attempt) -> Result<()> {
        let full = || {
            let why = "the queue is at its depth: take completions first, or make it deeper";
            Error::new(ErrorKind::QueueFull, why)
        };
        let mut timeout = match obstacle {
            Obstacle::Refused(error) => return Err(*error),
            Obstacle::Depth => Some(Duration::ZERO),
            Obstacle::Ring => None,
        };
        loop {
            let outcome = self.link().wait_until(timeout, |state| match attempt(state) {
                Err(Obstacle::Depth) if timeout.is_some() => None,
                Err(Obstacle::Ring) if timeout.is_none() => None,
                outcome => Some(outcome),
            })?;
            match outcome {
                Some(Ok(())) => return Ok(()),
                Some(Err(Obstacle::Ring)) => timeout = None,
                Some(Err(Obstacle::Refused(error))) => return Err(*error),
                Some(Err(Obstacle::Depth)) | None => return Err(full()),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::raw::{Atomic, QpOptions};
    use crate::{PeerInfo, Remote};

    #[test]
    fn what_the_peer_did_not_offer_is_refused_with_the_reason() {
        let remote = Remote::default();
        for (can_read, can_atomic) in [(false, false), (true, false), (false, true)] {
            let (dialect, addr, service, private, image) = Default::default();
            let name = "old".into();
            let peer = PeerInfo {
                dialect,
                addr,
                service,
                name,
                can_read,
                can_atomic,
                private,
                image,
                principal: None,
            };
            let state = QpState::Connected(peer.into());
            let qp = Qp { state, ..Qp::new(1, QpOptions::default()) };
            for (op, allowed, what) in [
                (Op::Write(remote), true, "writes"),
                (Op::Read(remote), can_read, "RDMA reads"),
                (Op::Atomic(remote, Atomic::FetchAdd(1)), can_atomic, "atomics"),
            ] {
                let (data, [signaled, fence, solicited]) = (Data::Segments(&[]), [false; 3]);
                match check(&Post { qp: 1, id: 0, op, data, signaled, fence, solicited }, &qp, 1) {
                    Err(Obstacle::Refused(error)) if !allowed => {
                        assert_eq!(error.kind(), ErrorKind::Unsupported);
                        assert!(error.to_string().contains(&format!("old did not offer {what}")));
                    }
                    other => assert!(allowed && other.is_ok(), "{what}"),
                }
            }
        }
    }
}
