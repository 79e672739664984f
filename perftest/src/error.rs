//! Why a run ended early, as one line and an exit status.

use std::fmt;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The kinds of failure. Each one's number is the exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// A device, file or other resource of this machine is missing or failed.
    System = 1,
    /// A flag or a setting is wrong.
    Usage = 2,
    /// The sides did not find each other, or do not agree.
    Setup = 3,
    /// A peer died or a transfer failed.
    Peer = 4,
    /// Data arrived wrong.
    Corrupt = 5,
    /// Ctrl-C.
    Interrupted = 130,
}

/// Boxed, so that a `Result` costs the measuring loops one register.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error(Box<(Kind, String)>);

impl Kind {
    #[cold]
    pub fn because(self, cause: impl fmt::Display) -> Error {
        Error(Box::new((self, cause.to_string())))
    }
}

impl Error {
    pub fn kind(&self) -> Kind {
        self.0.0
    }

    /// The same failure, saying where it happened.
    pub fn within(&self, place: impl fmt::Display) -> Self {
        self.kind().because(format_args!("{place}: {}", self.0.1))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.0.1))
    }
}

/// `text` with its control characters escaped, so that it is one line and cannot drive a terminal.
pub fn printable(text: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.chars().map(escape).collect()
}

impl From<uct_ib_ud::Error> for Error {
    fn from(error: uct_ib_ud::Error) -> Self {
        use uct_ib_ud::Error::{Malformed, Setting, Unreachable};
        match error {
            Setting(_) => Kind::Usage.because(error),
            Unreachable(_) | Malformed { .. } => Kind::Setup.because(error),
            _ => Kind::System.because(error),
        }
    }
}

impl From<uct_ib_ud::SendError> for Error {
    #[cold]
    fn from(error: uct_ib_ud::SendError) -> Self {
        use uct_ib_ud::SendError::{TooLarge, Unsupported};
        let kind =
            if matches!(error, TooLarge { .. } | Unsupported) { Kind::Usage } else { Kind::Peer };
        kind.because(format_args!("cannot send: {error}"))
    }
}

/// Adds what was being done to a foreign error.
pub trait Context<T> {
    fn context(self, kind: Kind, doing: impl fmt::Display) -> Result<T>;
}

impl<T, E: fmt::Display> Context<T> for Result<T, E> {
    fn context(self, kind: Kind, doing: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| kind.because(format_args!("{doing}: {cause}")))
    }
}
