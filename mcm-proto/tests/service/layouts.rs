//! The messages' fields lie where the original's compiler put them.

use std::mem::offset_of;

use mcm_proto::dcm::Header;
use mcm_proto::mcm::{Message, WireRing};
use mcm_proto::{Features, Malformed, Op};

use crate::vectors::rows;

/// Checks that `ours` names every field of `name` in `file`, at its offset.
#[track_caller]
fn check(file: &str, name: &str, ours: &[(&str, usize)]) {
    let rows = rows(file);
    let fields = rows.iter().filter(|row| row[0] == name);
    let theirs: Vec<(&str, usize)> = fields
        .map(|row| (row[1].as_str(), row[if row[1] == "sizeof" { 3 } else { 2 }].parse().unwrap()))
        .collect();
    assert_eq!(ours, theirs);
}

macro_rules! offsets {
    ($type:ty: $($field:ident)*) => { vec![$((stringify!($field), offset_of!($type, $field))),*] };
}

#[test]
fn the_mcm_message() {
    let mut ours = offsets!(Message: ver op sport dport sqpn dqpn p_size s_id d_id rd_in mtu rsvd
        seg_sz saddr1 saddr2 daddr1 daddr2 p_data);
    ours.push(("p_proxy", offset_of!(Message, wr)));
    ours.extend([("sys_guid", offset_of!(Message, sys_guid)), ("sizeof", size_of::<Message>())]);
    check("mcm-layout.tsv", "dat_mcm_msg", &ours);
}

#[test]
fn the_ring_information() {
    let wc = offset_of!(Message, wc) - offset_of!(Message, wr);
    let mut names = Vec::new();
    for (half, base) in [("wr", 0), ("wc", wc)] {
        let fields = offsets!(WireRing: addr rkey len sz end).into_iter();
        names.extend(fields.map(|(field, at)| (format!("{half}_{field}"), base + at)));
    }
    names.push(("sizeof".into(), 2 * size_of::<WireRing>()));
    let ours: Vec<_> = names.iter().map(|(name, at)| (name.as_str(), *at)).collect();
    check("mcm-layout.tsv", "mcm_wrc_info", &ours);
}

#[test]
fn the_scm_and_ucm_message() {
    let mut ours = offsets!(Header: ver op sport dport sqpn dqpn p_size s_id d_id rd_in sportx
        dportx rtns mtu resv saddr daddr saddr_alt daddr_alt);
    ours.extend([("p_data", Header::LEN), ("sizeof", Header::LEN + mcm_proto::MAX_PRIVATE_DATA)]);
    check("cm-layout.tsv", "ib_cm_msg", &ours);
}

#[test]
fn the_short_form_has_no_mtu_segment_size_or_rings() {
    let full = Message::from_bytes(&[0x11; 256]).unwrap();
    let short = full.to_compat_bytes();
    assert_eq!((&short[..27], &short[27..32]), (&[0x11; 27][..], &[0; 5][..]));
    assert_eq!(short[32..], [0x11; 176]);
    let read = Message::from_bytes(&[0x11; 208]).unwrap();
    assert_eq!(read.to_bytes()[..208], short);
    assert_eq!(read.to_bytes()[208..], [0; 48]);
}

#[test]
fn a_datagram_is_checked() {
    let good = Message::new(Op::Rtu);
    let error = |message: Message| Message::parse(&message.to_bytes()).unwrap_err();
    assert_eq!(Message::parse(&good.to_bytes()[..230]), Ok((Op::Rtu, good)));
    assert_eq!(error(Message { ver: 2.into(), ..good }), Malformed::Version(2));
    assert_eq!(error(Message { op: 8.into(), ..good }), Malformed::Op(8));
    let oversize = Malformed::PrivateData { size: 65, most: 64 };
    assert_eq!(error(Message { p_size: 65.into(), ..good }), oversize);
    for got in [0, 207, 257] {
        assert_eq!(Message::parse(&vec![0; got]), Err(Malformed::Length { got, expected: 256 }));
    }
}

#[test]
fn features_survive_neither_an_echo_nor_junk() {
    let mut request = Message::new(Op::Req);
    request.set_features(Features::all());
    assert_eq!(request.features(), Features::all());
    let mut reply = Message { op: (Op::Rep as u16).into(), ..request.turned_around() };
    assert_eq!(reply.features(), Features::empty());
    assert_eq!(Message { rsvd: [0xff; 3], ..request }.features(), Features::empty());
    reply.set_features(Features::READ);
    assert_eq!(reply.features(), Features::READ);
}
