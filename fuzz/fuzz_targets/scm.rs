//! Arbitrary bytes, in arbitrary pieces, on an SCM socket that we accepted and on one that we dialled.
#![no_main]

use std::time::{Duration, Instant};

use mcm_proto::*;
use mpxy_fuzz::{SERVICE, steps};
use mpxy_sim::world::port_of;

fn offer() -> Offer {
    let qp = port_of(0).route(Dialect::Scm);
    let (features, private) = Default::default();
    let (reads_in, wr_ring, wc_ring) = (Some(4), None, None);
    Offer {
        purpose: Default::default(),
        principal: None,
        kind: Kind::Host,
        rx: qp,
        tx: qp,
        mtu: 5,
        reads_in,
        segment_log2: 0,
        wr_ring,
        wc_ring,
        features,
        private,
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let settings = ServiceSettings { allow_scm: true, ..ServiceSettings::default() };
    let mut now = Instant::now();
    let (address, port, dialect, service) = (settings.listen, PortId(0), Dialect::Scm, SERVICE);
    let owner = |id| Owner { worker: 0, id };
    let mut cm = Service::new(settings, 0);
    cm.set_ports(vec![port_of(0)]);
    cm.handle_command(
        now,
        Command::Listen {
            owner: owner(0),
            port,
            dialect,
            service,
            backlog: 4,
            purpose: Default::default(),
            principal: Default::default(),
        },
    );
    let (target, timeout) = (Target::Ip(address), None);
    cm.handle_command(
        now,
        Command::Connect {
            owner: owner(1),
            port,
            dialect,
            target,
            service,
            offer: offer(),
            timeout,
        },
    );
    let mut streams = [StreamId::FIRST_ACCEPTED; 2];
    for (kind, bytes) in steps(input) {
        while let Some(action) = cm.poll_action() {
            match action {
                Action::Stream(StreamAction::Listen { listener, .. }) => {
                    cm.handle_stream(now, StreamEvent::Listening { listener, result: Ok(()) });
                    cm.handle_stream(
                        now,
                        StreamEvent::Accepted {
                            listener,
                            stream: streams[0],
                            local: address,
                            peer: address,
                        },
                    );
                }
                Action::Stream(StreamAction::Connect { stream, .. }) => {
                    streams[1] = stream;
                    cm.handle_stream(now, StreamEvent::Connected { stream, local: address });
                }
                Action::Notice { notice: Notice::Request { request, .. }, .. } => {
                    cm.handle_command(
                        now,
                        Command::Accept { owner: owner(2), request, offer: offer() },
                    );
                }
                Action::Notice { owner, notice: Notice::Reply { .. } } => {
                    cm.handle_command(now, Command::Ready { owner, mtu: 4 })
                }
                _ => {}
            }
        }
        let stream = streams[usize::from(kind & 1)];
        cm.handle_stream(
            now,
            match bytes {
                [] => StreamEvent::Closed { stream },
                _ => StreamEvent::Data { stream, bytes: bytes.to_vec() },
            },
        );
        now += Duration::from_millis(1 << (kind >> 4));
        cm.handle_timeout(now);
    }
    (0..3).for_each(|id| {
        cm.handle_command(now, Command::Release { owner: owner(id), reason: Default::default() })
    });
    while let Some(due) = cm.poll_deadline() {
        cm.handle_timeout(due);
    }
    assert_eq!(cm.connections(), 0, "a record has leaked");
});
