//! Address queries: those that wait for an answer, and the choice of a port to answer with.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use mcm_proto::{Dialect, Gid, PortId, PortInfo, Tenant};
use zerocopy::FromZeros;

use super::wire::{Kind, Query, link_layer_code, near};

const FIRST_WAIT: Duration = Duration::from_millis(50);
const LONGEST_WAIT: Duration = Duration::from_millis(400);

/// The least sizes of a query's UDP payload and of its answer's, for trying a path's MTU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Sizes {
    pub query: u16,
    pub answer: u16,
}

/// What is asked of whom. Everyone who wants to know the same shares one query.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Question {
    /// The daemon asked.
    pub to: SocketAddr,
    /// With whose key.
    pub tenant: Tenant,
    /// The local port that wants to reach it.
    pub port: PortId,
    /// In which dialect.
    pub dialect: Dialect,
    pub sizes: Sizes,
}

struct Pending {
    id: u64,
    tokens: BTreeSet<u64>,
    due: Instant,
    wait: Duration,
}

/// The queries without an answer.
#[derive(Default)]
pub struct Queries {
    pending: HashMap<Question, Pending>,
    waiting: HashMap<u64, Question>,
    last_id: u64,
}

impl Queries {
    /// Starts or joins a query.
    pub fn ask(&mut self, question: Question, token: u64, now: Instant) {
        self.last_id += 1;
        let new = Pending { id: self.last_id, tokens: BTreeSet::new(), due: now, wait: FIRST_WAIT };
        self.pending.entry(question).or_insert(new).tokens.insert(token);
        self.waiting.insert(token, question);
    }

    /// Forgets a token.
    pub fn cancel(&mut self, token: u64) {
        let Some(question) = self.waiting.remove(&token) else { return };
        let Some(pending) = self.pending.get_mut(&question) else { return };
        pending.tokens.remove(&token);
        if pending.tokens.is_empty() {
            self.pending.remove(&question);
        }
    }

    /// Takes the queries to send now, with their ids.
    pub fn take_due(&mut self, now: Instant) -> Vec<(Question, u64)> {
        let due = self.pending.iter_mut().filter(|(_, pending)| pending.due <= now);
        due.map(|(question, pending)| {
            pending.due = now + pending.wait.mul_f32(0.75 + fastrand::f32() / 2.0);
            pending.wait = LONGEST_WAIT.min(pending.wait * 2);
            (*question, pending.id)
        })
        .collect()
    }

    /// A query could not be sent, for want of a channel. It is tried again at `due`.
    pub fn postpone(&mut self, question: Question, due: Instant) {
        if let Some(pending) = self.pending.get_mut(&question) {
            (pending.due, pending.wait) = (due, FIRST_WAIT);
        }
    }

    /// Makes the queries for one channel due.
    pub fn hasten(&mut self, to: SocketAddr, tenant: Tenant, now: Instant) {
        for (question, pending) in &mut self.pending {
            if (question.to, question.tenant) == (to, tenant) {
                pending.due = now;
            }
        }
    }

    /// When the next one is due.
    pub fn deadline(&self) -> Option<Instant> {
        self.pending.values().map(|pending| pending.due).min()
    }

    /// Ends the query with this id, if it went through this channel. Returns who waited for it.
    pub fn finish(&mut self, to: SocketAddr, tenant: Tenant, id: u64) -> Option<Vec<u64>> {
        let mut asked = self.pending.iter().filter(|(_, pending)| pending.id == id);
        let (&found, _) =
            asked.find(|(question, _)| (question.to, question.tenant) == (to, tenant))?;
        Some(self.abandon(|question| *question == found))
    }

    /// Ends every query that is `meant`, likewise.
    pub fn abandon(&mut self, meant: impl Fn(&Question) -> bool) -> Vec<u64> {
        let ended = self.pending.extract_if(|question, _| meant(question));
        let tokens: Vec<_> = ended.flat_map(|(_, pending)| pending.tokens).collect();
        for token in &tokens {
            self.waiting.remove(token);
        }
        tokens
    }
}

