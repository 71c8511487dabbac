//! Handshakes, and how their endings reach a client.

use mcm_proto::{ConnectError, Outcome, Phase};
use mix_proto::model::{ErrorCode, Event};
use mix_proto::v5::{event, status};

use super::*;

const CONTEXT: u64 = 0xcc;

fn hello() -> PrivateData {
    b"hello".iter().copied().collect()
}

impl Bench {
    fn cm(&self, op: Op, id: u32, context: u64) -> v5::Cm {
        let (hdr, cm_id, cm_ctx) = (self.header(op, 0), id.into(), context.into());
        v5::Cm { hdr, cm_id, cm_ctx, qp_id: 1.into(), ..Default::default() }
    }

    fn send_cm(&mut self, channel: Channel, cm: &v5::Cm) {
        self.send(channel, &cm.as_bytes()[..self.version.cm_size()]);
    }

    fn connecting() -> (Self, u32) {
        let mut bench = Self::opened(Version::V5, Kind::FullOffload);
        let reply: v5::Cm = bench.call(&bench.cm(Op::CmRequest, 0, CONTEXT));
        (bench, reply.cm_id.get())
    }

    /// A listener that has been told of request 7.
    fn asked(version: Version, kind: Kind) -> (Self, v5::Cm) {
        let mut bench = Self::opened(version, kind);
        let hdr = bench.header(Op::Listen, 0);
        bench.call::<Header>(&v5::Listen { hdr, sid: 9.into(), ..Default::default() });
        bench.ask(7);
        let request = bench.take(Ev);
        (bench, request)
    }

    fn ask(&mut self, request: u32) {
        let peer = peer(Some([3; 256]), hello());
        self.session.event(Event::Request { listener: LISTENER, request, peer });
    }

    fn accept(&mut self, request: &v5::Cm) -> Vec<Seen> {
        let accept = self.cm(Op::CmAccept, request.cm_id.get(), request.cm_ctx.get());
        self.send_cm(Channel::Op, &v5::Cm { sp_ctx: CONTEXT.into(), ..accept });
        self.run()
    }

    fn fail(&mut self, outcome: Outcome) {
        let (phase, peer, cause) = (Phase::AwaitingReply, String::new(), String::new());
        let error = ConnectError { outcome, phase, peer, cause, private: hello() };
        self.session.event(Event::Failed { qp: 1, error, image: None });
    }

    #[track_caller]
    fn expect_event(&mut self, event: u32) {
        let got: v5::CmEvent = self.take(Ev);
        assert_eq!((got.hdr.op, got.cm_ctx.get(), got.event.get()), (23, CONTEXT, event));
    }
}

fn disconnect(qp: u32) -> Seen {
    Seen::Request(Request::Disconnect { qp, abrupt: false })
}

#[test]
fn an_rtu_comes_before_the_disconnect_that_overtook_it() {
    let (mut bench, id) = Bench::connecting();
    bench.wires().ev_unnoticed = true;
    bench.send_cm(Ev, &bench.cm(Op::CmRtu, id, CONTEXT));
    bench.send_cm(Channel::Op, &bench.cm(Op::CmDisconnect, id, CONTEXT));
    assert_eq!(bench.run(), [Seen::Request(Request::Ready { qp: 1 }), disconnect(1)]);
}

#[test]
fn the_accepting_side_disconnects_by_its_context() {
    let (mut bench, request) = Bench::asked(Version::V5, Kind::FullOffload);
    bench.accept(&request);
    bench.send_cm(Channel::Op, &bench.cm(Op::CmDisconnect, 0, CONTEXT + 1));
    bench.send_cm(Channel::Op, &bench.cm(Op::CmDisconnect, 0, CONTEXT));
    assert_eq!(bench.run(), [disconnect(1)]);
}

