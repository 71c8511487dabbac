//! Keys, rights, domains, bounds and deregistration, as an adapter enforces them.

use std::os::fd::AsFd;

use mix_client::raw::{self, SharedPiece};
use mix_shm::{Mapping, Piece, sealed_memfd};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::*;
use crate::harness::fabric;

const SIZE: usize = 8192;

/// Runs `test` with a near domain and a far one, for each kind of target, on two daemons and on one.
fn for_each_target(test: impl Fn(&Domain, &Domain, MemoryKind)) {
    let (near, far) = Daemon::pair();
    for daemon in [&far, &near] {
        for (landing, kind) in TARGETS {
            println!("{landing:?}, {kind:?}, one daemon: {}", daemon.listen() == near.listen());
            test(&domain(&near, landing), &domain(daemon, landing), kind);
        }
    }
}

/// How a write, a read and an atomic of 8 bytes at `remote` end, each on a connection of its own.
fn attempts(near: &Domain, far: &Domain, remote: Remote) -> [Status; 3] {
    let local = near.region(8, MemoryKind::Shared, Access::empty()).unwrap();
    let all = [
        Work::write(&[0xee; 8], remote),
        Work::read(local.slice(0..8), remote),
        Work::fetch_add(remote, 1),
    ];
    all.map(|work| {
        let (connection, _passive) = connect(near, far);
        local.write(0, &[1; 8]);
        let status = finish(&connection, work).status;
        assert!(status.is_ok() || contents(&local) == [1; 8], "a refused read brought data");
        status
    })
}

const REFUSED: [Status; 3] = [Status::REMOTE_ACCESS; 3];

#[test]
fn a_wrong_key_or_range_is_refused() {
    for_each_target(|near, far, kind| {
        let region = far.region(SIZE - 8, kind, Access::all()).unwrap();
        let start = region.remote(0);
        for remote in [
            Remote { key: start.key ^ 0x40, ..start },
            start.plus(SIZE as u64 - 8),
            start.plus(-8i64 as u64),
            Remote { addr: u64::MAX - 7, ..start },
        ] {
            assert_eq!(attempts(near, far, remote), REFUSED, "{remote:x?} of {start:x?}");
        }
        let (connection, _passive) = connect(near, far);
        let straddling = Work::write(&[0xee; 8], region.remote(SIZE - 15));
        assert_eq!(finish(&connection, straddling).status, Status::REMOTE_ACCESS);
        assert_eq!(contents(&region), [0; SIZE - 8]);
        assert_eq!(attempts(near, far, region.remote(SIZE - 16)), [Status::SUCCESS; 3]);
    });
}

#[test]
fn each_right_allows_only_its_own_operation() {
    for_each_target(|near, far, kind| {
        let rights =
            [Access::REMOTE_WRITE, Access::REMOTE_READ, Access::REMOTE_ATOMIC, Access::empty()];
        for (i, right) in rights.into_iter().enumerate() {
            let region = far.region(SIZE, kind, right).unwrap();
            let expected = [0, 1, 2].map(|op| if op == i { Status::SUCCESS } else { REFUSED[op] });
            assert_eq!(attempts(near, far, region.remote(0)), expected, "{right:?}");
            let word = [u64::from_ne_bytes([0xee; 8]), 0, 1, 0][i];
            assert_eq!(contents(&region)[..8], word.to_ne_bytes());
        }
    });
}

#[test]
fn memory_of_another_domain_or_client_is_out_of_reach() {
    for_each_target(|near, far, kind| {
        let stranger =
            Client::open_with(&OpenOptions::default().socket(far.client().socket())).unwrap();
        let landings = if kind == MemoryKind::Shared { &LANDINGS[..] } else { &LANDINGS[..1] };
        for (client, landing) in [far.client(), &stranger].into_iter().zip(landings.iter().cycle())
        {
            let region =
                client.domain(*landing).unwrap().region(SIZE, kind, Access::all()).unwrap();
            assert_eq!(attempts(near, far, region.remote(0)), REFUSED);
            assert_eq!(contents(&region), [0; SIZE]);
        }
        // Nor can it be the local side, not even of a request that is small enough to go inline.
        let target = far.region(SIZE, kind, Access::all()).unwrap();
        let other = near.client().domain(Landing::Staged).unwrap();
        let source = other.region(8, kind, Access::empty()).unwrap();
        let (connection, _passive) = connect(near, far);
        let foreign = connection.post(Work::send(target.slice(0..8))).unwrap_err();
        assert_eq!(foreign.error.kind(), ErrorKind::Invalid);
        let done = finish(&connection, Work::write(source.slice(0..8), target.remote(0)));
        assert_eq!(done.status, Status::LOCAL_PROTECTION);
    });
}

