//! Arbitrary plain MIX on the op stream, the ev stream and the post ring, through to the core and
//! the connection service. Nothing may panic or leak.
#![no_main]

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mcm_proto::{Action, PortId, Service, ServiceSettings};
use mix_plain::{Card, Channel, Profile, Session, Transport};
use mix_proto::model::CopyJob;
use mix_proto::v5::MAX_MESSAGE;
use mpxy_fuzz::{small, steps};
use mpxy_sim::fabric::SimFabric;
use mpxy_sim::memory::Bytes;
use mpxy_sim::world::port_of;
use proxy_core::{Identity, Output, Shared, Worker};

struct Script {
    streams: [VecDeque<u8>; 2],
    ring: VecDeque<Vec<u8>>,
    staging: Bytes,
    copies: VecDeque<u64>,
    hung_up: bool,
}

impl Transport for Script {
    type Memory = Bytes;

    fn read(&mut self, channel: Channel, into: &mut [u8]) -> usize {
        std::io::Read::read(&mut self.streams[channel as usize], into).unwrap()
    }
    fn recheck(&mut self, _: Channel) {}
    fn write(&mut self, _: Channel, bytes: &[u8]) -> usize {
        bytes.len().min(100)
    }
    fn hung_up(&self) -> bool {
        self.hung_up
    }
    fn offers_ring(&self) -> bool {
        true
    }
    fn map_ring(&mut self, tail: i64) -> Option<i64> {
        (tail % 4096 == 0).then_some(4096)
    }
    fn take_from_ring(&mut self, into: &mut [u8; MAX_MESSAGE]) -> bool {
        self.ring
            .pop_front()
            .map(|slot| into.iter_mut().zip(slot).for_each(|(to, from)| *to = from))
            .is_some()
    }
    fn staging(&self) -> &Bytes {
        &self.staging
    }
    fn copy(&mut self, token: u64, _: &CopyJob) {
        self.copies.push_back(token);
    }
    fn copied(&mut self) -> Option<(u64, Result<(), i32>)> {
        Some((self.copies.pop_front()?, Ok(())))
    }
    fn copies_in_order(&self) -> bool {
        false
    }
    fn flush(&mut self) {}
    fn rest(&mut self) -> bool {
        false
    }
    fn resume(&mut self) {}
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut now, settings, net) = (Instant::now(), Arc::new(small()), Rc::default());
    let shared = Arc::new(Shared::new(&settings));
    let mut worker =
        Worker::new(now, 0, settings.clone(), shared, Box::new(SimFabric::new(&net, 0)), 0);
    let mut cm = Service::new(ServiceSettings::default(), 0);
    worker.set_ports(vec![port_of(0)]);
    cm.set_key_policy(mcm_proto::KeyPolicy { keyed: false, allow_unauthenticated: true });
    cm.set_ports(vec![port_of(0)]);
    let (streams, ring, copies) = Default::default();
    let script = Script {
        streams,
        ring,
        staging: Bytes::new(settings.staging_size()),
        copies,
        hung_up: false,
    };
    let (profile, card) =
        (Profile { any_device: true, ..Profile::default() }, Card { node: 2, numa_node: 1 });
    let slot = worker.attach(
        now,
        Identity::default(),
        Box::new(Session::new(script, settings, Arc::new(profile), card)),
    );
    for step in steps(input).take(64).map(Some).chain([None]) {
        let Some(script) = worker.link_mut(slot).map(Session::transport_mut) else { break };
        match step {
            Some((kind @ 0..2, bytes)) => script.streams[usize::from(kind)].extend(bytes),
            Some((_, bytes)) => script.ring.push_back(bytes.to_vec()),
            None => script.hung_up = true,
        }
        for _ in 0..8 {
            now += Duration::from_millis(20);
            worker.run(now);
            while let Some(Output::Cm(command)) = worker.poll_output() {
                cm.handle_command(now, command);
            }
            while let Some(action) = cm.poll_action() {
                match action {
                    Action::Notice { owner, notice } => worker.handle_notice(now, owner, notice),
                    Action::Send { dialect, bytes, .. } => {
                        cm.handle_datagram(now, PortId(0), dialect, None, &bytes)
                    }
                    _ => {}
                }
            }
            let mut due = Vec::new();
            net.borrow_mut().steps(now, |step| due.push(step));
            due.into_iter().take(1).for_each(|step| net.borrow_mut().take(step));
        }
    }
    assert_eq!((worker.client_count(), net.borrow().objects(0)), (0, 0), "something has leaked");
});
