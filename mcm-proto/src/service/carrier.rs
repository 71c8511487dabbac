//! The way between one connection and its peer: datagrams, a socket, or none.

use super::call::Call;
use super::context::Context;
use super::exchange::{Exchange, Key, Pace};
use super::outgoing::Outgoing;
use crate::{Op, Reach, StreamId, Target};

/// How messages reach the peer.
#[derive(Debug)]
pub(super) enum Carrier {
    /// They do not, or no longer.
    None,
    /// Not yet.
    Unresolved {
        target: Target,
        reach: Reach,
    },
    Datagram(Exchange),
    Stream(Call),
}

impl Carrier {
    pub fn exchange(&self) -> Option<&Exchange> {
        if let Self::Datagram(exchange) = self { Some(exchange) } else { None }
    }

    pub fn exchange_mut(&mut self) -> Option<&mut Exchange> {
        if let Self::Datagram(exchange) = self { Some(exchange) } else { None }
    }

    pub fn call(&self) -> Option<&Call> {
        if let Self::Stream(call) = self { Some(call) } else { None }
    }

    pub fn key(&self) -> Option<Key> {
        self.exchange().map(|exchange| exchange.key)
    }

    pub fn stream(&self) -> Option<StreamId> {
        self.call()?.stream
    }

    /// Whether the peer is a daemon like this one.
    pub fn has_sibling(&self) -> bool {
        self.exchange().is_some_and(|exchange| exchange.sibling)
    }

    pub fn pace(&self) -> Pace {
        self.exchange().map_or(Pace::Outside, |exchange| exchange.pace)
    }

    pub fn set_pace(&mut self, pace: Pace) {
        if let Some(exchange) = self.exchange_mut() {
            exchange.pace = pace;
        }
    }

    pub fn send(&self, cx: &mut Context, outgoing: &Outgoing, op: Op) {
        match self {
            Self::None | Self::Unresolved { .. } => {}
            Self::Datagram(exchange) => exchange.send(cx, outgoing, op),
            Self::Stream(call) => call.send(cx, outgoing, op),
        }
    }

    /// A socket loses nothing, so only a datagram is sent again.
    pub fn resend(&self, cx: &mut Context, outgoing: &mut Outgoing, op: Op) {
        if let Self::Datagram(exchange) = self {
            exchange.resend(cx, outgoing, op);
        }
    }

    /// How errors name our own end.
    pub fn local_name(&self, cx: &Context) -> Option<String> {
        let Some(key) = self.key() else { return Some(self.call()?.local?.to_string()) };
        let here = cx.ports.get(key.port).map(|port| port.route(key.dialect));
        let host = cx.ports.host_name(key.port, here.unwrap_or_default());
        Some(format!("{host} port {}", key.local_port))
    }
}
