//! Plays what uDAPL's provider sent in recorded runs to real daemons, and expects what it got.

use std::collections::HashMap;

use mix_proto::v5::{self, Op, flag, verbs};
use zerocopy::IntoBytes;

use super::World;
use super::client::{Buffer, Client, read};
use crate::harness::pattern;

/// One of the two recorded processes. What the daemon chooses, or the library, differs each time.
struct Actor {
    client: Client,
    /// By the recorded window address.
    windows: Vec<(u64, Buffer)>,
    /// By the recorded `mr_id`: ours, the recorded address, and the recorded window address.
    regions: HashMap<u32, (u32, u64, u64)>,
    zone: u64,
    /// Where its writes went, in its peer's recorded windows, and what they carried.
    written: HashMap<u64, Vec<u8>>,
}

impl Actor {
    fn locate(&self, recorded: u64) -> (Buffer, u64) {
        let holds =
            |(start, it): &&(u64, Buffer)| (*start..start + it.memory.size()).contains(&recorded);
        let (start, buffer) = self.windows.iter().find(holds).unwrap();
        (*buffer, recorded - start)
    }

    fn window(&self, recorded: u64) -> u64 {
        let (buffer, offset) = self.locate(recorded);
        buffer.window + offset
    }

    fn register(&mut self, call: &str) {
        let field = |name: &str| {
            let text = call.split(' ').find_map(|word| word.strip_prefix(name)).unwrap();
            u64::from_str_radix(text, 16).unwrap()
        };
        let (len, recorded) = (field("len=0x") as usize, field("offset=0x"));
        let buffer = self.client.window(len);
        buffer.memory.place(0, &pattern(buffer.addr(), len));
        self.windows.push((recorded, buffer));
    }

    fn rewrite_work(&mut self, peer: &Self, bytes: &mut [u8]) {
        let mut work: v5::Work = read(bytes);
        let mut data = bytes[size_of::<v5::Work>()..].to_vec();
        if work.hdr.flags & flag::INLINE == 0 {
            for sge in &mut work.sge[..work.wr.num_sge.get() as usize] {
                let (buffer, offset) = self.locate(sge.addr.get());
                data.extend(buffer.bytes(offset, sge.length.get() as usize));
                sge.addr = (buffer.window + offset).into();
            }
        }
        if work.wr.opcode < verbs::WR_SEND {
            let (key, addr, window) = peer.regions[&work.wr.wr.rkey.get()];
            work.wr.wr.rkey = key.into();
            self.written.insert(window + work.wr.wr.remote_addr.get() - addr, data);
        }
        work.qp_id = self.client.qp.into();
        work.write_to_prefix(bytes).unwrap();
    }

    fn say(&mut self, peer: &Self, on_ev: bool, mut bytes: Vec<u8>) {
        let (mut cm, mut mr) = (read::<v5::Cm>(&bytes), read::<v5::Mr>(&bytes));
        let qp = self.client.qp.into();
        match Op::from_wire(bytes[1]).unwrap() {
            Op::Send | Op::Receive => self.rewrite_work(peer, &mut bytes),
            Op::MrCreate => {
                mr.sci_addr = self.window(mr.sci_addr.get()).into();
                bytes = mr.as_bytes().into();
            }
            Op::MrFree => {
                mr.mr_id = self.regions[&mr.mr_id.get()].0.into();
                bytes = mr.as_bytes().into();
            }
            Op::PzFree => {
                bytes = v5::Pz { ib_pd: self.zone.into(), ..read(&bytes) }.as_bytes().into()
            }
            Op::QpFree => bytes = v5::Header { req_id: qp, ..cm.hdr }.as_bytes().into(),
            Op::CmRequest | Op::CmAccept => {
                Client::aim(&mut cm, peer.client.address);
                bytes = v5::Cm { qp_id: qp, ..cm }.as_bytes().into();
            }
            _ => {}
        }
        if on_ev { &self.client.ev } else { &self.client.op }.send(&bytes).unwrap();
    }

