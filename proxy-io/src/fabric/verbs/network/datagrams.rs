//! The datagram queue pair of one dialect on one port.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use mcm_proto::{Dialect, Gid, Route};
use mix_proto::model::Status;

use crate::fabric::verbs::port::Port;
use crate::fabric::verbs::sys::{
    AddressHandle, Buffer, Channel, Completion, CompletionQueue, Destination, Domain, QpAttributes,
    QpSize, QueuePair, Transport,
};

const MCM_KEY: u32 = 0x7865_5322;
const UCM_KEY: u32 = 0x7865_4321;

const HEADER: usize = 40;
const MESSAGE: usize = 256;
/// Bytes from buffer to buffer.
pub const SLOT: u64 = 320;
const SEND_DEPTH: u32 = 32;
const BATCH: usize = 128;
const MAX_WAITING: usize = 1 << 16;
const MAX_HANDLES: usize = 4096;
/// Each can hold a side thread for a second.
const MAX_LOOKUPS: usize = 1024;

/// A message as received.
pub struct Arrival {
    /// The sender's queue pair, and its GID if it sent a route header.
    pub from: (u32, Option<Gid>),
    pub bytes: Vec<u8>,
}

/// What became of a message given to [`Datagrams::send`].
pub enum Sent {
    Accepted,
    /// It waits until [`Datagrams::looked_up`] is given an address handle for its destination.
    NeedsLookup,
    Dropped,
}

/// A queue pair with its buffers. Slots for sending come first.
pub struct Datagrams {
    pair: QueuePair,
    completions: Arc<CompletionQueue>,
    buffer: Buffer,
    key: u32,
    free: Vec<u32>,
    /// For each slot, the handle that its send needs.
    in_flight: Vec<Option<Arc<AddressHandle>>>,
    handles: HashMap<Destination, Arc<AddressHandle>>,
    lookups: HashMap<Destination, Vec<(Route, Vec<u8>)>>,
    queue: VecDeque<(Arc<AddressHandle>, u32, Vec<u8>)>,
    waiting: usize,
    armed: bool,
    /// Sends that the adapter refused or failed.
    pub failed: u64,
    /// Whether the queue pair is in the error state, and must be replaced.
    pub broken: bool,
}

impl Datagrams {
    /// Creates the queue pair, and posts `depth` receives.
    pub fn new(
        domain: &Arc<Domain>,
        channel: &Arc<Channel>,
        port: &Port,
        dialect: Dialect,
        depth: u32,
    ) -> io::Result<Self> {
        let key = if dialect == Dialect::Mcm { MCM_KEY } else { UCM_KEY };
        let completions = CompletionQueue::new(channel, SEND_DEPTH + depth, 0)?;
        let receives = domain.context.queue_size(depth);
        let attributes = QpAttributes {
            transport: Transport::Datagram { key },
            key: 0,
            completions: &completions,
            shared: None,
            size: QpSize { sends: SEND_DEPTH, send_sges: 1, receives, receive_sges: 1, inline: 0 },
        };
        let pair = QueuePair::new(domain, &attributes)?;
        pair.bind(port.info.number, port.pkey_index)?;
        let datagrams = Self {
            pair,
            buffer: Buffer::new(domain, u64::from(SEND_DEPTH + depth) * SLOT)?,
            completions,
            key,
            free: (0..SEND_DEPTH).collect(),
            in_flight: vec![None; SEND_DEPTH as usize],
            handles: HashMap::new(),
            lookups: HashMap::new(),
            queue: VecDeque::new(),
            waiting: 0,
            armed: false,
            failed: 0,
            broken: false,
        };
        (SEND_DEPTH..SEND_DEPTH + depth)
            .try_for_each(|slot| datagrams.post_receive(slot.into()))?;
        Ok(datagrams)
    }

    /// The queue pair's number.
    pub fn number(&self) -> u32 {
        self.pair.number
    }

    fn post_receive(&self, slot: u64) -> io::Result<()> {
        self.pair.post_receive(slot, &[self.buffer.sge(slot * SLOT, (HEADER + MESSAGE) as u32)])
    }

    /// Sends a message along `path` to the queue pair of `to`, or queues it.
    pub fn send(&mut self, path: Destination, to: Route, bytes: &[u8]) -> Sent {
        if self.waiting + self.queue.len() >= MAX_WAITING || bytes.len() > MESSAGE {
            return Sent::Dropped;
        }
        if let Some(handle) = self.handles.get(&path) {
            self.queue.push_back((handle.clone(), to.qpn, bytes.to_vec()));
            self.pump();
            return Sent::Accepted;
        }
        let first = !self.lookups.contains_key(&path);
        if first && self.lookups.len() >= MAX_LOOKUPS {
            return Sent::Dropped;
        }
        self.lookups.entry(path).or_default().push((to, bytes.to_vec()));
        self.waiting += 1;
        if first { Sent::NeedsLookup } else { Sent::Accepted }
    }

