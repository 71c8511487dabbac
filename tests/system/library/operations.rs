//! Pairing by number, datagrams, immediates, and what a connection knows of its peer.

use std::time::Duration;

use super::*;

/// Two daemons that share a port, as those of a cluster do, since a GID names none.
pub(super) fn cluster() -> (Daemon, Daemon) {
    let near = Daemon::start();
    if crate::harness::fabric() != "tcp" || !near.listen().ip().is_loopback() {
        return (near, Daemon::start());
    }
    let far =
        Daemon::builder().set("listen", format!("127.0.0.2:{}", near.listen().port())).start();
    (near, far)
}

fn pair(near: &Domain, far: &Domain) -> [Connection; 2] {
    let [one, other] = [near, far].map(|domain| domain.connection(&Default::default()).unwrap());
    one.pair(other.address().unwrap()).unwrap();
    other.pair(one.address().unwrap()).unwrap();
    [one, other]
}

#[test]
fn connections_pair_by_number_with_each_other_and_with_themselves() {
    let daemons = cluster();
    let (near, far) = (domain(&daemons.0, Landing::Staged), domain(&daemons.1, Landing::Staged));
    let ([one, other], own) = (pair(&near, &far), near.connection(&Default::default()).unwrap());
    own.pair(own.address().unwrap()).unwrap();
    for (from, to, domain) in [(&one, &other, &far), (&other, &one, &near), (&own, &own, &near)] {
        to.receive(1, domain.buffer(8, MemoryKind::Ordinary).unwrap()).unwrap();
        from.post(Work::send(b"paired").unsignaled()).unwrap();
        assert_eq!(to.wait(patience()).unwrap().ok().unwrap().data(), b"paired");
    }
    assert_eq!(one.pair(own.address().unwrap()).unwrap_err().kind(), ErrorKind::Invalid);
    one.disconnect().unwrap();
    assert_eq!(other.wait(patience()).unwrap_err().kind(), ErrorKind::Disconnected);
}

#[test]
fn a_send_gives_up_on_a_receive_when_it_is_told_to() {
    let daemon = Daemon::start();
    let domain = domain(&daemon, Landing::Staged);
    let own = domain.connection(&Default::default()).unwrap();
    let peer = own.address().unwrap();
    own.pair_with(&QpAttributes { peer, rnr_retry: 0, ..Default::default() }).unwrap();
    assert_eq!(finish(&own, Work::send(b"?")).status, Status::RNR_RETRIES_EXCEEDED);
}

#[test]
fn immediates_solicited_flags_and_sixteen_parts_arrive() {
    let (near, far) = Daemon::pair();
    for (landing, kind) in TARGETS {
        let (near, far) = (domain(&near, landing), domain(&far, landing));
        let (active, passive) = connect(&near, &far);
        // Within a ring's entry, carried in the rings, and by copy jobs.
        for (part, solicited) in [(1, true), (500, false), (4096, false), (9000, true)] {
            let bytes: Vec<u8> = (0..16 * part).map(|at| (at % 251) as u8).collect();
            let mut parts = near.buffer(bytes.len(), kind).unwrap();
            parts.copy_from_slice(&bytes);
            let work = Work::send_imm(parts.into_chunks(part), 0x0102_0304);
            passive.receive(0, far.buffer(bytes.len(), kind).unwrap()).unwrap();
            finish(&active, if solicited { work.solicited() } else { work }).ok().unwrap();
            let done = passive.wait(patience()).unwrap().ok().unwrap();
            assert_eq!((done.immediate(), done.is_solicited()), (Some(0x0102_0304), solicited));
            assert!(done.data() == bytes, "{landing:?} {kind:?} {part}");
        }
    }
}

