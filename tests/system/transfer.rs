//! Files cross two daemons intact.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{FromRawFd, OwnedFd};
use std::process::Stdio;
use std::ptr::{null, null_mut};

use crate::harness::{
    Bystander, Daemon, MEMORIES, Process, Scratch, assert_same_file, run, scaled, wait_until,
};

#[test]
fn files_of_every_size_arrive_with_each_memory_on_each_side() {
    let (near, far) = Daemon::pair();
    let folder = Scratch::new();
    let sizes = [0, 1, 257, (128 << 10) + 1, 512 << 10, scaled(5 << 20, 256 << 20) + 3];
    let target = folder.path("target");
    for source in sizes.map(|size| folder.file(&size.to_string(), size)) {
        for (from, to) in MEMORIES.into_iter().flat_map(|from| MEMORIES.map(|to| (from, to))) {
            let receiver = far.recv(1, &["--memory", to], &target);
            run(near.send(&far, 1).args(["--memory", from]).arg(&source)).succeeds();
            assert_same_file(&source, &target);
            receiver.finish().succeeds();
            fs::remove_file(&target).unwrap();
        }
    }
    assert_eq!(folder.names().len(), sizes.len(), "{:?}", folder.names());
    let payload = 4 * sizes.iter().sum::<usize>() as u64;
    assert!(near.counter("bytes_out") >= payload);
    for daemon in [near, far] {
        daemon.wait_for_clients(0);
        assert_eq!(daemon.counter("failed_requests") + daemon.counter("connections_broken"), 0);
    }
}

#[test]
fn shared_memory_lands_directly_and_ordinary_memory_is_staged() {
    let (near, far) = Daemon::pair();
    near.transfer(&far, 1, &["--memory", "shared"], 1 << 20);
    for daemon in [&near, &far] {
        assert_eq!((daemon.counter("bytes_staged"), daemon.counter("ring_entries_out")), (0, 0));
    }
    near.transfer(&far, 1, &["--memory", "ordinary"], 1 << 20);
    for daemon in [&near, &far] {
        assert!(daemon.counter("bytes_staged") >= 1 << 20);
    }
    assert!(far.counter("ring_entries_in") > 0);
}

#[test]
fn both_ends_may_be_behind_one_daemon() {
    let daemon = Daemon::start();
    for memory in MEMORIES {
        daemon.transfer(&daemon, 1, &["--memory", memory], 3 << 20);
    }
}

#[test]
fn pipes_stream_without_waiting_for_their_end() {
    let (near, far) = Daemon::pair();
    for memory in MEMORIES {
        Bystander::start(&near, &far, 1, memory).finish();
    }
}

#[test]
fn the_raw_address_and_the_socket_variable_work_too() {
    let (near, far) = Daemon::pair();
    let folder = Scratch::new();
    let (source, target) = (folder.file("source", 1000), folder.path("target"));
    let status = far.status();
    let port = &status["ports"][0];
    let (address, device) =
        (port["mcm_address"].as_str().unwrap(), port["device"].as_str().unwrap());
    let receiver = far.recv(1, &["--device", device], &target);
    let mut send = crate::harness::mpxyd();
    send.env("MPXYD_SOCKET", near.socket());
    send.args(["send", "--quiet", "--to", address, "--service", "1"]).arg(&source);
    assert_eq!(run(&mut send).succeeds().stderr, "");
    receiver.finish().succeeds();
    assert_same_file(&source, &target);
}

#[test]
fn a_terminal_shows_a_progress_bar() {
    let (near, far) = Daemon::pair();
    let (mut master, mut slave) = (0, 0);
    // SAFETY: both pointers are valid, and the new descriptors are owned by nothing else.
    let (mut screen, terminal) = unsafe {
        assert_eq!(libc::openpty(&mut master, &mut slave, null_mut(), null(), null()), 0);
        (File::from_raw_fd(master), OwnedFd::from_raw_fd(slave))
    };
    nix::fcntl::fcntl(&screen, nix::fcntl::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK)).unwrap();
    let receiver = far.recv(1, &[], "/dev/null".as_ref());
    let send = near.send(&far, 1);
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", r#"exec "$@" - 2>&1"#, "sh"]).arg(send.get_program()).args(send.get_args());
    shell.env("TERM", "xterm").env_remove("NO_COLOR");
    let mut sender = Process::spawn_with(&mut shell, None, Some(Stdio::from(terminal)));
    let (mut input, mut shown) = (sender.take_stdin(), Vec::new());
    wait_until("a progress bar", || {
        input.write_all(&[7; 2048]).unwrap();
        let _ = screen.read_to_end(&mut shown);
        String::from_utf8_lossy(&shown).contains(" KiB, ")
    });
    drop(input);
    sender.finish().succeeds();
    receiver.finish().succeeds();
}