    /// Ends a lookup. Without a handle, returns where the messages that waited were going.
    pub fn looked_up(&mut self, path: Destination, handle: Option<AddressHandle>) -> Vec<Route> {
        let messages = self.lookups.remove(&path).unwrap_or_default();
        self.waiting -= messages.len();
        let Some(handle) = handle.map(Arc::new) else {
            let mut routes: Vec<_> = messages.into_iter().map(|message| message.0).collect();
            routes.sort();
            routes.dedup();
            return routes;
        };
        if self.handles.len() >= MAX_HANDLES {
            self.forget_handles();
        }
        self.queue.extend(messages.into_iter().map(|(to, bytes)| (handle.clone(), to.qpn, bytes)));
        self.handles.insert(path, handle);
        self.pump();
        Vec::new()
    }

    /// Drops the cached handles, which hold a source GID and a MAC address that may have changed.
    pub fn forget_handles(&mut self) {
        self.handles.clear();
    }

    fn pump(&mut self) {
        while let Some(&slot) = self.free.last() {
            let Some((handle, qpn, bytes)) = self.queue.pop_front() else { break };
            let offset = u64::from(slot) * SLOT;
            self.buffer.memory().place(offset, &bytes);
            let sge = self.buffer.sge(offset, bytes.len() as u32);
            if self.pair.post_datagram(slot.into(), sge, &handle, qpn, self.key).is_err() {
                self.failed += 1;
                continue;
            }
            self.in_flight[slot as usize] = Some(handle);
            self.free.pop();
        }
    }

    /// Notes that the channel has woken us, perhaps for this queue.
    pub fn disarm(&mut self) {
        self.armed = false;
    }

    /// Takes a batch of completions, and says whether more may wait.
    pub fn poll(&mut self, mut deliver: impl FnMut(Arrival)) -> bool {
        if !std::mem::replace(&mut self.armed, true) {
            self.completions.arm();
        }
        let mut room = [Completion::default(); BATCH];
        let batch = self.completions.poll(&mut room);
        for completion in batch {
            let slot = completion.0.wr_id;
            if let Some(handle) = self.in_flight.get_mut(slot as usize) {
                *handle = None;
                self.free.push(slot as u32);
                if !completion.status().is_ok() {
                    self.failed += 1;
                    // If this fails too, the queue pair is dead and its receives are flushed.
                    let _ = self.pair.resume();
                }
            } else if completion.status() != Status::FLUSHED {
                if completion.status().is_ok() {
                    deliver(self.read(completion));
                }
                // There is room, as its own completion has just been taken.
                let _ = self.post_receive(slot);
            } else {
                self.broken = true;
            }
        }
        let full = batch.len() == BATCH;
        self.pump();
        full
    }

    fn read(&self, completion: &Completion) -> Arrival {
        let (offset, mut header) = (completion.0.wr_id * SLOT, [0; HEADER]);
        let mut bytes =
            vec![0; (completion.0.byte_len as usize).saturating_sub(HEADER).min(MESSAGE)];
        self.buffer.memory().read(offset, &mut header);
        self.buffer.memory().read(offset + HEADER as u64, &mut bytes);
        let gid = completion.has_route_header().then(|| source_gid(&header));
        Arrival { from: (completion.0.src_qp, gid), bytes }
    }
}

/// The sender in a route header. RoCE v2 over IPv4 puts an IPv4 header in its second half and
/// leaves the first undefined, so where that looks like a GRH, the checksum decides.
fn source_gid(header: &[u8; HEADER]) -> Gid {
    let ipv4 = &header[20..];
    let words = ipv4.chunks(2).map(|word| u32::from(u16::from_be_bytes([word[0], word[1]])));
    let sums_up = words.sum::<u32>() % 0xffff == 0;
    if ipv4[0] == 0x45 && (header[0] >> 4 != 6 || sums_up) {
        return IpAddr::from(Ipv4Addr::new(ipv4[12], ipv4[13], ipv4[14], ipv4[15])).into();
    }
    Gid(std::array::from_fn(|index| header[8 + index]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_source_is_found_in_both_kinds_of_header() {
        let mut header = [0; HEADER];
        hex::decode_to_slice("45000073000040004011b861c0a80001c0a800c7", &mut header[20..])
            .unwrap();
        for leftover in [0, 0x60] {
            header[0] = leftover;
            assert_eq!(source_gid(&header).ip().to_string(), "192.168.0.1");
        }
        // Now it is a GRH whose source GID merely has 0x45 in that place.
        header[39] = 0;
        assert_eq!(source_gid(&header).0, header[8..24]);
    }
}
