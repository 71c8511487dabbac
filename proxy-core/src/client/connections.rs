//! A client's listeners, and the requests that reach them.

use mcm_proto::{
    Command, Dialect, ListenError, Notice, Peer, PrivateData, QpAddr, Refusal, RequestId,
};
use mix_proto::model::{Error, ErrorCode, Event, Reply};

use super::{Client, Life, Listener, Pending, check_room, unknown};
use crate::Link;
use crate::context::{Env, Holder, World};
use crate::qp::{check_dialect, check_private, peer_info};

/// Requests that one client may leave unanswered, over all its listeners, past and present.
const UNANSWERED: u32 = 1 << 16;

impl<W: World> Client<W> {
    pub(super) fn listen(
        &mut self,
        env: &mut Env<W>,
        dialect: Dialect,
        service: u16,
        backlog: u32,
        domain: Option<u32>,
    ) -> Result<(), Error> {
        check_room(&self.listeners, env.settings.limits.qps_per_client, "listeners")?;
        let (port, _) = self.opened()?;
        if let Some(handle) = domain {
            check_dialect(
                dialect,
                self.domains.get(handle).ok_or_else(|| unknown("domain", handle))?.kind,
            )?;
        }
        let listener = self.listeners.insert(|handle| {
            let owner = env.new_owner(self.holdings.slot, Holder::Listener(handle));
            env.command(Command::Listen {
                owner,
                port,
                dialect,
                service,
                backlog,
                purpose: Default::default(),
                principal: self.holdings.identity.principal.clone(),
            });
            Listener { owner, service }
        });
        self.pending = Some(Pending::Listen(listener));
        Ok(())
    }

    pub(super) fn unlisten(&mut self, env: &mut Env<W>, handle: u32) -> Result<(), Error> {
        env.release(
            self.listeners.remove(handle).ok_or_else(|| unknown("listener", handle))?.owner,
        );
        Ok(())
    }

    fn take_request(&mut self, handle: u32) -> Result<(RequestId, Peer), Error> {
        let text = "the connection request has been answered already, or the peer gave up";
        let (id, peer) =
            self.requests.remove(handle).ok_or(Error::new(ErrorCode::Invalid, text))?;
        self.request_handles.remove(&id);
        Ok((id, peer))
    }

    pub(super) fn accept(
        &mut self,
        env: &mut Env<W>,
        request: u32,
        qp: u32,
        private: PrivateData,
        card_qp: Option<QpAddr>,
    ) -> Result<(), Error> {
        let (request, peer) = self.take_request(request)?;
        let accepted = self.with_qp(env, qp, |qp, cx| {
            qp.card_qp = card_qp.or(qp.card_qp);
            qp.accept(cx, request, &peer, private)
        });
        accepted
            .flatten()
            .inspect_err(|_| env.command(Command::Reject { request, refusal: Refusal::Provider }))
    }

    pub(super) fn reject(
        &mut self,
        env: &mut Env<W>,
        handle: u32,
        refusal: Refusal,
    ) -> Result<(), Error> {
        if let (Refusal::User(data), Some((_, peer))) = (&refusal, self.requests.get(handle)) {
            check_private(peer.dialect, data)?;
        }
        let (request, _) = self.take_request(handle)?;
        env.command(Command::Reject { request, refusal });
        Ok(())
    }

    /// Stops listening, and refuses what has not been answered.
    pub(super) fn turn_peers_away(&mut self, env: &mut Env<W>) {
        self.listeners.take_all().for_each(|listener| env.release(listener.owner));
        self.request_handles.clear();
        for (request, _) in self.requests.take_all() {
            env.command(Command::Reject { request, refusal: Refusal::Provider });
        }
        if matches!(self.pending, Some(Pending::Listen(_))) {
            self.finish_request(Err(Error::new(ErrorCode::ShuttingDown, "the daemon is stopping")));
        }
    }

    /// News from the connection service.
    pub fn notice(&mut self, env: &mut Env<W>, holder: Holder, notice: Notice) {
        let listener = match holder {
            Holder::Qp(handle) => {
                return drop(self.with_qp(env, handle, |qp, cx| qp.notice(cx, notice)));
            }
            Holder::Listener(handle) => handle,
        };
        match notice {
            Notice::Listening(result) if matches!(self.pending, Some(Pending::Listen(l)) if l == listener) =>
            {
                let reply = result.map(|_| Reply::Handle(listener)).map_err(|error| {
                    drop(self.unlisten(env, listener));
                    let code = if matches!(error, ListenError::InUse(_)) {
                        ErrorCode::InUse
                    } else {
                        ErrorCode::Denied
                    };
                    Error::new(code, error.to_string())
                });
                self.finish_request(reply);
            }
            Notice::Request { request, .. }
                if self.life != Life::Alive
                    || self.requests.len() >= UNANSWERED
                    || !self.requests.has_room()
                    || self.holdings.link.congested() =>
            {
                env.command(Command::Reject { request, refusal: Refusal::Provider });
            }
            Notice::Request { request: id, peer } => {
                let info = peer_info(
                    &peer,
                    self.port().and_then(|port| env.port(port)),
                    self.holdings.plain,
                );
                let request = self.requests.insert(|_| (id, peer));
                self.request_handles.insert(id, request);
                self.holdings.link.event(Event::Request { listener, request, peer: info });
            }
            Notice::Withdrawn { request } => {
                self.request_handles.remove(&request).map(|handle| self.requests.remove(handle));
            }
            _ => {}
        }
    }
}
