//! Hides instruction sets from whatever the calling thread loads next, by making `cpuid` trap.
//!
//! Built on its own, with `rustc --crate-type cdylib --edition 2024`. For x86-64 Linux.
#![cfg(target_arch = "x86_64")]

use std::arch::x86_64::__cpuid_count;
use std::ffi::{c_int, c_long, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

static KEEPS_AVX512: AtomicBool = AtomicBool::new(false);
static KEEPS_AVX_VNNI: AtomicBool = AtomicBool::new(false);

const SIGSEGV: c_int = 11;
// Places in a `ucontext_t`, counted in 64-bit words.
const RBX: usize = 16;
const RDX: usize = 17;
const RAX: usize = 18;
const RCX: usize = 19;
const RIP: usize = 21;

#[repr(C)]
struct Action {
    handler: extern "C" fn(c_int, *const Cause, *mut u64),
    mask: [u64; 16],
    flags: c_int,
    restorer: usize,
}

/// The start of a `siginfo_t`.
#[repr(C)]
struct Cause {
    signal: c_int,
    error: c_int,
    code: c_int,
}

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
    fn sigaction(signal: c_int, action: *const Action, old: *mut c_void) -> c_int;
}

fn allow_cpuid(allowed: bool) -> bool {
    const ARCH_PRCTL: c_long = 158;
    const ARCH_SET_CPUID: c_long = 0x1012;
    // SAFETY: it takes only numbers.
    unsafe { syscall(ARCH_PRCTL, ARCH_SET_CPUID, c_long::from(allowed)) == 0 }
}

extern "C" fn answer(_: c_int, cause: *const Cause, registers: *mut u64) {
    const SI_KERNEL: c_int = 0x80;
    // SAFETY: the kernel passes both. After a protection fault the instruction is readable.
    let (registers, is_cpuid) = unsafe {
        let registers = std::slice::from_raw_parts_mut(registers, RIP + 1);
        let is_cpuid =
            (*cause).code == SI_KERNEL && *(registers[RIP] as *const [u8; 2]) == [0x0f, 0xa2];
        (registers, is_cpuid)
    };
    if !is_cpuid {
        std::process::abort();
    }
    let leaf = (registers[RAX] as u32, registers[RCX] as u32);
    allow_cpuid(true);
    let mut found = __cpuid_count(leaf.0, leaf.1);
    allow_cpuid(false);
    if leaf == (7, 0) {
        // All of AVX-512 is in these bits, with AMX. Its F, DQ, CD, BW and VL may stay.
        found.ebx &= if KEEPS_AVX512.load(Relaxed) { !0x0c20_0000 } else { !0xdc23_0000 };
        found.ecx &= !0x0000_5842;
        found.edx &= !0x03c0_010c;
    } else if leaf == (7, 1) {
        (found.eax, found.edx) = (found.eax & u32::from(KEEPS_AVX_VNNI.load(Relaxed)) << 4, 0);
    }
    for (place, value) in [(RAX, found.eax), (RBX, found.ebx), (RCX, found.ecx), (RDX, found.edx)] {
        registers[place] = value.into();
    }
    registers[RIP] += 2;
}

/// Leaves AVX2, and what is asked for. Returns false if this CPU or kernel cannot trap `cpuid`.
#[unsafe(no_mangle)]
pub extern "C" fn hide(keeps_avx512: bool, keeps_avx_vnni: bool) -> bool {
    const SA_SIGINFO: c_int = 4;
    KEEPS_AVX512.store(keeps_avx512, Relaxed);
    KEEPS_AVX_VNNI.store(keeps_avx_vnni, Relaxed);
    let action = Action { handler: answer, mask: [0; 16], flags: SA_SIGINFO, restorer: 0 };
    // SAFETY: `Action` is the C library's `struct sigaction`.
    unsafe { sigaction(SIGSEGV, &action, std::ptr::null_mut()) == 0 && allow_cpuid(false) }
}
