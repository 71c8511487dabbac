use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::model::*;
use crate::*;

fn private() -> PrivateData {
    (0..68).collect()
}

fn peer() -> PeerInfo {
    PeerInfo {
        principal: Some(crate::Principal {
            uid: 7,
            user: "ann".into(),
            tenant: "red".into(),
            ..Default::default()
        }),
        dialect: Dialect::Ucm,
        addr: Addr { family: 10, ep_map: 4, ..Addr::default() },
        service: 9,
        name: "a peer".into(),
        can_read: true,
        can_atomic: false,
        private: private(),
        image: None,
    }
}

fn requests() -> Vec<WireRequest> {
    let (qp, domain, request, service, dialect) = (3, 4, 5, 6, Dialect::Scm);
    let register = |backing| {
        let (access, key) = (Access::REMOTE_READ, KeyChoice::Daemon);
        Request::Register { domain, addr: 1 << 40, len: 7, access, backing, key }
    };
    let connect = |target, timeout| Request::Connect {
        qp,
        dialect,
        target,
        service,
        private: private(),
        timeout,
    };
    vec![
        Request::Open { device: "mlx5_0".into(), port: 2, path: Default::default(), plain: false },
        Request::Query,
        Request::CreateDomain { kind: Kind::FullOffload },
        Request::DestroyDomain { domain },
        register(Backing::Window(8)),
        register(Backing::Shared {
            memory: vec![Extent { offset: 1, len: 2 }; MAX_PIECES],
            offset: 9,
        }),
        Request::CreateDatagramQp,
        Request::ModifyQp {
            qp,
            state: QpState::ReadyToReceive,
            attributes: QpAttributes {
                peer: peer().addr.qp,
                access: Access::REMOTE_READ,
                rnr_retry: 1,
                rnr_timer: 2,
            },
        },
        Request::CreateId,
        Request::ListenForIds { service, backlog: 1 },
        Request::Ready { qp },
        Request::TakeDeliveries,
        Request::RelaxOrder { region: 1 },
        Request::CreateSrq { domain, depth: 2 },
        Request::CreateVerbsSrq { domain, depth: 2 },
        Request::DestroySrq { srq: 1 },
        Request::CreateQp { domain, send_depth: 1, receive_depth: 2, srq: Some(3), card_qp: None },
        Request::DestroyQp { qp },
        Request::Listen { dialect, service, backlog: 1, domain: None },
        Request::Unlisten { listener: 1 },
        connect(Target::Ip("192.0.2.1:7".parse().unwrap()), Some(Duration::from_micros(5))),
        connect(Target::Ip("[fe80::1%3]:7".parse().unwrap()), None),
        connect(Target::Raw(peer().addr), None),
        Request::Accept { request, qp, private: private(), card_qp: None },
        Request::Reject { request, user: true, private: private() },
        Request::Disconnect { qp, abrupt: true },
    ]
}

#[test]
fn requests_come_back_whole_may_grow_and_may_not_shrink() {
    for request in requests() {
        let bytes = encode_request(&request).unwrap();
        let (header, body) = bytes.split_first_chunk().unwrap();
        let Header { op, len } = Header::from_bytes(header).unwrap();
        assert_eq!(len, body.len());
        assert_eq!(decode_request(op, body).as_ref(), Ok(&request));
        assert_eq!(decode_request(op, &[body, b"later fields"].concat()), Ok(request));
        for len in 0..len {
            assert_eq!(decode_request(op, &body[..len]).unwrap_err().code, ErrorCode::Invalid);
        }
    }
    assert_eq!(decode_request(200, &[]).unwrap_err().code, ErrorCode::Unsupported);
}

#[test]
fn a_deregistration_is_forced_only_if_it_says_so() {
    let forced = Request::Deregister { region: 1, force: true };
    let bytes = encode_request(&forced).unwrap();
    assert_eq!(decode_request(70, &bytes[Header::LEN..]), Ok(forced));
    assert_eq!(
        decode_request(70, &[1, 0, 0, 0]),
        Ok(Request::Deregister { region: 1, force: false })
    );
}

#[test]
fn an_abort_begins_with_a_code_that_every_client_knows() {
    let event = Event::Closing(Error::new(ErrorCode::Aborted, "a"));
    let record = encode_event(&event);
    assert_eq!(record[1].to_ne_bytes()[..7], [5, 0, 11, 1, 0, b'a', 12]);
    assert_eq!(Notice::decode(&record), Ok(Notice::Event(event.into())));
}

