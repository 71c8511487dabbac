//! Queue pairs, shared receive queues, listeners and handshakes.

use std::time::Duration;

use mix_proto::PrivateData;
use mix_proto::ext::WireRequest;
use mix_proto::model::Request;

use super::state::{Qp, Srq, State, unknown};
use super::{Client, timed_out};
use crate::{ConnectOptions, Error, ListenOptions, PeerInfo, Result, Target};

/// What a queue pair is made of. Its three queues may be the same, and shared with others.
#[derive(Clone, Copy, Debug, Default)]
pub struct QpOptions {
    /// Requests that may be outstanding; at least 1 is granted.
    pub send_depth: u32,
    /// The same for receives, unless they come from `srq`.
    pub receive_depth: u32,
    /// A shared receive queue of the same domain.
    pub srq: Option<u32>,
    /// Where the send queue's completions go.
    pub send_queue: u32,
    /// Where those of receives go.
    pub receive_queue: u32,
    /// Where `Established`, `Failed` and `Disconnected` go.
    pub event_queue: u32,
}

impl QpOptions {
    fn queues(&self) -> [u32; 3] {
        [self.send_queue, self.receive_queue, self.event_queue]
    }
}

/// How far a queue pair's connection has come.
#[derive(Clone, Debug)]
pub enum QpState {
    /// It has had none.
    Idle,
    /// A handshake is under way.
    Connecting,
    /// It is established.
    Connected(Box<PeerInfo>),
    /// It failed or is over, with the kind `Disconnected` if in order. It can connect again.
    Ended(Error),
}

fn private_data(bytes: &[u8]) -> Result<PrivateData> {
    bytes.try_into().map_err(|_| {
        let len = bytes.len();
        Error::invalid(format!("{len} bytes of private data: mcm carries 64, scm and ucm 68"))
    })
}

impl State {
    fn qp(&self, qp: u32) -> Result<&Qp> {
        self.qps.get(&qp).ok_or_else(|| unknown("queue pair", qp))
    }
}

impl Client {
    fn check_queues(&self, queues: &[u32]) -> Result<()> {
        let mut state = self.link().lock()?;
        queues.iter().try_for_each(|queue| state.queue(*queue).map(drop))
    }

    /// Creates a shared receive queue. `queue` gets the receives that no queue pair has taken when
    /// they are flushed.
    pub fn create_srq(&self, domain: u32, depth: u32, queue: u32) -> Result<u32> {
        self.check_queues(&[queue])?;
        self.link().create(&Request::CreateSrq { domain, depth }, move |state, handle| {
            state.count_users(&[queue], 1);
            state.srqs.insert(handle, Srq { depth: depth.max(1), queue, receives: 0 });
        })
    }

    /// Flushes its receives and destroys it. Busy while a queue pair uses it.
    pub fn destroy_srq(&self, srq: u32) -> Result<()> {
        self.link().free(&Request::DestroySrq { srq }, move |state| {
            if let Some(srq) = state.srqs.remove(&srq) {
                state.count_users(&[srq.queue], -1);
            }
        })
    }

    /// Creates a queue pair.
    pub fn create_qp(&self, domain: u32, options: &QpOptions) -> Result<u32> {
        self.check_queues(&options.queues())?;
        let (send_depth, receive_depth) = (options.send_depth.max(1), options.receive_depth.max(1));
        let options = QpOptions { send_depth, receive_depth, ..*options };
        let request = Request::CreateQp {
            domain,
            send_depth,
            receive_depth,
            srq: options.srq,
            card_qp: None,
        };
        self.link().create(&request, move |state, handle| {
            state.count_users(&options.queues(), 1);
            state.qps.insert(handle, Qp::new(domain, options));
        })
    }

    /// Ends its connection at once and destroys it. Its flushes are in their queues on return.
    pub fn destroy_qp(&self, qp: u32) -> Result<()> {
        self.link().free(&Request::DestroyQp { qp }, move |state| {
            if let Some(qp) = state.qps.remove(&qp) {
                state.count_users(&qp.options.queues(), -1);
            }
        })
    }

    /// The state of its connection, which may be ahead of the events that have been taken.
    pub fn qp_state(&self, qp: u32) -> Result<QpState> {
        let mut state = self.link().lock()?;
        self.link().pump(&mut state);
        Ok(state.qp(qp)?.state.clone())
    }

