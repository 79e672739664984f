#![no_main]

#[path = "../../tests/tests/hostile/settings.rs"]
mod settings;

libfuzzer_sys::fuzz_target!(|input: &[u8]| settings::parse(input));