/// A small message is stored by whoever reads its completion, which the receiver here does last.
#[test]
fn a_write_stays_on_top_of_an_earlier_message_that_nobody_has_looked_at() {
    const LEN: usize = 4000;
    let (near, far) = Daemon::pair();
    let (near, far) = (domain(&near, Landing::Staged), domain(&far, Landing::Staged));
    let (active, passive) = connect(&near, &far);
    let source = near.region(2 * LEN, MemoryKind::Ordinary, Access::empty()).unwrap();
    source.write(0, &[[1; LEN], [2; LEN]].concat());
    for (count, run) in [(1, 1), (30, 1), (10, 10), (60, 60)] {
        let target = far.region(count * LEN, MemoryKind::Ordinary, Access::REMOTE_WRITE).unwrap();
        for at in (0..count * LEN).step_by(LEN) {
            passive.receive(0, target.slice(at..at + LEN)).unwrap();
        }
        let mut batch = active.batch();
        for first in (0..count).step_by(run) {
            for _ in 0..run {
                batch.post(Work::send(source.slice(0..LEN)).unsignaled()).unwrap();
            }
            for index in (first..first + run).rev() {
                let to = target.remote(index * LEN);
                batch.post(Work::write(source.slice(LEN..2 * LEN), to).unsignaled()).unwrap();
            }
        }
        drop(batch);
        finish(&active, Work::write((), target.remote(0))).ok().unwrap();
        (0..count).for_each(|_| drop(passive.wait(patience()).unwrap().ok().unwrap()));
        let mut found = vec![0; count * LEN];
        target.read(0, &mut found);
        assert_eq!(found.iter().position(|byte| *byte != 2), None, "{count} in runs of {run}");
    }
}

#[test]
fn an_atomic_stores_its_old_value_in_local_memory() {
    let (near, far) = Daemon::pair();
    for (landing, kind) in TARGETS {
        let (near, far) = (domain(&near, landing), domain(&far, landing));
        let (active, _passive) = connect(&near, &far);
        let counter = far.region(8, kind, Access::REMOTE_ATOMIC).unwrap();
        counter.write(0, &41u64.to_ne_bytes());
        let add = |len| {
            Work::fetch_add(counter.remote(0), 1).old_value_into(near.buffer(len, kind).unwrap())
        };
        assert_eq!(active.post(add(4)).unwrap_err().error.kind(), ErrorKind::Invalid);
        let done = finish(&active, add(8)).ok().unwrap();
        assert_eq!((done.value, &*done.buffer.unwrap()), (41, &41u64.to_ne_bytes()[..]));
    }
}

#[test]
fn a_datagram_needs_a_receive_and_the_right_qkey() {
    let daemons = cluster();
    let (near, far) = (domain(&daemons.0, Landing::Staged), domain(&daemons.1, Landing::Staged));
    let endpoint =
        |domain: &Domain, qkey| domain.datagram_endpoint(qkey, &Default::default()).unwrap();
    let (sender, receiver, witness) = (endpoint(&near, 1), endpoint(&far, 7), endpoint(&far, 7));
    let send = |work: Work<'_>, to: &DatagramEndpoint, qkey| {
        sender.post(work, &Destination { peer: to.address().unwrap(), qkey }).unwrap();
        sender.poll().unwrap().unwrap().ok().unwrap();
    };
    let room = |len, kind| far.buffer(DatagramEndpoint::HEADER + len, kind).unwrap();

    // They travel in order, so the witness shows that the first has come and gone.
    witness.receive(0, room(0, MemoryKind::Shared)).unwrap();
    send(Work::send(b"too early"), &receiver, 7);
    send(Work::send(()), &witness, 7);
    witness.wait(patience()).unwrap().ok().unwrap();

    for (id, len, kind) in [(1, 2, MemoryKind::Shared), (2, 4096, MemoryKind::Ordinary)] {
        receiver.receive(id, room(len, kind)).unwrap();
    }
    send(Work::send(b"wrong key"), &receiver, 8);
    send(Work::send(b"too long"), &receiver, 7);
    send(Work::send_imm(near.register(vec![9; 4096]).unwrap(), 5).solicited(), &receiver, 7);
    let short = receiver.wait(patience()).unwrap();
    assert_eq!((short.id, short.status), (1, Status::LOCAL_LENGTH));
    let done = receiver.wait(patience()).unwrap().ok().unwrap();
    assert_eq!(
        (done.id, done.len, done.immediate(), done.is_solicited()),
        (2, 4136, Some(5), true)
    );
    assert!(done.data() == [9; 4096]);
    let (from, to) = (sender.address().unwrap(), receiver.address().unwrap());
    assert_eq!(done.source, Some(from));
    let header = done.buffer.unwrap();
    assert_eq!(
        (header[0] >> 4, &header[8..24], &header[24..40]),
        (6, &from.gid.0[..], &to.gid.0[..])
    );

    let long = Work::send(near.register(vec![0; 4097]).unwrap());
    let refused = sender.post(long, &Destination { peer: to, qkey: 7 }).unwrap_err();
    assert_eq!(refused.error.kind(), ErrorKind::TooLong);
}

