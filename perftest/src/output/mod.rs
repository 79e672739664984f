//! What rank 0 shows: rows as they come, a progress bar, and a plot at the end.

mod json;
mod plot;
mod row;
mod table;

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::bench::{Distribution, Outcome, Tally};
use crate::cli::{Cli, OutputFlags};
use crate::error::{Context, Kind, Result, printable};
use crate::test::{Pattern, Test};
use row::Row;
use table::Table;

const BAR_STEPS: u64 = 1000;
const SECONDS_BETWEEN_ROWS: f64 = 1.0;

pub struct Output<'a> {
    flags: &'a OutputFlags,
    table: Table,
    is_final_only: bool,
    /// The title of the times in the last header.
    heading: Option<&'static str>,
    /// Where the running test was at its last row, if it has had one.
    last_row: Option<Tally>,
    /// Draws only on a terminal.
    bar: ProgressBar,
    results: Vec<(Test, Outcome)>,
}

/// Prints a line. Unlike `println!`, it does not panic when the pipe is closed.
pub fn print(line: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{line}").context(Kind::System, "cannot write the output")
}

impl<'a> Output<'a> {
    pub fn new(cli: &'a Cli, tests: &[Test]) -> Result<Self> {
        let flags = &cli.output;
        if let Some(path) = &flags.plot {
            // Better to learn now than after the run that it cannot be written.
            let file = std::fs::File::options().append(true).create(true).open(path);
            file.context(Kind::System, format_args!("cannot write {}", path.display()))?;
        }
        let is_sweep = tests.iter().any(|test| test.is_in_sweep);
        let is_watched = !flags.csv && io::stdout().is_terminal();
        let batch = cli.batch.as_ref().and_then(|path| path.file_name());
        let table = Table {
            is_csv: flags.csv,
            // Scripts written for ucx_perftest get exactly its columns.
            has_extras: flags.extra || is_sweep || is_watched || tests.iter().any(is_beyond_ucx),
            has_thousands: flags.thousands,
            percentile: flags.percentile,
            name_column: batch
                .map(|name| name.to_string_lossy().into())
                .or(is_sweep.then(|| "test".into())),
        };
        let style = ProgressStyle::with_template("{msg:14} {bar:50} {percent:>3}%");
        let bar = ProgressBar::new(BAR_STEPS * tests.len() as u64)
            .with_style(style.expect("the template is valid"))
            .with_finish(ProgressFinish::AndClear);
        Ok(Self {
            flags,
            table,
            is_final_only: flags.final_only || flags.json || is_sweep,
            heading: None,
            last_row: None,
            bar,
            results: Vec::new(),
        })
    }

    /// Shows how far rank 0 has come.
    pub fn progress(
        &mut self,
        test: &Test,
        ranks: usize,
        tally: Tally,
        distribution: &dyn Fn() -> Distribution,
    ) -> Result<()> {
        if !self.bar.is_hidden() {
            let by_count =
                test.length.iterations.map_or(0.0, |all| tally.iterations as f64 / all as f64);
            let by_time = test.length.time.map_or(0.0, |all| tally.seconds / all.as_secs_f64());
            let tests_done = self.results.len() as f64 + by_count.max(by_time).min(1.0);
            self.bar.set_message(printable(&test.label()));
            self.bar.set_position((tests_done * BAR_STEPS as f64) as u64);
        }
        // With other senders, rank 0's own figures would mislead.
        let is_whole = ranks == 2 && !test.sends(1, 0, ranks);
        let before = self.last_row.unwrap_or_default();
        if is_whole && !self.is_final_only && tally.seconds - before.seconds >= SECONDS_BETWEEN_ROWS
        {
            let row = Row::new(test, before, tally, &distribution(), self.flags.percentile);
            self.print_row(test, "[thread 0]", &row)?;
            self.last_row = Some(tally);
        }
        Ok(())
    }

    pub fn finish_test(&mut self, test: &Test, outcome: Outcome) -> Result<()> {
        if self.flags.json {
            self.print(json::result(test, &outcome))?;
        } else {
            let (before, rank) = (self.last_row.unwrap_or_default(), self.flags.percentile);
            let mut row = Row::new(test, before, outcome.tally, &outcome.distribution, rank);
            row.resends_and_drops = Some([outcome.count("resends"), outcome.count("drops.")]);
            self.print_row(test, "Final:", &row)?;
            if let Some(lifecycle) = outcome.lifecycle.filter(|_| !self.flags.csv) {
                self.print(format_args!(
                    "{:.0} bytes an endpoint; {:.3} usec to close one; {:.0} usec to open the iface",
                    lifecycle.bytes_per_ep,
                    lifecycle.close_us_per_ep,
                    outcome.open_seconds * 1e6
                ))?;
            }
        }
        self.last_row = None;
        self.results.push((test.clone(), outcome));
        Ok(())
    }

    pub fn finish(&mut self) -> Result<()> {
        self.bar.finish_and_clear();
        let Some(path) = &self.flags.plot else { return Ok(()) };
        let svg = plot::svg(&self.results).context(Kind::System, "cannot draw the plot")?;
        std::fs::write(path, svg)
            .context(Kind::System, format_args!("cannot write {}", path.display()))
    }

    fn print_row(&mut self, test: &Test, stage: &str, row: &Row) -> Result<()> {
        let is_csv = self.table.is_csv;
        let time = if test.pattern.is_latency() { "latency" } else { "overhead" };
        if self.heading.replace(time).is_none_or(|last| last != time && !is_csv) {
            self.print(self.table.header(if self.is_final_only { "Test" } else { "Stage" }, time))?;
        }
        if self.is_final_only || is_csv {
            let label = if test.is_in_sweep { Some(test.label()) } else { test.name.clone() };
            return self.print(self.table.row(&label.unwrap_or_default(), row));
        }
        if let Some(name) = test.name.as_deref().filter(|_| self.last_row.is_none()) {
            self.print(self.table.divider(name))?;
        }
        self.print(self.table.row(stage, row))
    }

    fn print(&self, line: impl Display) -> Result<()> {
        self.bar.suspend(|| print(line))
    }
}

/// Whether `test` is a pattern that `ucx_perftest` lacks, or injects faults.
fn is_beyond_ucx(test: &Test) -> bool {
    matches!(test.pattern, Pattern::Incast | Pattern::Alltoall | Pattern::Connect)
        || test.loss.or(test.duplicate).or(test.reorder).is_some()
}
