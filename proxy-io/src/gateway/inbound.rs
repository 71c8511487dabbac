//! What the gateway does with the datagrams that it receives.
//!
//! No answer is longer than the datagram that caused it, and only questions get one.

use std::net::SocketAddr;
use std::time::Instant;

use mcm_proto::{Dialect, PortId};
use nix::errno::Errno;
use zerocopy::{FromBytes, IntoBytes};

use super::guard::Clock;
use super::socket::Ends;
use super::wire::{ACK_WANTED, Answer, Datagram, Header, Kind, MAX_DATAGRAM, Query};
use super::{Carrier, Gateway, queries, route_of};
use crate::NetworkEvent;

/// Datagrams read in one call, so that a flood leaves the control thread time for the rest.
const BATCH: usize = 512;

impl Gateway {
    /// Reads a batch of errors and datagrams, and notes whether more may wait.
    pub(super) fn read(&mut self, now: Instant) {
        let mut budget = BATCH;
        while budget > 0 {
            let Some((to, errno)) = self.outlet.udp.take_error() else { break };
            self.note_failure(to, errno);
            budget -= 1;
        }
        let mut buffer = [0; MAX_DATAGRAM];
        for _ in 0..BATCH {
            match self.outlet.udp.receive(&mut buffer) {
                Ok((len, ends)) => self.handle(&buffer[..len], ends, now),
                Err(Errno::EAGAIN) => {
                    self.readable = budget == 0;
                    return;
                }
                Err(_) => budget = 0,
            }
        }
    }

    pub(super) fn handle(&mut self, bytes: &[u8], ends: Ends, now: Instant) {
        self.outlet.counters.received += 1;
        let Some(datagram) = Datagram::parse(bytes) else {
            self.outlet.counters.malformed += 1;
            return;
        };
        let (kind, header) = (datagram.kind, datagram.header);
        let current = self.outlet.clock.agrees_with(header.to, now);
        if kind == Kind::Refusal {
            // It has no proof, so it must at least come from someone who saw what we sent.
            if current {
                self.give_up(ends.remote, self.mismatch(&datagram, ends.remote));
            }
            return;
        }
        let is_question = matches!(kind, Kind::Mcm | Kind::Ucm | Kind::Query);
        if datagram.carrier != self.outlet.carrier
            || !datagram.agrees_with(self.outlet.keys.as_ref())
        {
            self.outlet.counters.refused += 1;
            if let Some(suppressed) = self.log_limit.allow(now) {
                tracing::warn!(
                    suppressed,
                    "refused a peer: {}",
                    self.mismatch(&datagram, ends.remote)
                );
            }
            if is_question && self.budget.allow(now) {
                self.reply(ends, Kind::Refusal, &header, &[], now);
            }
            return;
        }
        let keyed = self.outlet.keys.is_some();
        if keyed && !current {
            // The sender does not know our clock yet, or knows that of an earlier daemon here.
            self.outlet.counters.replayed += u64::from(kind != Kind::Query);
            if is_question && self.budget.allow(now) {
                match kind {
                    Kind::Query => self.answer(&datagram, ends, now),
                    _ => self.reply(ends, Kind::Ack, &header, &[], now),
                }
            }
        } else if keyed && !self.seen.is_new(&header, now) {
            self.outlet.counters.replayed += 1;
        } else if is_question || current {
            self.accept(&datagram, ends, now);
        }
    }

    /// Acts on a datagram that is authentic and new.
    fn accept(&mut self, datagram: &Datagram<'_>, ends: Ends, now: Instant) {
        let header = &datagram.header;
        if let Some(peer) = self.peer(ends.remote, header.lid.get(), now) {
            peer.clock = Some(Clock::new(header.from, now));
            (peer.local, peer.lid) = (ends.local, header.lid.get());
            if datagram.kind == Kind::Ack {
                peer.acknowledge(header.count.get(), now);
            }
        }
        match datagram.kind {
            Kind::Mcm | Kind::Ucm if self.outlet.carrier == Carrier::Tcp => {
                self.news.push(NetworkEvent::Datagram {
                    port: PortId(0),
                    dialect: if datagram.kind == Kind::Mcm { Dialect::Mcm } else { Dialect::Ucm },
                    from: Some(route_of(ends.remote, header.lid.get())),
                    bytes: datagram.payload.to_vec(),
                });
                if header.flags & ACK_WANTED != 0 {
                    self.reply(ends, Kind::Ack, header, &[], now);
                }
            }
            Kind::Query => self.answer(datagram, ends, now),
            Kind::Answer => self.take_answer(datagram),
            _ => {}
        }
    }

    fn reply(&mut self, ends: Ends, kind: Kind, asked: &Header, payload: &[u8], now: Instant) {
        let header = Header { count: asked.count, to: asked.from, ..Header::default() };
        // If it is lost, the peer asks again.
        let _ = self.outlet.send(ends, kind, header, payload, now);
    }

    fn answer(&mut self, datagram: &Datagram<'_>, ends: Ends, now: Instant) {
        let Ok((query, _)) = Query::read_from_prefix(datagram.payload) else {
            self.outlet.counters.malformed += 1;
            return;
        };
        let route = if self.outlet.carrier == Carrier::Tcp {
            Some(self.route())
        } else {
            // With a single `listen` address, the one asked says nothing about the port meant.
            let named = ends.local.filter(|_| self.listen().ip().is_unspecified());
            let dialect = if query.kind == Kind::Ucm as u8 { Dialect::Ucm } else { Dialect::Mcm };
            queries::choose(&query, named, &self.ports).map(|port| port.route(dialect))
        };
        let answer = Answer::new(query.id, route);
        self.reply(ends, Kind::Answer, &datagram.header, answer.as_bytes(), now);
    }

    fn take_answer(&mut self, datagram: &Datagram<'_>) {
        let Ok((answer, _)) = Answer::read_from_prefix(datagram.payload) else { return };
        let Some((question, tokens)) = self.queries.finish(answer.id.get()) else { return };
        let to = question.to;
        let result = match answer.route() {
            // The daemon may have many addresses; this one is known to work.
            Some(route) if self.outlet.carrier == Carrier::Tcp => Ok(route_of(to, route.lid)),
            Some(route) => Ok(route),
            None => Err(format!(
                "the daemon at {to} has no active port on our link layer; run `mpxyd doctor` there"
            )),
        };
        let resolved = |token| NetworkEvent::Resolved { token, result: result.clone() };
        self.news.extend(tokens.into_iter().map(resolved));
    }

    /// Says why we and the sender of `datagram` cannot talk.
    fn mismatch(&self, datagram: &Datagram<'_>, from: SocketAddr) -> String {
        let (ours, theirs) = (self.outlet.carrier, datagram.carrier);
        if ours != theirs {
            return format!(
                "fabric mismatch: the daemon at {from} uses {theirs} and ours uses {ours}; give \
                 both the same `fabric`"
            );
        }
        let difference = match (self.outlet.keys.is_some(), datagram.is_keyed()) {
            (true, true) => "has another key than ours",
            (true, false) => "has no key and ours has one",
            (false, _) => "has a key and ours has none",
        };
        format!("key mismatch: the daemon at {from} {difference}; give both the same `key_file`")
    }
}
