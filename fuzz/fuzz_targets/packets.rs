#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| uct_ib_ud::fuzzing::packets(input));
