//! Holding up writers with `SIGSEGV`, where `userfaultfd` cannot.
//!
//! A signal can be delivered long after the move that caused it, so the handler is never removed.
//! It runs a store again if there has been a move since that thread last faulted. If the store
//! faults once more, the fault is the program's own.

use std::ffi::{c_int, c_void};
use std::io;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};

use nix::errno::Errno;

const SEGV_ACCERR: c_int = 2;
const SLOTS: usize = 256;

/// On a page of its own, so that it is never frozen along with the program's data.
#[repr(align(4096))]
struct State {
    /// Odd during a move.
    generation: AtomicU32,
    /// By thread id: the id, and the generation of its last fault. A collision costs a retry.
    retried: [AtomicU64; SLOTS],
    /// Whoever had the signal before.
    previous: AtomicPtr<libc::sigaction>,
}

static STATE: State = State {
    generation: AtomicU32::new(0),
    retried: [const { AtomicU64::new(0) }; SLOTS],
    previous: AtomicPtr::new(null_mut()),
};

pub(super) fn hold_writers() {
    STATE.generation.fetch_add(1, SeqCst);
}

pub(super) fn release_writers() {
    STATE.generation.fetch_add(1, SeqCst);
    super::futex::wake_all(&STATE.generation);
}

/// Puts our handler in front, also if the program has set another since the last move.
pub(super) fn install_handler() -> io::Result<()> {
    let ours = on_fault as *const () as usize;
    // SAFETY: zeroes are a valid `sigaction`, and the handler has the form that its flags state.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        Errno::result(libc::sigaction(libc::SIGSEGV, null_mut(), &mut action))?;
        if action.sa_sigaction == ours {
            return Ok(());
        }
        // Never freed, since a handler may be reading it at any time.
        STATE.previous.store(Box::into_raw(Box::new(action)), SeqCst);
        action.sa_sigaction = ours;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART;
        // Another handler that ran inside ours could fault with the signal blocked.
        libc::sigfillset(&mut action.sa_mask);
        Errno::result(libc::sigaction(libc::SIGSEGV, &action, null_mut()))?;
    }
    Ok(())
}

/// Waits for the move in progress. Returns whether there was any since this thread last asked.
fn move_may_be_the_cause() -> bool {
    let mut generation = STATE.generation.load(SeqCst);
    while generation % 2 == 1 {
        super::futex::wait_while(&STATE.generation, generation);
        generation = STATE.generation.load(SeqCst);
    }
    let thread = nix::unistd::gettid().as_raw() as u64;
    let mark = thread << 32 | u64::from(generation);
    STATE.retried[thread as usize % SLOTS].swap(mark, SeqCst) != mark
}

extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let errno = Errno::last_raw();
    // SAFETY: the kernel passes a valid `siginfo_t`.
    if unsafe { (*info).si_code } == SEGV_ACCERR && move_may_be_the_cause() {
        if Errno::last_raw() != errno {
            Errno::set_raw(errno);
        }
        return;
    }
    // SAFETY: `previous` is set before this handler is, and its flags state its handler's form.
    unsafe {
        let previous = &*STATE.previous.load(SeqCst);
        let handler = previous.sa_sigaction;
        if handler == libc::SIG_DFL || previous.sa_flags & libc::SA_RESETHAND != 0 {
            libc::signal(signal, libc::SIG_DFL);
        }
        // Gives it the mask that the kernel would have.
        let interrupted = &raw const (*context.cast::<libc::ucontext_t>()).uc_sigmask;
        let mut mask = previous.sa_mask;
        if previous.sa_flags & libc::SA_NODEFER == 0 {
            libc::sigaddset(&mut mask, signal);
        }
        (1..=64).filter(|other| libc::sigismember(interrupted, *other) == 1).for_each(|other| {
            libc::sigaddset(&mut mask, other);
        });
        libc::pthread_sigmask(libc::SIG_SETMASK, &mask, null_mut());
        let was_sent = (*info).si_code <= 0;
        match handler {
            libc::SIG_DFL if was_sent => drop(libc::raise(signal)),
            libc::SIG_IGN if was_sent => {}
            // The instruction faults again, and that ends the process.
            libc::SIG_DFL | libc::SIG_IGN => drop(libc::signal(signal, libc::SIG_DFL)),
            _ if previous.sa_flags & libc::SA_SIGINFO != 0 => {
                type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
                std::mem::transmute::<usize, Handler>(handler)(signal, info, context);
            }
            _ => std::mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal),
        }
    }
}
