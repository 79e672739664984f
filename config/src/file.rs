//! Reading `ucx.conf`.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use ini::{Ini, ParseOption};

use crate::sources::Assignment;
use crate::{Error, Origin};

/// Several times a file that sets, and explains, every variable of UCX.
const MAX_BYTES: usize = 1 << 20;

/// Keys with which UCX limits the rest of a section to some machines.
const CONDITIONS: [&str; 3] = ["CPU VENDOR", "CPU MODEL", "PRODUCT NAME"];

const EXPECTED: &str = "expected NAME=value, a [section] or a # comment";

enum Line {
    Blank,
    Section,
    Condition,
    Setting { name: String, value: String },
}

/// Reads enough of a file for [`parse`] to accept or refuse it.
pub(crate) fn read(path: &Path) -> io::Result<Vec<u8>> {
    // Opening a pipe would block for as long as nothing writes to it.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The assignments of a file, in order.
pub(crate) fn parse(path: &Path, bytes: &[u8]) -> Result<Vec<Assignment>, Error> {
    if bytes.len() > MAX_BYTES {
        let cause = io::Error::other(format!("it is larger than {} MiB", MAX_BYTES >> 20));
        return Err(Error::File { path: path.into(), cause });
    }
    let path = Arc::<Path>::from(path);
    // Lossy, so that a comment may be in any encoding.
    let text = String::from_utf8_lossy(bytes).replace("\r\n", "\n");
    let mut assignments = Vec::new();
    let mut conditional = false;
    for (text, line) in text.split(['\n', '\r']).zip(1..) {
        let origin = Origin::File { path: path.clone(), line };
        match parse_line(text) {
            Ok(Line::Blank) => {}
            Ok(Line::Section) => conditional = false,
            Ok(Line::Condition) => conditional = true,
            Ok(Line::Setting { name, value }) => {
                assignments.push(Assignment { name, value, origin, conditional });
            }
            Err(why) => return Err(Error::Line { origin, text: text.into(), why }),
        }
    }
    Ok(assignments)
}

/// Lines are parsed singly because the INI parser does not tell where it found a key.
fn parse_line(text: &str) -> Result<Line, &'static str> {
    let text = without_comment(text.trim_start_matches('\u{feff}')).trim();
    if text.is_empty() {
        return Ok(Line::Blank);
    }
    if text.contains(['\0', char::REPLACEMENT_CHARACTER]) {
        return Err("it is not UTF-8 text; save the file as UTF-8");
    }
    // Quotes are left for later: a stray one in another program's value is not our error.
    let options = ParseOption { enabled_quote: false, enabled_escape: false, ..Default::default() };
    let ini = Ini::load_from_str_opt(text, options).map_err(|_| EXPECTED)?;
    let mut pairs = ini.iter().flat_map(|(_, section)| section.iter());
    match (text.starts_with('['), pairs.next()) {
        (true, None) => Ok(Line::Section),
        (false, Some((key, value))) => {
            let key = key.to_ascii_uppercase();
            let name = key.strip_prefix("EXPORT ").unwrap_or(&key).trim_start();
            if CONDITIONS.contains(&name) {
                Ok(Line::Condition)
            } else if name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
                Ok(Line::Setting { name: name.into(), value: value.into() })
            } else {
                Err(EXPECTED)
            }
        }
        _ => Err(EXPECTED),
    }
}

/// The parser's `inline-comment` feature would do this, but for every crate in the program.
fn without_comment(line: &str) -> &str {
    line.match_indices(['#', ';'])
        .map(|(start, _)| &line[..start])
        .find(|before| before.is_empty() || before.ends_with(char::is_whitespace))
        .unwrap_or(line)
}