    /// Listens; `queue` gets an `Event::Request` for each peer. `domain`, if given, is checked
    /// against the dialect.
    pub fn listen(
        &self,
        domain: Option<u32>,
        service: u16,
        options: &ListenOptions,
        queue: u32,
    ) -> Result<u32> {
        self.check_queues(&[queue])?;
        let &ListenOptions { dialect, backlog } = options;
        let request = Request::Listen { dialect, service, backlog, domain };
        self.link().create(&request, move |state, handle| {
            state.count_users(&[queue], 1);
            state.listeners.insert(handle, queue);
        })
    }

    /// Stops listening. Requests not yet answered stay valid.
    pub fn unlisten(&self, listener: u32) -> Result<()> {
        self.link().free(&Request::Unlisten { listener }, move |state| {
            if let Some(queue) = state.listeners.remove(&listener) {
                state.count_users(&[queue], -1);
            }
        })
    }

    /// Starts connecting, which ends in `Event::Established` or `Event::Failed`.
    pub fn connect(
        &self,
        qp: u32,
        target: Target,
        service: u16,
        options: &ConnectOptions,
    ) -> Result<()> {
        let &ConnectOptions { dialect, timeout, .. } = options;
        let private = private_data(&options.private)?;
        self.handshake(qp, &Request::Connect { qp, dialect, target, service, private, timeout })
    }

    /// Starts accepting, which ends likewise. If the daemon refuses, it rejects the request.
    pub fn accept(&self, request: u32, qp: u32, private: &[u8]) -> Result<()> {
        let private = private_data(private)?;
        self.handshake(qp, &Request::Accept { request, qp, private, card_qp: None })
    }

    fn handshake(&self, qp: u32, request: &WireRequest) -> Result<()> {
        let before = self.link().lock()?.qp(qp)?.handshakes;
        let started = self.link().call(request, &[], move |state, _| {
            // Its end may have overtaken the reply.
            if let Some(qp) = state.qps.get_mut(&qp).filter(|qp| qp.handshakes == before) {
                qp.state = QpState::Connecting;
            }
        });
        started.map(drop)
    }

    /// Rejects a request. Without `user` it is the provider's refusal, which carries no data.
    pub fn reject(&self, request: u32, user: bool, private: &[u8]) -> Result<()> {
        let private = private_data(private)?;
        self.link().request(&Request::Reject { request, user, private }).map(drop)
    }

    /// Drains what was posted unless `abrupt`, flushes the rest, and ends in `Event::Disconnected`.
    /// Does nothing where there is no connection.
    pub fn disconnect(&self, qp: u32, abrupt: bool) -> Result<()> {
        self.link().request(&Request::Disconnect { qp, abrupt }).map(drop)
    }

    /// Waits for the handshake, and takes no event. It succeeds if the connection was established,
    /// even if that has ended since.
    pub fn wait_connected(&self, qp: u32, timeout: Option<Duration>) -> Result<PeerInfo> {
        self.wait_for(qp, timeout, |qp| match (&qp.state, &qp.last_peer) {
            (QpState::Connecting, _) => None,
            (QpState::Idle, _) => Some(Err(Error::invalid("connect or accept first"))),
            (QpState::Connected(peer), _) | (_, Some(peer)) => Some(Ok(PeerInfo::clone(peer))),
            (QpState::Ended(error), None) => Some(Err(error.clone())),
        })
    }

    /// Waits until there is no connection or handshake, and takes no event. Fails with the cause if
    /// the last one did not end in order.
    pub fn wait_disconnected(&self, qp: u32, timeout: Option<Duration>) -> Result<()> {
        self.wait_for(qp, timeout, |qp| match &qp.state {
            QpState::Connecting | QpState::Connected(_) => None,
            QpState::Ended(error) if error.kind() != crate::ErrorKind::Disconnected => {
                Some(Err(error.clone()))
            }
            QpState::Idle | QpState::Ended(_) => Some(Ok(())),
        })
    }

    fn wait_for<T>(
        &self,
        qp: u32,
        timeout: Option<Duration>,
        ready: impl Fn(&Qp) -> Option<Result<T>>,
    ) -> Result<T> {
        let ready = |state: &mut State| state.qp(qp).map_or_else(|error| Some(Err(error)), &ready);
        self.link().wait_until(timeout, ready)?.ok_or_else(timed_out)?
    }
}
