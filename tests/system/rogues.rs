//! A client that misbehaves harms only itself. Each shares its worker with a bystander.

use std::ffi::c_void;
use std::fs;
use std::time::Duration;

use mix_client::{
    Access, Client, ConnectOptions, Connection, ConnectionOptions, Landing, ListenOptions,
    MemoryKind, Region, Remote, Work,
};
use nix::sys::signal::{Signal, raise};

use crate::harness::{
    Bystander, Daemon, Process, patience, pattern, respawn, role, skip, wait_until,
};

const SIZE: usize = 1 << 20;
const REQUESTS: u64 = 32;
const NO_USERFAULTFD: &str = "no userfaultfd";

/// The rogue's side, once it is connected.
struct Rogue {
    region: Region,
    connection: Connection,
}

impl Rogue {
    /// The whole pages of its region.
    fn pages(&self) -> (*mut c_void, usize) {
        ((self.region.remote(0).addr as usize).next_multiple_of(4096) as *mut c_void, SIZE - 4096)
    }
}

fn play(memory: MemoryKind, mischief: fn(&Rogue)) -> ! {
    let domain = Client::open().unwrap().domain(Landing::Staged).unwrap();
    let region = domain.region(SIZE, memory, Access::REMOTE_WRITE | Access::REMOTE_READ).unwrap();
    let connection = domain.connection(&ConnectionOptions::default()).unwrap();
    for id in 0..REQUESTS {
        connection.receive(id, ()).unwrap();
    }
    let listener = domain.listen(9, &ListenOptions::default()).unwrap();
    println!("listening");
    let Remote { addr, key } = region.remote(0);
    let private = [&addr.to_le_bytes()[..], &key.to_le_bytes()].concat();
    listener.wait(None).unwrap().accept(&connection, &private).unwrap();
    let rogue = Rogue { region, connection };
    // Its input closes once the peer has seen the connection established.
    std::io::stdin().read_line(&mut String::new()).unwrap();
    mischief(&rogue);
    println!("mischief done");
    loop {
        std::thread::park();
    }
}

/// Lets a child process do `mischief` to itself, and then writes to it and reads from it.
fn only_harms_itself(mischief: fn(&Rogue)) {
    match role().as_deref() {
        Some("shared") => play(MemoryKind::Shared, mischief),
        Some(_) => play(MemoryKind::Ordinary, mischief),
        None => {}
    }
    let [near, far] = [(); 2].map(|()| Daemon::builder().set("workers", 1).start());
    let bystander = Bystander::start(&near, &far, 1, "ordinary");
    for memory in ["shared", "ordinary"] {
        let mut rogue =
            Process::spawn_with(respawn(memory).env("MPXYD_SOCKET", far.socket()), None, None);
        rogue.wait_for_text("listening");
        let domain = near.attach().unwrap().domain(Landing::Staged).unwrap();
        let ours = domain.region(SIZE, MemoryKind::Shared, Access::empty()).unwrap();
        let connection = domain.connection(&ConnectionOptions::default()).unwrap();
        let options = ConnectOptions::default().timeout(patience());
        let private = connection.connect(far.listen(), 9, &options).unwrap().private;
        let addr = u64::from_le_bytes(private[..8].try_into().unwrap());
        let theirs = Remote { addr, key: u32::from_le_bytes(private[8..12].try_into().unwrap()) };
        drop(rogue.take_stdin());
        wait_until("the mischief", || !rogue.is_running() || rogue.stdout().contains("mischief"));
        if rogue.stdout().contains(NO_USERFAULTFD) {
            return skip("the kernel does not allow userfaultfd");
        }
        assert!(rogue.stdout().contains("mischief"), "the rogue ended too early");

        let post = |id: &u64| {
            let work = match id % 4 {
                3 => Work::read(ours.slice(0..SIZE), theirs),
                _ => Work::write_imm(ours.slice(0..SIZE), theirs, 0),
            };
            connection.post(work.id(*id)).is_ok()
        };
        let accepted: Vec<_> = (0..REQUESTS).take_while(post).collect();
        for _ in 0..5 {
            bystander.advance();
        }
        near.transfer(&far, 2, &["--memory", "ordinary"], 3 << 20);

        rogue.kill();
        let mut ended = Vec::new();
        let end = loop {
            match connection.wait(patience()) {
                Ok(completion) => ended.push(completion.id),
                Err(end) => break end,
            }
        };
        assert_ne!(end.kind(), mix_client::ErrorKind::TimedOut);
        assert_eq!(ended, accepted, "each request ends once, in order");
        far.wait_for_clients(1);
    }
    bystander.finish();
}