#[test]
fn replies_and_events_come_back_whole() {
    let error = Error::new(ErrorCode::UnservableMemory, "no");
    let (outcome, phase) = (Outcome::Unreachable, Phase::AwaitingRtu);
    let failure =
        ConnectError { outcome, phase, peer: "p".into(), cause: "c".into(), private: private() };
    for event in [
        Event::Request { listener: 1, request: 2, peer: peer() },
        Event::Established { qp: 1, peer: peer() },
        Event::Failed { qp: 1, error: failure, image: None },
        Event::Disconnected { qp: 1, error: None },
        Event::Disconnected { qp: 1, error: Some(error.clone()) },
        Event::Port { active: true },
        Event::Replied { qp: 1, peer: peer() },
        Event::Draining,
        Event::Closing(error.clone()),
    ] {
        assert_eq!(Notice::decode(&encode_event(&event)), Ok(Notice::Event(event.into())));
    }
    // The longest reply there can be.
    let limits =
        DeviceLimits { firmware: "f".repeat(1024), numa_node: Some(1), ..Default::default() };
    let port = PortInfo {
        device: "d".repeat(1024),
        gids: vec![Gid([1; 16]); 64],
        limits,
        ..Default::default()
    };
    let opened = Opened {
        max_carried: 8192,
        principal: peer().principal,
        port,
        listen: "[::1]:7468".parse().unwrap(),
        path: PathOptions::default(),
        max_message: 1,
        max_send_depth: 2,
        max_receive_depth: 3,
        max_qps: 4,
        max_regions: 5,
        max_inline: 6,
    };
    let replies = [
        Reply::Done,
        Reply::Handle(1),
        Reply::Numbered { handle: 1, number: 2 },
        Reply::Region { region: 1, key: 2 },
        Reply::Opened(opened.into()),
    ];
    for reply in replies.into_iter().map(Ok).chain([Err(error)]) {
        let record = encode_reply(&reply);
        assert!(record.len() <= MAX_NOTICE_WORDS);
        assert_eq!(Notice::decode(&record), Ok(Notice::Reply(reply)));
    }
    let long = encode_reply(&Err(Error::new(ErrorCode::Busy, "€".repeat(9000))));
    assert_eq!(
        Notice::decode(&long),
        Ok(Notice::Reply(Err(Error::new(ErrorCode::Busy, "€".repeat(341)))))
    );
    assert_eq!(Notice::decode(&[0x0009_0001]), Ok(Notice::Unknown));
}

/// Clients in other languages depend on these bytes, which `docs/protocol.md` shows.
#[test]
fn version_1_keeps_its_bytes() {
    let hello = Hello { version: 1, role: Role::Rings, name: "me".into() };
    assert_eq!(hello.to_bytes()[..19], *b"MPXY\x01\0\x01\0\0\0\0\0\0\0\0\0me\0");
    assert_eq!(Hello::from_bytes(&hello.to_bytes()), Ok(hello));

    let request = Request::CreateQp {
        domain: 1,
        send_depth: 64,
        receive_depth: 16,
        srq: None,
        card_qp: None,
    };
    let bytes = hex::encode(encode_request(&request).unwrap());
    assert_eq!(bytes, "054901001000000001000000400000001000000000000000");

    let (op, data) = (Op::Write(Remote { addr: 0x7000, key: 0xabcd }), Data::Inline(b"hi"));
    let post = Post { qp: 2, id: 7, op, data, signaled: true, fence: false, solicited: false };
    let mut record = [!0; MAX_SUBMISSION_WORDS];
    let words = encode_post(&post, &mut record);
    assert_eq!(
        record[..words],
        [0x2_0902_0006, 7, 0x7000, 0xabcd, 2, u64::from_ne_bytes(*b"hi\0\0\0\0\0\0")]
    );

    let done = Completion {
        id: 7,
        value: 0,
        qp: 2,
        len: 2,
        opcode: Opcode::Write,
        status: Status::FLUSHED,
        flags: CompletionFlags::empty(),
    };
    assert_eq!(encode_completion(&done), ([0x2_0101_0004, 7, 0, 0x5_0000_0002, 0], 4));
    for done in [done, Completion { flags: CompletionFlags::all(), ..done }] {
        let (record, len) = encode_completion(&done);
        assert_eq!(Notice::decode(&record[..len]), Ok(Notice::Completion(done)));
    }
}

#[test]
fn a_welcome_comes_back_whole_unless_its_layout_is_impossible() {
    let read = |welcome: &Welcome| {
        let bytes = welcome.to_bytes();
        let (header, body) = bytes.split_first_chunk().unwrap();
        assert_eq!(Welcome::body_len(header), Ok(body.len()));
        Welcome::from_bytes(header, body)
    };
    let mut layout = Layout::new(1 << 20);
    for answer in [Ok(layout), Err(Error::new(ErrorCode::Limit, "too many"))] {
        let welcome = Welcome { version: 1, answer };
        assert_eq!(read(&welcome), Ok(welcome));
    }
    layout.rings[2].offset = u64::MAX - 7;
    assert!(read(&Welcome { version: 1, answer: Ok(layout) }).is_err());
}

