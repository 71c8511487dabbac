//! Ring entries against the measured layouts, and against what the original daemon sent.

use std::mem::offset_of;

use mcm_proto::Kind;
use mcm_proto::ring::{Doorbell, WcEntry, WrEntry};
use mix_proto::model::Op;
use mpxy_sim::endpoint::Setup;
use mpxy_sim::world::World;
use proxy_core::Settings;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::{Card, End};

const LAYOUT: &str = include_str!("../../../vectors/mcm-layout.tsv");
const TRANSCRIPT: &str = include_str!("../../../vectors/mcm-transcript.tsv");

/// The run, the description and the bytes of each recorded ring entry of a type.
fn recorded(ring: &str) -> impl Iterator<Item = (&str, &str, Vec<u8>)> {
    let rows = TRANSCRIPT.lines().map(|line| line.split('\t').collect::<Vec<_>>());
    rows.filter(move |row| row[4].starts_with(ring) && row[4].as_bytes()[2] == b' ')
        .map(|row| (row[0].split(':').next().unwrap(), row[4], hex::decode(row[5]).unwrap()))
}

#[test]
fn fields_are_where_they_were_measured() {
    let offsets = [
        ("mcm_wr_rx\twr.num_sge", offset_of!(WrEntry, sge_count)),
        ("mcm_wr_rx\twr.opcode", offset_of!(WrEntry, opcode)),
        ("mcm_wr_rx\twr.send_flags", offset_of!(WrEntry, send_flags)),
        ("mcm_wr_rx\twr.wr.rdma.remote_addr", offset_of!(WrEntry, remote_addr)),
        ("mcm_wr_rx\twr.wr.rdma.rkey", offset_of!(WrEntry, remote_key)),
        ("mcm_wr_rx\tsg", offset_of!(WrEntry, sges)),
        ("mcm_wr_rx\torg_id", offset_of!(WrEntry, token)),
        ("mcm_wr_rx\tw_idx", offset_of!(WrEntry, wc_tail)),
        ("mcm_wr_rx\tflags", offset_of!(WrEntry, flags)),
        ("mcm_wr_rx\tinline_data", offset_of!(WrEntry, inline)),
        ("mcm_wr_rx\tsizeof\t0", size_of::<WrEntry>()),
        ("mcm_wc_rx\twc.status", offset_of!(WcEntry, status)),
        ("mcm_wc_rx\twc.byte_len", offset_of!(WcEntry, len)),
        ("mcm_wc_rx\tcontext", offset_of!(WcEntry, value)),
        ("mcm_wc_rx\twr_idx", offset_of!(WcEntry, slot)),
        ("mcm_wc_rx\twr_tl", offset_of!(WcEntry, wr_tail)),
        ("mcm_wc_rx\tflags", offset_of!(WcEntry, flags)),
        ("mcm_wc_rx\tsizeof\t0", size_of::<WcEntry>()),
    ];
    for (field, value) in offsets {
        let row = format!("{field}\t{value}\t");
        assert!(LAYOUT.lines().any(|line| format!("{line}\t").starts_with(&row)), "{row}");
    }
    let mut entry = WrEntry::new_zeroed();
    entry.set_immediate([0x11, 0x22, 0x33, 0x44]);
    assert_eq!(
        (&entry.as_bytes()[20..24], entry.immediate()),
        (&[0x44, 0x33, 0x22, 0x11][..], [0x11, 0x22, 0x33, 0x44])
    );
    assert_eq!(Doorbell::Wr(0x0102).to_bytes(), [0, 1, 1, 2]);
}

#[test]
fn our_answer_to_each_recorded_entry_is_the_originals() {
    let mut matched = 0;
    for (run, _, bytes) in recorded("WC") {
        let theirs = WcEntry::read_from_bytes(&bytes).unwrap();
        let slot = theirs.slot.get() as u16;
        let immediate = format!("imm={}", hex::encode(Doorbell::Wr(slot).to_bytes()));
        let entry = recorded("WR")
            .filter(|(other, text, _)| *other == run && text.contains(&immediate))
            .map(|(.., bytes)| WrEntry::read_from_bytes(&bytes).unwrap())
            .find(|entry| entry.token == theirs.token)
            .unwrap();
        let ours = WcEntry::answering(&entry, slot);
        // The original adds private flags, and leaves junk in what is not used.
        for range in [0..24, 36..40, 62..70] {
            assert_eq!(ours.as_bytes()[range.clone()], bytes[range], "{run} slot {slot}");
        }
        assert_eq!(ours.flags.get(), theirs.flags.get() & 0x7_00fa);
        matched += 1;
    }
    assert!(matched > 30);
}

#[test]
fn f16_what_we_put_on_the_wire_is_exact_to_the_byte() {
    let mut world = World::new(16, &[Settings::default(), Settings::default()]);
    world.weather.plain = true;
    let (a, b) = End::pair(&mut world, [Setup::of(Kind::FullOffload); 2]);
    world.net.borrow_mut().journal = Some(Vec::new());
    b.receive(&world, 1, 0, 0);
    let data = a.post(&world, 1, Op::WriteImm(b.area.remote(8), [1, 2, 3, 4]), 0, 5);
    a.succeeds(&mut world, 1);
    let journal = world.net.borrow().journal.clone().unwrap();
    let image = |len: usize, fields: &[(usize, &[u8])]| {
        let mut bytes = vec![0; len];
        fields.iter().for_each(|(at, field)| bytes[*at..][..field.len()].copy_from_slice(field));
        bytes
    };
    let (key, flags) = (b.area.key.to_be_bytes(), [0, 5, 0, 0x7a]);
    let wr: [(usize, &[u8]); 9] = [
        (11, &[1]),
        (15, &[1]),
        (19, &[2, 4, 3, 2, 1]),
        (28, &[0x70, 0, 0, 8]),
        (32, &key),
        (67, &[5]),
        (127, &[1]),
        (148, &flags),
        (160, &data),
    ];
    assert_eq!(journal[0].inline, image(256, &wr));
    let wc: [(usize, &[u8]); 7] =
        [(7, &[1]), (15, &[1]), (23, &[5]), (39, &[2]), (65, &[1]), (69, &[1]), (70, &flags)];
    assert_eq!(journal[1].inline, image(80, &wc));

    let mut card = Card::awaiting_rtu(16);
    card.world.run_for(std::time::Duration::from_secs(3));
    let reply = card.host.messages(&mut card.world, mcm_proto::Op::Rep)[0].to_bytes();
    assert_eq!(reply[220..228], [0, 2, 0, 0, 1, 0, 1, 0xff]);
    assert_eq!(reply[240..248], [0, 1, 0, 0, 0, 0x80, 1, 0xff]);
}