#[test]
fn a_failure_flushes_what_follows_and_ends_the_connection() {
    for_each_target(|near, far, kind| {
        let region = far.region(SIZE, kind, Access::all()).unwrap();
        let (connection, _passive) = connect(near, far);
        connection.post(Work::write(&[1], region.remote(0)).id(1)).unwrap();
        connection.post(Work::fetch_add(region.remote(9), 1).id(2).unsignaled()).unwrap();
        connection.post(Work::write(&[3], region.remote(1)).id(3).unsignaled()).unwrap();
        for expected in
            [(1, Status::SUCCESS), (2, Status::REMOTE_INVALID_REQUEST), (3, Status::FLUSHED)]
        {
            let done = connection.wait(patience()).unwrap();
            assert_eq!((done.id, done.status), expected);
        }
        assert_eq!(connection.wait(patience()).unwrap_err().kind(), ErrorKind::Broken);
        assert_eq!(contents(&region)[..24], [&[1][..], &[0; 23]].concat());
    });
}

#[test]
fn after_deregistration_a_stream_of_writes_touches_nothing() {
    for_each_target(|near, far, kind| {
        let (connection, _passive) = connect(near, far);
        let source = near.region(1 << 20, MemoryKind::Shared, Access::empty()).unwrap();
        source.write(0, &vec![0xee; 1 << 20]);
        let region = far.region(1 << 20, kind, Access::all()).unwrap();
        let write =
            || connection.post(Work::write(source.slice(0..1 << 20), region.remote(0))).unwrap();
        (0..8).for_each(|_| write());
        connection.wait(patience()).unwrap().ok().unwrap();
        region.deregister().unwrap();
        region.write(0, &vec![7; 1 << 20]);
        write();
        let statuses =
            std::iter::from_fn(|| connection.wait(patience()).ok().map(|done| done.status));
        assert_eq!(statuses.filter(|status| *status == Status::REMOTE_ACCESS).count(), 1);
        assert!(contents(&region) == vec![7; 1 << 20], "the memory changed after deregistration");
    });
}

/// Registers all of `memory` through the raw layer.
fn register(
    client: &raw::Client,
    domain: u32,
    memory: &Mapping,
    access: Access,
) -> Result<raw::Registered> {
    let (addr, len) = (memory.at(0, 0), memory.size());
    match memory.pieces() {
        // SAFETY: each caller drops its client before the mapping.
        [] => unsafe { client.register(domain, addr, len as usize, access) },
        pieces => {
            let pieces: Vec<_> = pieces
                .iter()
                .map(|p| SharedPiece { fd: p.fd.as_fd(), offset: p.offset, len: p.len })
                .collect();
            client.register_shared(domain, addr as u64, len, access, &pieces, 0)
        }
    }
}

#[test]
fn an_old_key_fails_when_the_same_address_is_registered_again() {
    let (near, far) = Daemon::pair();
    for (landing, kind) in TARGETS {
        let page = |offset| Piece { fd: sealed_memfd(c"test", 8192).unwrap(), offset, len: 4096 };
        let shared = kind == MemoryKind::Shared;
        let memory = if shared {
            Mapping::shared(vec![page(4096), page(0)])
        } else {
            Mapping::private(8192)
        };
        let memory = memory.unwrap();
        let client = raw::Client::open(&options(&far)).unwrap();
        let (home, queue) =
            (client.create_domain(landing).unwrap(), client.create_queue().unwrap());
        let old = register(&client, home, &memory, Access::all()).unwrap();
        client.deregister(old.region).unwrap();
        assert_eq!(client.deregister(old.region).unwrap_err().kind(), ErrorKind::Invalid);
        let new = register(&client, home, &memory, Access::all()).unwrap();

        let connection = domain(&near, landing).connection(&Default::default()).unwrap();
        let service = new_service();
        client.listen(None, service, &ListenOptions::default(), queue).unwrap();
        connection.start_connect(far.listen(), service, &patient()).unwrap();
        let raw::Item::Event(event) = client.wait(queue, Some(patience())).unwrap() else {
            panic!()
        };
        let raw::Event::Request { request, .. } = *event else { panic!("{event:?}") };
        let [send_queue, receive_queue, event_queue] = [queue; 3];
        let qp = raw::QpOptions { send_queue, receive_queue, event_queue, ..Default::default() };
        client.accept(request, client.create_qp(home, &qp).unwrap(), &[]).unwrap();

        // Across the seam of the two pieces.
        let addr = memory.at(4094, 0) as u64;
        finish(&connection, Work::write(b"new!", Remote { addr, key: new.key })).ok().unwrap();
        let stale = finish(&connection, Work::write(b"old!", Remote { addr, key: old.key }));
        assert_eq!(stale.status, Status::REMOTE_ACCESS);
        let mut seen = [0; 4];
        memory.read(4094, &mut seen);
        assert_eq!(&seen, b"new!");
    }
}

