//! Why settings could not be read.

use std::io;
use std::path::PathBuf;

use crate::Origin;

/// Why settings could not be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A value is malformed or out of range.
    #[error("{variable}={:?} ({origin}) is invalid: expected {allowed}", excerpt(.value))]
    Value {
        /// The name, as it was spelt.
        variable: String,
        /// The value that was refused.
        value: String,
        /// Where it was set.
        origin: Origin,
        /// What would have been accepted.
        allowed: String,
    },
    /// The program named a setting that does not exist.
    #[error("{:?} is not a setting; the nearest is {nearest}", excerpt(.name))]
    Unknown {
        /// The name that was given.
        name: String,
        /// The setting with the most similar name.
        nearest: String,
    },
    /// A line of a file is neither a setting, a section nor a comment.
    #[error("{origin}: cannot read {:?}: {why}", excerpt(.text))]
    Line {
        /// The file and line.
        origin: Origin,
        /// What the line says.
        text: String,
        /// What is wrong with it.
        why: &'static str,
    },
    /// A file could not be read.
    #[error("cannot read {}: {cause}", .path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What went wrong.
        cause: io::Error,
    },
}

/// The start of `text`, so that absurd input does not make an absurd message.
pub(crate) fn excerpt(text: &str) -> String {
    const MAX_CHARS: usize = 80;
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}
