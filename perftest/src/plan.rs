//! From flags to the list of tests that they ask for.

use std::path::Path;
use std::time::Duration;

use clap::Parser;

use crate::cli::{Cli, TestFlags};
use crate::error::{Context, Error, Kind, Result};
use crate::test::{Background, Layout, Length, Pattern, Test, Wait};
use crate::units::Sizes;

const SWEEP_TIME: Duration = Duration::from_millis(250);
const MAX_WARM_UP: u64 = 10_000;
const MAX_WARM_UP_TIME: Duration = Duration::from_secs(1);
/// The sizes that run when no test is named.
const TOUR: [usize; 5] = [8, 64, 1 << 10, 64 << 10, 1 << 20];

/// A line of a batch file, after its name.
#[derive(Parser)]
#[command(no_binary_name = true, args_override_self = true, disable_help_flag = true)]
struct Line {
    #[command(flatten)]
    flags: TestFlags,
}

/// The tests to run, each checked for `ranks` ranks.
pub fn tests(cli: &Cli, ranks: usize) -> Result<Vec<Test>> {
    match &cli.batch {
        Some(path) => batch(path, &cli.test, ranks),
        None => expand(&cli.test, None, ranks),
    }
}

fn batch(path: &Path, base: &TestFlags, ranks: usize) -> Result<Vec<Test>> {
    let text = std::fs::read_to_string(path)
        .context(Kind::System, format_args!("cannot read {}", path.display()))?;
    let mut tests = Vec::new();
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
        let mut words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
        let Some(name) = words.next() else { continue };
        let of_line = Line::try_parse_from(words)
            .map_err(Error::from)
            .and_then(|line| expand(&line.flags.over(base), Some(name), ranks));
        let place = format_args!("{}, line {number}", path.display());
        tests.extend(of_line.map_err(|error| error.within(place))?);
    }
    if tests.is_empty() {
        return Err(Kind::Usage.because(format_args!("{} holds no test", path.display())));
    }
    Ok(tests)
}

/// One test for each pattern and size that `flags` cover.
fn expand(flags: &TestFlags, name: Option<&str>, ranks: usize) -> Result<Vec<Test>> {
    let single = |size| vec![size];
    let (sizes, mix_from) = match (flags.sizes.clone(), flags.mix) {
        (Some(Sizes::Range(least, most)), true) => (vec![single(most)], Some(least)),
        (_, true) => return Err(Kind::Usage.because("--mix needs a range, such as -s 1..64k")),
        (Some(Sizes::Range(least, most)), _) => {
            (doublings(least, most).map(single).collect(), None)
        }
        (Some(Sizes::Parts(parts)), _) => (vec![parts], None),
        (None, _) if flags.pattern.is_some() => (vec![single(8)], None),
        (None, _) => {
            let fits = |&size: &usize| !flags.stock || size <= 1 << 10;
            (TOUR.into_iter().filter(fits).map(single).collect(), None)
        }
    };
    let patterns = flags.pattern.map_or(vec![Pattern::AmLat, Pattern::AmBw], |one| vec![one]);
    let is_sweep = patterns.len() * sizes.len() > 1;
    let mut tests = Vec::new();
    for pattern in patterns {
        for parts in &sizes {
            let name = name.map(str::to_owned);
            let test = Test { name, mix_from, ..flags.test(pattern, parts, is_sweep) };
            test.check(ranks)?;
            tests.push(test);
        }
    }
    Ok(tests)
}

fn doublings(least: usize, most: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(least), move |&size| {
        (size < most).then(|| size.saturating_mul(2).min(most))
    })
}

impl TestFlags {
    fn test(&self, pattern: Pattern, parts: &[usize], is_sweep: bool) -> Test {
        let (iterations, time) = match (self.iterations, self.time) {
            (None, time) if pattern == Pattern::Connect => (Some(10_000), time),
            (None, None) if is_sweep => (None, Some(SWEEP_TIME)),
            (None, None) => (Some(1_000_000), None),
            given => given,
        };
        let warm_up = match self.warm_up {
            _ if pattern == Pattern::Connect => Length { iterations: Some(0), time },
            Some(count) => Length { iterations: Some(count), time },
            None => Length {
                iterations: Some(iterations.map_or(MAX_WARM_UP, |all| MAX_WARM_UP.min(all / 10))),
                time: Some(time.map_or(MAX_WARM_UP_TIME, |all| MAX_WARM_UP_TIME.min(all / 10))),
            },
        };
        Test {
            name: None,
            is_in_sweep: is_sweep,
            pattern,
            transport: self.transport,
            device: self.device.clone(),
            layout: self.layout.unwrap_or(Layout::Short),
            size: parts.iter().fold(0, |sum, &part| part.saturating_add(sum)),
            parts: parts.to_vec(),
            mix_from: None,
            header: self.header.unwrap_or(8),
            stride: self.stride.unwrap_or(0),
            length: Length { iterations, time },
            warm_up,
            window: self.window.unwrap_or(127),
            // To ucx_perftest, zero means the default.
            outstanding: self.outstanding.filter(|&count| count > 0),
            eps: self.eps.unwrap_or(1),
            bidirectional: self.bidirectional,
            verify: self.verify,
            pending: self.pending,
            keep: self.keep.unwrap_or(0),
            stock: self.stock,
            background: self.background.unwrap_or(Background::Thread),
            wait: self.wait.unwrap_or(Wait::Poll),
            passive_responder: self.passive_responder,
            gap: self.gap,
            peer_gap: self.peer_gap,
            gap_every: self.gap_every.unwrap_or(if pattern.is_latency() { 1 } else { 1000 }),
            loss: self.loss,
            duplicate: self.duplicate,
            reorder: self.reorder,
        }
    }

    /// These flags, with those of `base` where they say nothing.
    fn over(mut self, base: &Self) -> Self {
        macro_rules! inherit {
            ($($value:ident)*; $($switch:ident)*) => {
                $(self.$value = self.$value.or_else(|| base.$value.to_owned());)*
                $(self.$switch |= base.$switch;)*
            };
        }
        inherit!(
            pattern transport device layout sizes header stride iterations time warm_up window
            outstanding background wait eps keep gap peer_gap gap_every loss duplicate reorder;
            mix passive_responder bidirectional verify pending stock
        );
        self
    }
}
