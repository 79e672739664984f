//! Lists with commas.

use super::{Unit, is_any};

const MAX_ITEMS: usize = 256;

/// Names such as `mlx5_0:1,eth0`, whose case matters. `all` is the empty list.
#[derive(Clone, Copy, Debug)]
pub struct Names;

impl Unit<Vec<String>> for Names {
    fn parse(&self, text: &str) -> Option<Vec<String>> {
        let names: Vec<_> = items(text).take(MAX_ITEMS + 1).map(String::from).collect();
        Some(if names.iter().any(|name| is_any(name, &["all"])) { Vec::new() } else { names })
    }

    fn show(&self, names: &Vec<String>) -> String {
        if names.is_empty() { "all".into() } else { names.join(",") }
    }

    fn allowed(&self) -> String {
        "names separated by commas, or all".into()
    }

    fn allows(&self, names: &Vec<String>) -> bool {
        // Anything else is another kind of separator, or a pattern, that would match no name.
        let is_plain = |c: char| c.is_alphanumeric() || "_-.:/@+".contains(c);
        let is_name = |name: &String| !name.is_empty() && name.chars().all(is_plain);
        names.len() <= MAX_ITEMS && names.iter().all(is_name)
    }
}

/// At least one small number, written as in `0,4-7`.
#[derive(Clone, Copy, Debug)]
pub struct Ranges {
    /// The greatest number allowed.
    pub max: u8,
}

impl Unit<Vec<u8>> for Ranges {
    fn parse(&self, text: &str) -> Option<Vec<u8>> {
        let mut numbers = Vec::new();
        for item in items(text) {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let (first, last): (u8, u8) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
            if first > last || numbers.len() > MAX_ITEMS {
                return None;
            }
            numbers.extend(first..=last);
        }
        Some(numbers)
    }

    fn show(&self, numbers: &Vec<u8>) -> String {
        numbers.iter().map(u8::to_string).collect::<Vec<_>>().join(",")
    }

    fn allowed(&self) -> String {
        format!("up to {MAX_ITEMS} numbers from 0 to {}, written as in 0,4-7", self.max)
    }

    fn allows(&self, numbers: &Vec<u8>) -> bool {
        (1..=MAX_ITEMS).contains(&numbers.len()) && numbers.iter().all(|&number| number <= self.max)
    }
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}