fn segments() -> impl Strategy<Value = Vec<Segment>> {
    let segment = (1u32.., any::<u32>(), any::<u64>()).prop_map(|(region, len, offset)| Segment {
        region,
        len,
        offset,
    });
    prop::collection::vec(segment, 0..=MAX_SEGMENTS)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn submissions_and_jobs_come_back_whole(
        (qp, id, addr, key, immediate, a, b) in any::<(u32, u64, u64, u32, [u8; 4], u64, u64)>(),
        [signaled, fence, solicited] in any::<[bool; 3]>(),
        segments in segments(),
        len in 0..=MAX_CARRIED,
    ) {
        let bytes: Vec<u8> = (0..len).map(|at| (at % 251) as u8).collect();
        let (remote, mut record, mut scratch) = (Remote { addr, key }, [0; MAX_SUBMISSION_WORDS], Scratch::default());
        let atomics = [Atomic::FetchAdd(a), Atomic::CompareSwap { expected: a, new: b }];
        let mut shapes = vec![(Op::Read(remote), Data::Segments(&segments))];
        shapes.extend(atomics.map(|atomic| (Op::Atomic(remote, atomic), Data::Segments(&segments))));
        for op in [Op::Send, Op::SendImm(immediate), Op::Write(remote), Op::WriteImm(remote, immediate)] {
            shapes.extend([(op, Data::Inline(&bytes)), (op, Data::Segments(&segments))]);
        }
        for (op, data) in shapes {
            let post = Post { qp, id, op, data, signaled, fence, solicited };
            let words = encode_post(&post, &mut record);
            prop_assert_eq!(record_words(record[0]), words);
            prop_assert_eq!(Submission::decode(&record[..words], &mut scratch), Ok(Submission::Post(post)));
        }
        for queue in [ReceiveQueue::Qp(qp), ReceiveQueue::Shared(qp)] {
            let receive = Receive { queue, id, segments: &segments };
            let words = encode_receive(&receive, &mut record);
            prop_assert_eq!(Submission::decode(&record[..words], &mut scratch), Ok(Submission::Receive(receive)));
        }
        let peer = crate::QpAddr { lid: a as u16, gid: Gid((u128::from(a) << 64 | u128::from(b)).to_be_bytes()), qpn: key };
        let (immediate, short) = (fence.then_some(immediate), &bytes[..bytes.len().min(MAX_DATAGRAM)]);
        let datagram = Datagram { qp, peer, qkey: b as u32, immediate, solicited, bytes: short };
        let words = encode_datagram(&datagram, &mut record);
        prop_assert_eq!(Submission::decode(&record[..words], &mut scratch), Ok(Submission::Datagram(datagram)));
        prop_assert_eq!(Notice::decode(&record[..words]), Ok(Notice::Datagram(datagram)));
        let (opcode, status, flags) = (Opcode::Receive, Status::SUCCESS, CompletionFlags::from_bits_truncate(a as u8));
        let completion = Completion { id, value: b, qp, len: bytes.len() as u32, opcode, status, flags };
        let mut notice = [0; MAX_NOTICE_WORDS];
        let (words, room) = encode_delivery(&completion, addr, &mut notice);
        room.copy_from_slice(&bytes);
        prop_assert_eq!(Notice::decode(&notice[..words]), Ok(Notice::Delivery { completion, window: addr, bytes: &bytes }));
        let kinds = [CopyKind::Fetch, CopyKind::Place, CopyKind::PlaceLast];
        for kind in kinds.into_iter().chain(atomics.map(CopyKind::Atomic)) {
            let job = CopyJob { kind, window: addr, staging: id, len: key };
            prop_assert_eq!(decode_job(&encode_job(&job)), Some(job));
        }
    }

    #[test]
    fn what_is_read_from_garbage_keeps_to_the_models_limits(
        kind in 0u64..12,
        flags in 0u64..17,
        rest in prop::collection::vec(prop_oneof![0u64..300, any::<u64>()], 0..40),
    ) {
        let record = [&[kind << 16 | flags << 24], &rest[..]].concat();
        if let Ok(Submission::Post(post)) = Submission::decode(&record, &mut Scratch::default()) {
            match post.data {
                Data::Inline(bytes) => prop_assert!(bytes.len() <= MAX_CARRIED && post.op.opcode() != Opcode::Read),
                Data::Segments(list) => prop_assert!(list.len() <= MAX_SEGMENTS),
            }
        }
    }
}