fn device_field(port: &PortInfo) -> [u8; 32] {
    std::array::from_fn(|index| port.device.as_bytes().get(index).copied().unwrap_or(0))
}

fn default_port(ports: &[PortInfo]) -> Option<PortId> {
    ports.iter().find(|port| port.active).map(|port| port.id)
}

/// The query to send for `question`, from a daemon with these ports.
pub fn describe(question: Question, id: u64, ports: &[PortInfo]) -> Query {
    let bare = Query {
        id: id.into(),
        kind: Kind::of(question.dialect) as u8,
        answer_size: question.sizes.answer.into(),
        ..Query::new_zeroed()
    };
    ports.iter().find(|port| port.id == question.port).map_or(bare, |port| Query {
        link_layer: link_layer_code(port.link_layer),
        is_default: u8::from(default_port(ports) == Some(port.id)),
        number: port.number,
        gid: port.gid.0,
        device: device_field(port),
        ..bare
    })
}

/// The port that the asker most likely means: the one with the address `named`, else one in the
/// asker's subnet, else the counterpart of the asker's.
pub fn choose<'a>(
    query: &Query,
    named: Option<IpAddr>,
    ports: &'a [PortInfo],
) -> Option<&'a PortInfo> {
    let default = default_port(ports);
    let usable =
        |port: &&PortInfo| port.active && link_layer_code(port.link_layer) == query.link_layer;
    ports.iter().rev().filter(usable).max_by_key(|port| {
        let counterpart = match query.is_default {
            0 => (device_field(port), port.number) == (query.device, query.number),
            _ => default == Some(port.id),
        };
        let is_named = named.is_some_and(|ip| port.gids.contains(&ip.into()));
        (is_named, near(port.gid, Gid(query.gid)), counterpart)
    })
}

#[cfg(test)]
mod tests {
    use mcm_proto::LinkLayer;

    use super::*;

    fn host(addresses: &[&str]) -> Vec<PortInfo> {
        let port = |(index, address): (u16, &&str)| {
            let gid = Gid::from(address.parse::<IpAddr>().unwrap());
            let (id, device, link_layer) = (PortId(index), format!("mlx{index}"), LinkLayer::Roce);
            PortInfo {
                id,
                device,
                link_layer,
                active: true,
                gid,
                gids: vec![gid],
                ..Default::default()
            }
        };
        (0..).zip(addresses).map(port).collect()
    }

    fn chosen(
        asker: &[PortInfo],
        port: u16,
        named: Option<&str>,
        ports: &[PortInfo],
    ) -> Option<u16> {
        let to = "127.0.0.1:1".parse().unwrap();
        let (tenant, dialect, sizes) = Default::default();
        let query = describe(Question { to, tenant, port: PortId(port), dialect, sizes }, 1, asker);
        choose(&query, named.map(|ip| ip.parse().unwrap()), ports).map(|port| port.id.0)
    }

    #[test]
    fn the_answer_stays_on_the_askers_rail() {
        let asker = host(&["10.0.0.1", "10.0.1.1"]);
        let crossed = host(&["10.0.1.2", "10.0.0.2"]);
        assert_eq!(chosen(&asker, 0, None, &crossed), Some(1));
        assert_eq!(chosen(&asker, 0, Some("10.0.1.2"), &crossed), Some(0));
        let mut routed = host(&["10.5.0.2", "10.6.0.2"]);
        assert_eq!(chosen(&asker, 0, None, &routed), Some(0));
        assert_eq!(chosen(&asker, 1, None, &routed), Some(1));
        routed[1].active = false;
        assert_eq!(chosen(&asker, 1, None, &routed), Some(0));
        routed[0].link_layer = LinkLayer::InfiniBand;
        assert_eq!(chosen(&asker, 1, None, &routed), None);
    }
}
