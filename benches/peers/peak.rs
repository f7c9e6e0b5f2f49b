//! Prints the most multiply-adds a second that this core can do at an instruction level: first in
//! `f32`, then exactly on bytes. Prints nothing for a level that it does not know.
//!
//! Built on its own, with `rustc -O --edition 2024`. The level must be one that the CPU has.

#[cfg(target_arch = "x86_64")]
fn main() {
    use std::time::Instant;

    const TURNS: u64 = 300_000;
    const TRIES: usize = 25;
    /// Independent sums, enough to hide any of these instructions' latency.
    const CHAINS: u64 = 12;

    /// The best rate of a step that does `$lanes` multiply-adds into register `\n`.
    macro_rules! peak {
        ($lanes:literal, $($step:literal),+) => {{
            let rate = |_| {
                let start = Instant::now();
                // SAFETY: it touches only registers, all declared, and the CPU has this level.
                unsafe {
                    std::arch::asm!(
                        "vzeroall",
                        "2:",
                        ".irp n,0,1,2,3,4,5,6,7,8,9,10,11",
                        $($step,)+
                        ".endr",
                        "dec rcx",
                        "jnz 2b",
                        "vzeroupper",
                        inout("rcx") TURNS => _,
                        clobber_abi("C"),
                        options(nomem, nostack, raw),
                    );
                }
                (TURNS * CHAINS * $lanes) as f64 / start.elapsed().as_secs_f64()
            };
            (0..TRIES).map(rate).fold(0.0, f64::max)
        }};
    }

    let level = std::env::args().nth(1).unwrap_or_default();
    // Without VNNI the exact way is to widen to 16 bits: `vpmaddubsw` saturates.
    let bytes = match level.as_str() {
        "avx2" => peak!(16, "vpmaddwd ymm13, ymm14, ymm15", r"vpaddd ymm\n, ymm\n, ymm13"),
        "avx-vnni" => peak!(32, r"{vex} vpdpbusd ymm\n, ymm14, ymm15"),
        "avx512" => peak!(32, "vpmaddwd zmm13, zmm14, zmm15", r"vpaddd zmm\n, zmm\n, zmm13"),
        "avx512-vnni" => peak!(64, r"vpdpbusd zmm\n, zmm14, zmm15"),
        _ => return,
    };
    let floats = match level.starts_with("avx512") {
        true => peak!(16, r"vfmadd231ps zmm\n, zmm14, zmm15"),
        false => peak!(8, r"vfmadd231ps ymm\n, ymm14, ymm15"),
    };
    println!("{floats} {bytes}");
}

#[cfg(not(target_arch = "x86_64"))]
fn main() {}