    fn hear_reply(&mut self, recorded: &[u8]) {
        let reply = self.client.reply();
        assert_eq!((reply.len(), &reply[..4]), (recorded.len(), &recorded[..4]));
        match Op::from_wire(reply[1]).unwrap() {
            Op::Open => self.client.address = read::<v5::Open>(&reply).dev_addr.get(),
            Op::PzCreate => self.zone = read::<v5::Pz>(&reply).ib_pd.get(),
            Op::QpCreate => self.client.qp = read::<v5::Qp>(&reply).qp_t.qp_id.get(),
            Op::MrCreate => {
                let (ours, mr) = (read::<v5::Mr>(&reply).mr_id.get(), read::<v5::Mr>(recorded));
                let window = mr.sci_addr.get() + u64::from(mr.sci_off.get());
                self.regions.insert(mr.mr_id.get(), (ours, mr.ib_addr.get(), window));
            }
            _ => {}
        }
    }

    fn hear_event(&mut self, recorded: &[u8]) {
        let (op, cm) = (Op::from_wire(recorded[1]).unwrap(), read::<v5::Cm>(recorded));
        match op {
            Op::DtoEvent => {
                let batch: v5::Completions = read(recorded);
                for wc in &batch.wc[..batch.wc_cnt.get() as usize] {
                    let (cq, ours) = self.client.find_completion(wc.wr_id.get());
                    let outcome = |wc: &v5::Wc| (wc.status, wc.opcode, wc.wc_flags);
                    assert_eq!((cq, outcome(&ours)), (batch.cq_ctx.get(), outcome(wc)));
                    assert!(wc.opcode != 129 || ours.imm_data == wc.imm_data);
                }
            }
            Op::CmEvent => {
                let (ours, theirs): (v5::CmEvent, v5::CmEvent) =
                    (self.client.event(op), read(recorded));
                assert_eq!((ours.cm_ctx, ours.event), (theirs.cm_ctx, theirs.event));
            }
            Op::CmRequest => {
                let ours: v5::Cm = self.client.event(op);
                assert_eq!((ours.sp_ctx, ours.msg.sport), (cm.sp_ctx, cm.msg.sport));
                assert_eq!(ours.msg.private(), cm.msg.private());
            }
            _ => assert_eq!(self.client.event::<v5::Cm>(op).cm_ctx, cm.cm_ctx),
        }
    }
}

/// These are the runs in which both processes speak MIX, and have no adapter of their own.
pub fn recorded_runs_play_through(world: &World) {
    let hosts = [(); 2].map(|()| world.host());
    for run in ["mfo-mfo", "mfo-mfo-inline", "mfo-mfo-segments"] {
        let mut actors = hosts.each_ref().map(|host| {
            let (windows, regions, written) = Default::default();
            Actor { client: Client::dial(host), windows, regions, zone: 0, written }
        });
        let path =
            format!("{}/../tests/vectors/mix-transcript-{run}.tsv", env!("CARGO_MANIFEST_DIR"));
        for line in std::fs::read_to_string(path).unwrap().lines().skip(1) {
            let row: Vec<_> = line.split('\t').collect();
            let (name, endpoint) = row[2].split_once('.').unwrap();
            let [server, client] = &mut actors;
            let (actor, peer) = if name == "server" { (server, client) } else { (client, server) };
            if endpoint == "tx" && row[1] == name && row[4].starts_with("scif_register") {
                actor.register(row[4]);
            } else if row[4].starts_with("MIX_") {
                let mut bytes = hex::decode(row[5]).unwrap();
                if row[4] == "MIX_IA_OPEN" && row[3] == "to-daemon" {
                    let name = Client::open_message(mcm_proto::Kind::FullOffload).name;
                    bytes = v5::Open { name, ..read(&bytes) }.as_bytes().into();
                }
                match (row[3], endpoint) {
                    ("to-daemon", _) => actor.say(peer, endpoint == "ev", bytes),
                    (_, "op") => actor.hear_reply(&bytes),
                    _ => actor.hear_event(&bytes),
                }
            }
        }
        for (writer, target) in [(&actors[0], &actors[1]), (&actors[1], &actors[0])] {
            assert!(!writer.written.is_empty() && writer.client.completions.is_empty());
            for (place, data) in &writer.written {
                let (buffer, offset) = target.locate(*place);
                assert!(buffer.bytes(offset, data.len()) == *data, "{run}: a write was lost");
            }
        }
    }
    hosts.iter().for_each(|host| host.daemon.wait_for_clients(0));
}
