//! The parsers of variables and `ucx.conf`.

use uct_ib_ud::Settings;
use uct_ib_ud::config::Sources;

/// An unknown name costs a search for the nearest one, which would take most of the time.
const MAX_LINES: usize = 4;

/// Reads `input` as `NAME=value` for the program to set, as variables, or as a file. What is
/// accepted must be valid, and what is refused must change nothing.
///
/// Its first byte chooses. Most choices go to `set`, which reaches the parsers of values without
/// the cost of a report on every setting.
pub fn parse(input: &[u8]) {
    let Some((&choice, input)) = input.split_first() else { return };
    let text = String::from_utf8_lossy(input);
    let mut pairs = text.lines().filter_map(|line| line.split_once('=')).take(MAX_LINES);
    match choice {
        0 => {
            let lines = input.split_inclusive(|byte| b"\r\n".contains(byte)).take(2 * MAX_LINES);
            overlay(&Sources::new().contents("ucx.conf", lines.collect::<Vec<_>>().concat()));
        }
        1 => {
            let add = |sources: Sources, (name, value)| sources.variable(name, value);
            overlay(&pairs.fold(Sources::new().prefix("APP"), add));
        }
        _ => pairs.next().into_iter().for_each(|(name, value)| set(name, value)),
    }
}

fn set(name: &str, value: &str) {
    let mut settings = Settings::default();
    match settings.set(name, value) {
        Ok(()) => settings.validate().unwrap(),
        Err(error) => assert!(settings == Settings::default() && !error.to_string().is_empty()),
    }
}

fn overlay(sources: &Sources) {
    match Settings::default().overlay(sources) {
        Ok((settings, report)) => {
            settings.validate().unwrap();
            assert!(report.warnings.iter().all(|warning| !warning.to_string().contains('\n')));
            // What the report says of a value gives that value again.
            for entry in report.entries.iter().filter(|entry| entry.set_as.is_some()) {
                let mut again = settings.clone();
                again.set(&entry.name, &entry.value).unwrap();
                assert_eq!(again, settings);
            }
        }
        Err(error) => assert!(!error.to_string().is_empty()),
    }
}
