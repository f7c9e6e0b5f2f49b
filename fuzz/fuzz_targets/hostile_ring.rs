#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| burst_tests::fuzz::hostile_ring::check(bytes));
