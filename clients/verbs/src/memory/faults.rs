//! Touching memory that may fault: it has been protected, or its file truncated, or it was
//! registered for writing and is read-only.
//!
//! The accesses are a few instructions of assembly. A handler for `SIGSEGV` and `SIGBUS` turns a
//! fault in those into a failure, and passes any other on. Handlers that the program installs later
//! are kept behind it.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};

use libc::{SA_RESETHAND, SA_SIGINFO, SIG_DFL, SIG_IGN, SIGBUS, SIGSEGV, sighandler_t, siginfo_t};
use mix_client::raw::Atomic;

type Action = libc::sigaction;

// None of them uses the stack, so `mpxy_faulted` can return in its place.
#[cfg(target_arch = "x86_64")]
std::arch::global_asm!(
    ".pushsection .text.mpxy_accesses, \"ax\"",
    ".globl mpxy_copy, mpxy_fetch_add, mpxy_compare_swap, mpxy_faulted",
    ".hidden mpxy_copy, mpxy_fetch_add, mpxy_compare_swap, mpxy_faulted",
    "mpxy_copy:",
    "    lea rcx, [rdx - 1]",
    // AMD's Zen runs `rep movsb` at a seventh of its speed if the target is 1 to 31 bytes further
    // into its page than the source, as `malloc`'s large blocks are than staging.
    "    lea eax, [rdi - 1]",
    "    sub eax, esi",
    "    and eax, 4095",
    "    cmp eax, 31",
    "    jae 3f",
    "2:  cmp rcx, 32",
    "    jb 3f",
    "    movups xmm0, [rsi]",
    "    movups xmm1, [rsi + 16]",
    "    movups [rdi], xmm0",
    "    movups [rdi + 16], xmm1",
    "    add rsi, 32",
    "    add rdi, 32",
    "    sub rcx, 32",
    "    jmp 2b",
    "3:  rep movsb",
    // A store is never seen before those of an earlier string instruction.
    "    mov al, [rsi]",
    "    mov [rdi], al",
    "    mov eax, 1",
    "    ret",
    "mpxy_fetch_add:",
    "    lock xadd [rdi], rdx",
    "    mov [rsi], rdx",
    "    mov eax, 1",
    "    ret",
    "mpxy_compare_swap:",
    "    mov rax, rdx",
    "    lock cmpxchg [rdi], rcx",
    "    mov [rsi], rax",
    "    mov eax, 1",
    "    ret",
    "mpxy_faulted:",
    "    xor eax, eax",
    "    ret",
    ".popsection",
);

#[cfg(target_arch = "aarch64")]
std::arch::global_asm!(
    ".pushsection .text.mpxy_accesses, \"ax\"",
    ".balign 4",
    ".globl mpxy_copy, mpxy_fetch_add, mpxy_compare_swap, mpxy_faulted",
    ".hidden mpxy_copy, mpxy_fetch_add, mpxy_compare_swap, mpxy_faulted",
    "mpxy_copy:",
    "2:  cmp x2, #32",
    "    b.ls 3f",
    "    ldp q0, q1, [x1], #32",
    "    stp q0, q1, [x0], #32",
    "    sub x2, x2, #32",
    "    b 2b",
    "3:  ldrb w3, [x1], #1",
    "    subs x2, x2, #1",
    "    b.eq 4f",
    "    strb w3, [x0], #1",
    "    b 3b",
    "4:  stlrb w3, [x0]",
    "    mov w0, #1",
    "    ret",
    "mpxy_fetch_add:",
    "2:  ldaxr x4, [x0]",
    "    add x5, x4, x2",
    "    stlxr w6, x5, [x0]",
    "    cbnz w6, 2b",
    "    b 5f",
    "mpxy_compare_swap:",
    "2:  ldaxr x4, [x0]",
    "    cmp x4, x2",
    "    b.ne 5f",
    "    stlxr w6, x3, [x0]",
    "    cbnz w6, 2b",
    "5:  str x4, [x1]",
    "    mov w0, #1",
    "    ret",
    "mpxy_faulted:",
    "    mov w0, #0",
    "    ret",
    ".popsection",
);

unsafe extern "C" {
    fn mpxy_copy(to: *mut u8, from: *const u8, len: usize) -> bool;
    fn mpxy_fetch_add(at: *mut u64, old: &mut u64, add: u64) -> bool;
    fn mpxy_compare_swap(at: *mut u64, old: &mut u64, expected: u64, new: u64) -> bool;
    fn mpxy_faulted() -> bool;
}

/// Copies, storing the last byte last. `None` after a fault.
///
/// # Safety
/// Whatever is mapped at `to` may be overwritten.
#[inline]
pub unsafe fn copy(to: *mut u8, from: *const u8, len: usize) -> Option<()> {
    // SAFETY: as the caller promises.
    (len == 0 || unsafe { mpxy_copy(to, from, len) }).then_some(())
}

/// Returns the old value, or `None` after a fault.
///
/// # Safety
/// Whatever is mapped at `at` may be overwritten.
#[inline]
pub unsafe fn atomic(at: *mut u64, operation: Atomic) -> Option<u64> {
    let mut old = 0;
    // SAFETY: as the caller promises.
    let done = unsafe {
        match operation {
            Atomic::FetchAdd(add) => mpxy_fetch_add(at, &mut old, add),
            Atomic::CompareSwap { expected, new } => mpxy_compare_swap(at, &mut old, expected, new),
        }
    };
    done.then_some(old)
}