#[test]
fn a_client_that_never_takes_its_completions() {
    only_harms_itself(|rogue| {
        // The peer has no receive for these either.
        while rogue.connection.post(Work::send(rogue.region.slice(0..SIZE))).is_ok() {}
    });
}

#[test]
fn a_client_that_is_stopped() {
    only_harms_itself(|_| {
        println!("mischief comes");
        raise(Signal::SIGSTOP).unwrap();
    });
}

#[test]
fn a_client_that_unmaps_its_memory() {
    only_harms_itself(|rogue| {
        let (start, len) = rogue.pages();
        // SAFETY: none. This process exists to break the library's rules, and may crash.
        assert_eq!(unsafe { libc::munmap(start, len) }, 0);
    });
}

#[test]
fn a_client_that_tries_to_shrink_what_it_shares() {
    only_harms_itself(|rogue| {
        for entry in fs::read_dir("/proc/self/map_files").into_iter().flatten().flatten() {
            let name = fs::read_link(entry.path()).unwrap_or_default();
            if name.to_string_lossy().starts_with("/memfd:")
                && let Ok(file) = fs::File::options().write(true).open(entry.path())
            {
                assert!(file.set_len(0).is_err(), "{name:?} is not sealed");
            }
        }
        let (start, len) = rogue.pages();
        // SAFETY: the pages are the region's, whose contents may change at any time. Shared ones
        // are punched out of their file; private ones refuse.
        unsafe { libc::madvise(start, len, libc::MADV_REMOVE) };
    });
}

#[test]
fn a_client_whose_page_faults_never_finish() {
    const USER_MODE_ONLY: i32 = 1;
    const UFFDIO_API: libc::Ioctl = 0xc018_aa3f_u32 as libc::Ioctl;
    const UFFDIO_REGISTER: libc::Ioctl = 0xc020_aa00_u32 as libc::Ioctl;
    only_harms_itself(|rogue| {
        let (start, len) = rogue.pages();
        let (mut api, mut missing_pages) = ([0xaa_u64, 0, 0], [start as u64, len as u64, 1, 0]);
        // SAFETY: the arrays have the layouts of `uffdio_api` and `uffdio_register`, and the pages
        // are the region's, whose contents may change at any time.
        unsafe {
            let faults = libc::syscall(libc::SYS_userfaultfd, USER_MODE_ONLY) as i32;
            if faults < 0 {
                return println!("{NO_USERFAULTFD}");
            }
            assert_eq!(libc::ioctl(faults, UFFDIO_API, api.as_mut_ptr()), 0);
            assert_eq!(libc::ioctl(faults, UFFDIO_REGISTER, missing_pages.as_mut_ptr()), 0);
            assert_eq!(libc::madvise(start, len, libc::MADV_DONTNEED), 0);
        }
    });
}

#[test]
fn a_client_that_scribbles_on_its_rings() {
    only_harms_itself(|_| {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let shared =
            maps.lines().filter(|line| line.contains(" rw-s ") && line.contains("/memfd:"));
        let ranges: Vec<_> = shared
            .map(|line| line.split(['-', ' ']).map(|hex| usize::from_str_radix(hex, 16)))
            .map(|mut ends| (ends.next().unwrap().unwrap(), ends.next().unwrap().unwrap()))
            .collect();
        assert!(!ranges.is_empty());
        println!("mischief comes");
        for seed in 0..50 {
            for &(start, end) in &ranges {
                let noise = pattern(seed, (end - start).min(2 << 20));
                // SAFETY: the range is mapped and writable. What the library makes of it is this
                // process's own trouble.
                unsafe { std::ptr::copy(noise.as_ptr(), start as *mut u8, noise.len()) };
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    });
}
