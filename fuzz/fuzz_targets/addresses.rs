#![no_main]

#[path = "../../tests/tests/hostile/addresses.rs"]
mod addresses;

libfuzzer_sys::fuzz_target!(|input: &[u8]| addresses::parse(input));