/// What the program wants done with a signal. Its mask and its other flags are in the kernel.
struct Wish {
    handler: AtomicUsize,
    flags: AtomicI32,
}

/// The flags that we act on in the kernel's place.
const OURS: c_int = SA_SIGINFO | SA_RESETHAND;

static CATCHING: AtomicBool = AtomicBool::new(false);
static WISHES: [Wish; 2] =
    [const { Wish { handler: AtomicUsize::new(SIG_DFL), flags: AtomicI32::new(0) } }; 2];

fn wish(signal: c_int) -> &'static Wish {
    &WISHES[usize::from(signal == SIGBUS)]
}

fn is_caught(signal: c_int) -> bool {
    matches!(signal, SIGSEGV | SIGBUS) && CATCHING.load(Acquire)
}

fn plain(handler: sighandler_t, flags: c_int) -> Action {
    // SAFETY: all zeros is an empty mask and no restorer.
    Action { sa_sigaction: handler, sa_flags: flags, ..unsafe { std::mem::zeroed() } }
}

/// `sigaction`, for a signal that we catch.
fn exchange(signal: c_int, new: Option<Action>) -> Action {
    let (wish, mut old) = (wish(signal), plain(SIG_DFL, 0));
    let (handler, flags) = (wish.handler.load(Relaxed), wish.flags.load(Relaxed));
    let ours = on_fault as *const () as sighandler_t;
    // A program that has got hold of our handler and puts it back keeps its earlier wish.
    if let Some(new) = new.filter(|new| new.sa_sigaction != ours) {
        wish.flags.store(new.sa_flags & OURS, Relaxed);
        wish.handler.store(new.sa_sigaction, Release);
    }
    let installed = new.map(|new| Action {
        sa_sigaction: ours,
        sa_flags: new.sa_flags & !OURS | SA_SIGINFO,
        ..new
    });
    let installed = installed.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: both pointers are valid or null.
    unsafe { sigaction::next(signal, installed, &mut old) };
    Action { sa_sigaction: handler, sa_flags: old.sa_flags & !OURS | flags, ..old }
}

/// Puts our handler in front of the program's.
pub fn catch() {
    for signal in [SIGSEGV, SIGBUS] {
        let mut current = plain(SIG_DFL, 0);
        // SAFETY: it only reads the action.
        unsafe { sigaction::next(signal, std::ptr::null(), &mut current) };
        exchange(signal, Some(current));
    }
    CATCHING.store(true, Release);
}

/// A program's handler may throw or jump out, so this keeps nothing that needs dropping.
unsafe extern "C-unwind" fn on_fault(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    type Handler = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut c_void);
    // SAFETY: the kernel passes these two structures, and a handler of either kind can be called
    // with three arguments.
    unsafe {
        let registers = &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext;
        #[cfg(target_arch = "x86_64")]
        let at = &mut registers.gregs[libc::REG_RIP as usize];
        #[cfg(target_arch = "aarch64")]
        let at = &mut registers.pc;
        let accesses = mpxy_copy as *const () as usize..mpxy_faulted as *const () as usize;
        let was_sent = (*info).si_code <= 0;
        if accesses.contains(&(*at as usize)) && !was_sent {
            *at = accesses.end as _;
            return;
        }
        let wish = wish(signal);
        match wish.handler.load(Acquire) {
            SIG_IGN if was_sent => {}
            SIG_DFL | SIG_IGN => {
                // A fault happens again on return, and the core dump shows its true place.
                sigaction::next(signal, &plain(SIG_DFL, 0), std::ptr::null_mut());
                if was_sent {
                    libc::raise(signal);
                }
            }
            handler => {
                if wish.flags.load(Relaxed) & SA_RESETHAND != 0 {
                    wish.handler.store(SIG_DFL, Relaxed);
                }
                std::mem::transmute::<sighandler_t, Handler>(handler)(signal, info, context);
            }
        }
    }
}

interpose! {
    fn sigaction(signal: c_int, new: *const Action, old: *mut Action) -> c_int {
        if !is_caught(signal) {
            return next(signal, new, old);
        }
        let before = exchange(signal, new.as_ref().copied());
        if !old.is_null() {
            old.write(before);
        }
        0
    }

    fn signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
        if !is_caught(signal) {
            return next(signal, handler);
        }
        exchange(signal, Some(plain(handler, libc::SA_RESTART))).sa_sigaction
    }

    /// What `signal` means in strict ISO C.
    fn __sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
        if !is_caught(signal) {
            return next(signal, handler);
        }
        exchange(signal, Some(plain(handler, SA_RESETHAND | libc::SA_NODEFER))).sa_sigaction
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_copy_is_exact_at_any_distance_in_a_page() {
        let before: Vec<u8> = (0..16_000).map(|at| (at % 251) as u8).collect();
        for to in [0, 1, 16, 31, 32].map(|at| 8192 + at) {
            for len in [1, 32, 33, 34, 65, 4097] {
                let (mut found, mut expected) = (before.clone(), before.clone());
                expected.copy_within(..len, to);
                let start = found.as_mut_ptr();
                // SAFETY: both ranges are inside `found`, and apart.
                assert!(unsafe { super::copy(start.add(to), start, len) }.is_some());
                assert!(found == expected, "{len} bytes to {to}");
            }
        }
    }
}
