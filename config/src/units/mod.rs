//! How values are written, and which are allowed. Words and suffixes are read in any case.

mod list;
mod number;

use std::net::IpAddr;

pub use list::{Names, Ranges};
pub use number::{Count, Hex, Limit, Real, Size, Time};

/// The text form and the range of a value of type `T`.
pub trait Unit<T> {
    /// The value that `text` stands for, whether or not it is in range.
    fn parse(&self, text: &str) -> Option<T>;

    /// Text that [`parse`](Self::parse) turns back into `value`.
    fn show(&self, value: &T) -> String;

    /// What is allowed, in words that can follow "expected".
    fn allowed(&self) -> String;

    /// Whether `value` is in range.
    fn allows(&self, _value: &T) -> bool {
        true
    }

    /// Whether `text` asks for the setting's default.
    fn means_default(&self, _text: &str) -> bool {
        false
    }

    /// The value that `text` asks for, if it is allowed.
    fn read(&self, text: &str, default: T) -> Option<T> {
        let value = if self.means_default(text) { default } else { self.parse(text)? };
        self.allows(&value).then_some(value)
    }
}

/// Yes or no.
#[derive(Clone, Copy, Debug)]
pub struct Flag;

impl Unit<bool> for Flag {
    fn parse(&self, text: &str) -> Option<bool> {
        let yes = is_any(text, &["y", "yes", "on", "true", "1"]);
        (yes || is_any(text, &["n", "no", "off", "false", "0"])).then_some(yes)
    }

    fn show(&self, &value: &bool) -> String {
        if value { "y" } else { "n" }.into()
    }

    fn allowed(&self) -> String {
        "y or n".into()
    }
}

/// One of these words, each standing for a value.
#[derive(Clone, Copy, Debug)]
pub struct Choice<T: 'static>(pub &'static [(&'static str, T)]);

impl<T: Copy + PartialEq> Unit<T> for Choice<T> {
    fn parse(&self, text: &str) -> Option<T> {
        self.0.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|&(_, value)| value)
    }

    fn show(&self, value: &T) -> String {
        self.0.iter().find(|(_, each)| each == value).map_or("", |(word, _)| word).into()
    }

    fn allowed(&self) -> String {
        one_of(self.0)
    }
}

/// An IPv4 or IPv6 address.
#[derive(Clone, Copy, Debug)]
pub struct Ip;

impl Unit<IpAddr> for Ip {
    fn parse(&self, text: &str) -> Option<IpAddr> {
        text.parse().ok()
    }

    fn show(&self, value: &IpAddr) -> String {
        value.to_string()
    }

    fn allowed(&self) -> String {
        "an IPv4 or IPv6 address".into()
    }
}

/// `None` for any of the words, of which the first is shown; else a value of the inner unit.
#[derive(Clone, Copy, Debug)]
pub struct Optional<U>(pub &'static [&'static str], pub U);

impl<T, U: Unit<T>> Unit<Option<T>> for Optional<U> {
    fn parse(&self, text: &str) -> Option<Option<T>> {
        if is_any(text, self.0) { Some(None) } else { self.1.parse(text).map(Some) }
    }

    fn show(&self, value: &Option<T>) -> String {
        value.as_ref().map_or_else(|| self.0[0].into(), |value| self.1.show(value))
    }

    fn allowed(&self) -> String {
        format!("{}, or {}", self.1.allowed(), self.0[0])
    }

    fn allows(&self, value: &Option<T>) -> bool {
        value.as_ref().is_none_or(|value| self.1.allows(value))
    }
}

/// The setting's default for the word; else a value of the inner unit.
#[derive(Clone, Copy, Debug)]
pub struct DefaultFor<U>(pub &'static str, pub U);

impl<T, U: Unit<T>> Unit<T> for DefaultFor<U> {
    fn parse(&self, text: &str) -> Option<T> {
        self.1.parse(text)
    }

    fn show(&self, value: &T) -> String {
        self.1.show(value)
    }

    fn allowed(&self) -> String {
        self.1.allowed()
    }

    fn allows(&self, value: &T) -> bool {
        self.1.allows(value)
    }

    fn means_default(&self, text: &str) -> bool {
        is_any(text, &[self.0])
    }
}

fn is_any(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(text))
}

pub(crate) fn one_of<T>(words: &[(&str, T)]) -> String {
    let words: Vec<_> = words.iter().map(|&(word, _)| word).collect();
    format!("one of {}", words.join(", "))
}