#[test]
fn a_peer_is_known_by_its_user_and_an_abort_is_told_from_an_orderly_end() {
    let daemon = Daemon::start();
    let [near, far] = [(); 2].map(|()| domain(&daemon, Landing::Staged));
    let (active, passive) = connect(&near, &far);
    let peer = active.wait_connected(Duration::ZERO).unwrap().principal.unwrap();
    let user = nix::unistd::User::from_uid(nix::unistd::geteuid()).unwrap();
    assert_eq!(peer.uid, nix::unistd::geteuid().as_raw());
    assert_eq!((peer.user, &*peer.tenant), (user.map(|user| user.name).unwrap_or_default(), ""));
    drop(passive);
    let end = active.wait(patience()).unwrap_err();
    assert_eq!((end.kind(), end.is_abort()), (ErrorKind::Broken, true), "{end}");
}

#[test]
fn a_revoked_region_fails_the_work_that_names_it_and_is_not_touched() {
    let daemon = Daemon::start();
    let [near, far] = [(); 2].map(|()| domain(&daemon, Landing::Staged));
    for kind in [MemoryKind::Ordinary, MemoryKind::Shared] {
        let (active, passive) = connect(&near, &far);
        let landing = far.region(8, kind, Access::empty()).unwrap();
        passive.receive(1, landing.slice(0..8)).unwrap();
        landing.revoke().unwrap();
        assert!(!finish(&active, Work::send(b"too late")).status.is_ok());
        assert_eq!(passive.wait(patience()).unwrap().status, Status::LOCAL_PROTECTION);
        assert_eq!(contents(&landing), [0; 8]);

        // The peer posts no receive, so this one cannot finish.
        let (active, _passive) = connect(&near, &far);
        let source = near.region(4 << 20, kind, Access::empty()).unwrap();
        active.post(Work::send(source.slice(0..source.size()))).unwrap();
        source.revoke().unwrap();
        assert_eq!(active.poll().unwrap().unwrap().status, Status::LOCAL_PROTECTION);
    }
}

/// A name with several addresses.
struct Several(Vec<Target>);

impl ToTarget for Several {
    fn to_target(&self) -> Result<Target> {
        Ok(self.0[0])
    }

    fn to_targets(&self) -> Result<Vec<Target>> {
        Ok(self.0.clone())
    }
}

#[test]
fn of_a_names_addresses_the_one_that_answers_is_used() {
    let (near, far) = Daemon::pair();
    let (client, server) = (domain(&near, Landing::Staged), domain(&far, Landing::Staged));
    let silent = std::net::UdpSocket::bind((crate::harness::ip(), 0)).unwrap();
    let addresses = [silent.local_addr().unwrap(), "[::1]:1".parse().unwrap(), far.listen()];
    let listener = server.listen(7, &ListenOptions::default()).unwrap();
    let [active, passive] =
        [&client, &server].map(|it| it.connection(&Default::default()).unwrap());
    active.receive(1, ()).unwrap();
    active.start_connect(Several(addresses.map(Target::Ip).into()), 7, &patient()).unwrap();
    listener.wait(patience()).unwrap().accept(&passive, &[]).unwrap();
    finish(&passive, Work::send(())).ok().unwrap();
    assert_eq!(active.wait(patience()).unwrap().ok().unwrap().id, 1);
    assert!(listener.poll().unwrap().is_none(), "the search was seen by the program");
}
