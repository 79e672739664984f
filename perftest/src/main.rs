//! `ud_perftest`: measures the transport, with the command line of `ucx_perftest`.
//!
//! Rank 0, which is the client, turns its flags into tests (`plan`), hands them to the other
//! ranks over TCP (`meet`, `group`, `session`), and prints (`output`) what all measure (`bench`).

mod bench;
mod cli;
mod error;
mod group;
mod info;
mod meet;
mod output;
mod plan;
mod session;
mod test;
mod units;

use std::io::{self, IsTerminal, Write};
use std::process::{self, ExitCode};
use std::thread;

use clap::Parser;
use rustix::thread::{CpuSet, sched_setaffinity};

use cli::{Cli, Command};
use error::{Context, Error, Kind, Result};
use group::Group;
use meet::Launch;
use output::Output;
use test::Test;

fn main() -> ExitCode {
    let (outcome, quiet) = match Cli::try_parse() {
        Ok(cli) => (run(&cli), cli.output.quiet),
        Err(help) if !help.use_stderr() => help.exit(),
        Err(error) => (Err(error.into()), false),
    };
    outcome.map_or_else(|error| report(&error, quiet).into(), |()| ExitCode::SUCCESS)
}

/// Prints the line for `error`, and returns its exit status.
fn report(error: &Error, quiet: bool) -> u8 {
    if !quiet {
        remark(error);
    }
    error.kind() as u8
}

fn remark(text: impl std::fmt::Display) {
    let erase_bar = if io::stderr().is_terminal() { "\r\x1b[K" } else { "" };
    // One write, so that the lines of several ranks do not mingle.
    let _ = io::stderr().write_all(format!("{erase_bar}ud_perftest: {text}\n").as_bytes());
}

fn run(cli: &Cli) -> Result<()> {
    let quiet = cli.output.quiet;
    let interrupt =
        move || process::exit(report(&Kind::Interrupted.because("interrupted"), quiet).into());
    ctrlc::set_handler(interrupt).context(Kind::System, "cannot handle Ctrl-C")?;
    let (settings, sources) = session::settings(cli.test.transport, cli.test.device.as_deref())?;

    if !quiet {
        sources.warnings.iter().for_each(|warning| remark(format_args!("warning: {warning}")));
    }
    match cli.command {
        Some(Command::Info) => return info::info(&settings, cli.output.json),
        Some(Command::Config) => return info::config(&sources, cli.output.json),
        None => {}
    }
    if let Some(ranks) = cli.setup.local {
        return run_local(cli, ranks.into());
    }
    pin(&cli.setup.cpus)?;
    match (Launch::from_env()?, cli.host.as_deref()) {
        (Some(launch), host) => run_launched(cli, launch, host),
        (None, Some(host)) => {
            let tests = plan::tests(cli, 2)?;
            lead(cli, &tests, || meet::client(host, &cli.setup))
        }
        (None, None) => serve(cli),
    }
}

fn lead(cli: &Cli, tests: &[Test], meet: impl FnOnce() -> Result<Group>) -> Result<()> {
    let mut output = Output::new(cli, tests)?;
    let group = meet()?;
    let outcome = session::lead(&group, tests, &mut output);
    group.finish(outcome)
}

fn serve(cli: &Cli) -> Result<()> {
    let group = meet::server(&cli.setup, |address| {
        let _ = writeln!(io::stdout(), "Waiting for connection on {address}");
    })?;
    let limit = cli.setup.max_time;
    group.limit_time(limit, Kind::Setup.because(format_args!("--max-time of {limit:?} is over")));
    let outcome = session::follow(&group, |test| {
        session::use_own_link(cli, test);
        session::check_client(cli, test)
    });
    group.finish(outcome)
}

fn run_launched(cli: &Cli, launch: Launch, host: Option<&str>) -> Result<()> {
    // Every rank plans, so that none waits for a rank 0 that has refused the flags.
    let tests = plan::tests(cli, launch.ranks)?;
    if launch.rank == 0 {
        return lead(cli, &tests, || launch.join(host, &cli.setup));
    }
    let group = launch.join(host, &cli.setup)?;
    let outcome = session::follow(&group, |test| {
        session::use_own_link(cli, test);
        Ok(())
    });
    group.finish(outcome)
}

fn run_local(cli: &Cli, ranks: usize) -> Result<()> {
    let tests = plan::tests(cli, ranks)?;
    let cpus = &cli.setup.cpus;
    let cpu_of = |rank| cpus.iter().copied().cycle().nth(rank);
    lead(cli, &tests, || {
        let mut groups = meet::local(ranks, &cli.setup)?;
        for group in groups.drain(1..) {
            // A thread starts on the CPUs of its parent.
            pin(cpu_of(group.rank).as_slice())?;
            let follow = move || {
                let outcome = session::follow(&group, |_| Ok(()));
                // Rank 0 hears of a failure, and prints it.
                let _ = group.finish(outcome);
            };
            thread::Builder::new().spawn(follow).context(Kind::System, "cannot start a rank")?;
        }
        pin(cpu_of(0).as_slice())?;
        Ok(groups.remove(0))
    })
}

/// Keeps this thread, and those that it starts, on `cpus` if there are any.
fn pin(cpus: &[usize]) -> Result<()> {
    if cpus.is_empty() {
        return Ok(());
    }
    let mut set = CpuSet::new();
    cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU).for_each(|&cpu| set.set(cpu));
    sched_setaffinity(None, &set).context(Kind::Usage, format_args!("cannot run on CPUs {cpus:?}"))
}