#[test]
fn keys_follow_no_pattern() {
    let daemon = Daemon::start();
    // An adapter chooses its own.
    for landing in &LANDINGS[..if fabric() == "tcp" { 2 } else { 1 }] {
        let domain = domain(&daemon, *landing);
        let key = |_| domain.region(1, MemoryKind::Shared, Access::all()).unwrap().remote(0).key;
        let keys: Vec<u32> = (0..64).map(key).collect();
        let near = keys.windows(2).filter(|pair| pair[0].abs_diff(pair[1]) < 1 << 16).count();
        let varying = keys.iter().fold(0, |bits, key| bits | (key ^ keys[0])).count_ones();
        assert!(near < 4 && varying >= 30, "{landing:?}: {keys:x?}");
    }
}

#[test]
fn memory_that_cannot_be_served_is_refused_with_its_own_error() {
    let daemon = Daemon::start();
    let memory = Mapping::private(4096).unwrap();
    let client = raw::Client::open(&options(&daemon)).unwrap();
    let domain = client.create_domain(Landing::Staged).unwrap();
    let refused = |result: Result<raw::Registered>, text: &str| {
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::UnservableMemory, "{error}");
        assert!(error.to_string().contains(text), "{error}");
    };

    let unsealed = memfd_create(c"test", MFdFlags::MFD_CLOEXEC).unwrap();
    nix::unistd::ftruncate(&unsealed, 4096).unwrap();
    let (device, short) =
        (std::fs::File::open("/dev/zero").unwrap(), sealed_memfd(c"test", 4096).unwrap());
    for (fd, offset, text) in [
        (unsealed.as_fd(), 0, "F_SEAL_SHRINK"),
        (device.as_fd(), 0, "not a memfd"),
        (short.as_fd(), 4096, "past its memfd"),
        (short.as_fd(), 1, "whole pages"),
    ] {
        let pieces = [SharedPiece { fd, offset, len: 4096 }];
        refused(client.register_shared(domain, 4096, 4096, Access::all(), &pieces, 0), text);
    }

    static CONSTANT: [u8; 64] = [1; 64];
    // SAFETY: the first two are refused, and the third is static and only read.
    unsafe {
        refused(client.register(domain, 4096 as *mut u8, 8, Access::empty()), "not mapped");
        let constant = CONSTANT.as_ptr().cast_mut();
        refused(client.register(domain, constant, 64, Access::LOCAL_WRITE), "read-only");
        client.register(domain, constant, 64, Access::REMOTE_READ).unwrap();
    }

    // One of the kernel's clock pages is usually mapped as a device's memory is, with the flag `pf`.
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let lines = maps.lines().rev().skip_while(|line| !line.contains(" pf "));
    let mut starts = lines.filter_map(|line| line.split_once('-'));
    if let Some((start, _)) = starts.next() {
        let page = usize::from_str_radix(start, 16).unwrap() as *mut u8;
        // SAFETY: it stays mapped, and is only to be read.
        refused(unsafe { client.register(domain, page, 8, Access::empty()) }, "a device's");
    }

    let direct = client.create_domain(Landing::Direct).unwrap();
    let error = register(&client, direct, &memory, Access::REMOTE_WRITE).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
}
