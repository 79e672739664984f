//! The parsers of variables and `ucx.conf`.

use uct_ib_ud::Settings;
use uct_ib_ud::config::Sources;

/// Reads `input` as a file and as `NAME=value` lines. What is accepted must be valid, and what is
/// refused must change nothing.
pub fn parse(input: &[u8]) {
    overlay(&Sources::new().contents("ucx.conf", input));

    let text = String::from_utf8_lossy(input);
    let (mut variables, mut settings) = (Sources::new().prefix("APP"), Settings::default());
    for (name, value) in text.lines().filter_map(|line| line.split_once('=')).take(8) {
        variables = variables.variable(name, value);
        let before = settings.clone();
        if settings.set(name, value).is_err() {
            assert_eq!(settings, before);
        }
    }
    settings.validate().unwrap();
    overlay(&variables);
}

fn overlay(sources: &Sources) {
    match Settings::default().overlay(sources) {
        Ok((settings, report)) => {
            settings.validate().unwrap();
            assert!(!format!("{report:?}").is_empty());
        }
        Err(error) => assert!(!error.to_string().is_empty()),
    }
}
