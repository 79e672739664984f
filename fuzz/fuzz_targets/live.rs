#![no_main]

#[path = "../../tests/tests/hostile/live/mod.rs"]
mod live;

libfuzzer_sys::fuzz_target!(|input: &[u8]| live::run(input));
