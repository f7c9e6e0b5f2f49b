//! The cache, the floating-point mode, and addresses that the compiler leaves alone.

use std::arch::asm;
use std::marker::PhantomData;

/// Defines a request for the cache line at an address. Any address will do: a prefetch never faults.
macro_rules! prefetcher {
    ($(#[$doc:meta])* $name:ident, $x86:ident, $arm:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub(crate) fn $name(address: *const u8) {
            // SAFETY: a prefetch has no effect that the program can see.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::$x86 }>(address.cast());
                #[cfg(target_arch = "aarch64")]
                asm!($arm, in(reg) address.addr(), options(nomem, nostack, preserves_flags));
            }
        }
    };
}

prefetcher!(
    /// Asks for a line in the first-level cache.
    prefetch, _MM_HINT_T0, "prfm pldl1keep, [{0}]"
);
prefetcher!(
    /// Asks for a line in the second-level cache.
    prefetch_far, _MM_HINT_T1, "prfm pldl2keep, [{0}]"
);

/// An address that moves in steps.
///
/// Left to itself, the compiler computes every address of an unrolled loop beforehand and keeps them
/// on the stack, which for a 6x6 tile costs more than the arithmetic.
#[derive(Clone, Copy)]
pub(crate) struct Cursor(*mut u8);

impl Cursor {
    #[inline(always)]
    pub fn new(start: *const u8, offset: usize) -> Self {
        Self(start.cast_mut().wrapping_add(offset))
    }

    /// The address before the step.
    #[inline(always)]
    #[allow(clippy::pointers_in_nomem_asm_block)]
    pub fn step(&mut self, bytes: usize) -> *mut u8 {
        // SAFETY: the assembly is empty.
        unsafe {
            asm!("/* {0} */", inout(reg) self.0, options(pure, nomem, nostack, preserves_flags))
        };
        let next = self.0.wrapping_add(bytes);
        std::mem::replace(&mut self.0, next)
    }
}

/// Treats denormal floats as zero on this thread until dropped.
///
/// Intel cores take a microcode assist of about 150 cycles on each denormal, which would let an input
/// stall a run. Arm cores handle them at full speed, so there it does nothing.
#[derive(Debug)]
pub struct FlushDenormals {
    #[cfg(target_arch = "x86_64")]
    saved: u32,
    thread: PhantomData<*const ()>,
}

#[cfg(target_arch = "x86_64")]
impl FlushDenormals {
    /// Starts flushing.
    #[inline]
    pub fn begin() -> Self {
        const FLUSH_TO_ZERO: u32 = 1 << 15;
        const DENORMALS_ARE_ZERO: u32 = 1 << 6;
        let mut saved = 0u32;
        // SAFETY: stores the four-byte register to a local.
        unsafe { asm!("stmxcsr [{0}]", in(reg) &raw mut saved, options(nostack, preserves_flags)) };
        Self::set(saved | FLUSH_TO_ZERO | DENORMALS_ARE_ZERO);
        Self { saved, thread: PhantomData }
    }

    #[inline]
    fn set(mode: u32) {
        // SAFETY: only the treatment of denormals changes. The compiler may fold constants as if it
        // had not, which at worst keeps a denormal; no address or bound depends on one.
        unsafe { asm!("ldmxcsr [{0}]", in(reg) &raw const mode, options(nostack)) };
    }
}

#[cfg(target_arch = "x86_64")]
impl Drop for FlushDenormals {
    #[inline]
    fn drop(&mut self) {
        Self::set(self.saved);
    }
}

#[cfg(not(target_arch = "x86_64"))]
impl FlushDenormals {
    /// Starts flushing.
    pub fn begin() -> Self {
        Self { thread: PhantomData }
    }
}