#[test]
fn every_failure_becomes_an_event_that_the_client_acts_on() {
    use Outcome::*;
    for (outcome, op) in [(PeerRejected, 29), (NonPeerRejected, 18), (Broken, 18)] {
        let (mut bench, _) = Bench::connecting();
        bench.fail(outcome);
        let reject: v5::Cm = bench.take(Ev);
        assert_eq!((reject.hdr.op, reject.cm_ctx.get()), (op, CONTEXT));
        assert_eq!(reject.msg.private(), hello());
        assert_eq!(bench.call::<Header>(&bench.cm(Op::CmRequest, 0, CONTEXT)).status, 0);
    }
    for outcome in [TimedOut, Unreachable] {
        let (mut bench, _) = Bench::connecting();
        bench.fail(outcome);
        bench.expect_event(event::TIMED_OUT);
    }

    let (mut bench, _) = Bench::connecting();
    bench.session.event(Event::Replied { qp: 1, peer: peer(None, hello()) });
    bench.take::<Header>(Ev);
    bench.fail(Broken);
    bench.expect_event(event::DISCONNECTED);

    let (mut bench, request) = Bench::asked(Version::V5, Kind::FullOffload);
    bench.accept(&request);
    bench.fail(NonPeerRejected);
    bench.expect_event(event::TIMED_OUT);
}

#[test]
fn a_failed_accept_is_reported() {
    let (mut bench, request) = Bench::asked(Version::V5, Kind::FullOffload);
    bench.refusal = Some(Error::new(ErrorCode::NoResources, "no queue pair"));
    assert_eq!(bench.accept(&request).len(), 1);
    bench.expect_event(event::TIMED_OUT);
    assert_eq!(bench.accept(&request), []);
    bench.expect_event(event::TIMED_OUT);
}

#[test]
fn a_reject_keeps_its_reason_and_data() {
    for (op, user, private) in [(3, true, hello()), (4, false, PrivateData::new())] {
        let (mut bench, request) = Bench::asked(Version::V5, Kind::FullOffload);
        let mut reject = v5::Cm { hdr: bench.header(Op::CmReject, 0), ..request };
        reject.msg.op = op.into();
        bench.send_cm(Ev, &reject);
        assert_eq!(bench.run(), [Seen::Request(Request::Reject { request: 7, user, private })]);
    }
}

#[test]
fn a_request_that_crosses_listen_free_is_turned_down_unseen() {
    let (mut bench, _) = Bench::asked(Version::V5, Kind::FullOffload);
    bench.send(Channel::Op, &bench.header(Op::ListenFree, 9));
    bench.step();
    bench.ask(8);
    bench.session.reply(Ok(Reply::Done));
    let seen = bench.run();
    assert!(matches!(seen[..], [Seen::Request(Request::Reject { request: 8, user: false, .. })]));
    assert!(bench.is_silent(Ev));
}

#[test]
fn a_context_that_is_used_again_hears_nothing_of_its_old_connection() {
    let (mut bench, _) = Bench::connecting();
    let second = bench.create_qp(1).qp_t.qp_id;
    bench.send_cm(Channel::Op, &v5::Cm { qp_id: second, ..bench.cm(Op::CmRequest, 0, CONTEXT) });
    assert_eq!(bench.run()[1], disconnect(1));
    bench.session.event(Event::Replied { qp: 1, peer: peer(None, hello()) });
    assert!(bench.is_silent(Ev));
}

#[test]
fn a_connect_that_cannot_start_is_refused() {
    let (mut bench, _) = Bench::connecting();
    let mut request = bench.cm(Op::CmRequest, 0, CONTEXT + 1);
    let spare = bench.create_qp(1).qp_t.qp_id.get();
    for (qp, private) in [(1, 0), (9, 0), (spare, 65)] {
        (request.qp_id, request.msg.p_size) = (qp.into(), private.into());
        assert_eq!(bench.call::<Header>(&request).status, status::INVALID);
    }
}

#[test]
fn version_4_is_mss_with_shorter_messages() {
    let (mut bench, request) = Bench::asked(Version::V4, Kind::SameSocket);
    assert_eq!((request.hdr.ver, request.msg.mtu, request.msg.sys_guid), (4, 0, [0; 8]));
    assert!(bench.is_silent(Ev));
    let seen = bench.accept(&request);
    assert!(matches!(seen[..], [Seen::Request(Request::Accept { card_qp: Some(_), .. })]));
    let mr = v5::OldMr { hdr: bench.header(Op::MrCreate, 0), ..Default::default() };
    let reply: v5::OldMr = bench.call(&mr);
    assert_eq!((reply.hdr.status, reply.mr_id.get(), reply.off.get()), (0, 1, 1));
    assert!(bench.is_silent(Channel::Op));
}
