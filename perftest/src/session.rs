//! One rank's part in a list of tests.

use uct_ib_ud::config::{Report, Sources};
use uct_ib_ud::progress::ManualProgress;
use uct_ib_ud::{Dialect, Iface, LinkChoice, Settings};

use crate::bench;
use crate::cli::Cli;
use crate::error::{Kind, Result};
use crate::group::{Group, nap};
use crate::output::Output;
use crate::test::{Background, Test, Transport, spelling};

/// The settings of the environment and `ucx.conf`, under the link that flags name.
pub fn settings(transport: Option<Transport>, device: Option<&str>) -> Result<(Settings, Report)> {
    let (mut settings, report) = Settings::default().overlay(&Sources::process())?;
    match transport {
        Some(Transport::UdVerbs) => settings.link = LinkChoice::Verbs,
        Some(Transport::Udp) => settings.link = LinkChoice::Udp,
        None => {}
    }
    if let Some(device) = device {
        settings.net_devices = vec![device.to_owned()];
    }
    Ok((settings, report))
}

/// Rank 0: hands out `tests`, takes part in each, and prints the results.
pub fn lead(group: &Group, tests: &[Test], output: &mut Output<'_>) -> Result<()> {
    for test in tests {
        group.gather(Some(test.clone()), nap)?;
        let outcome = bench::run(test, group, || open(test, group), Some(output))?;
        output.finish_test(test, outcome)?;
    }
    group.gather(None::<Test>, nap)?;
    output.finish()
}

/// Any other rank: takes part in the tests that rank 0 hands out, if `admit` lets them.
pub fn follow(group: &Group, admit: impl Fn(&mut Test) -> Result<()>) -> Result<()> {
    while let Some(mut test) = group.gather(None::<Test>, nap)?.swap_remove(0) {
        test.check(group.ranks)?;
        admit(&mut test)?;
        bench::run(&test, group, || open(&test, group), None)?;
    }
    Ok(())
}

/// Puts this rank's own `-x` and `-d`, if it has any, in place of rank 0's.
pub fn use_own_link(cli: &Cli, test: &mut Test) {
    if cli.batch.is_none() {
        test.transport = cli.test.transport.or(test.transport);
        test.device = cli.test.device.clone().or(test.device.take());
    }
}

/// Refuses a client's test that goes against the server's flags.
pub fn check_client(cli: &Cli, test: &Test) -> Result<()> {
    let expected = cli.test.pattern.filter(|_| cli.batch.is_none());
    if let Some(expected) = expected.filter(|&expected| expected != test.pattern) {
        let (ours, theirs) = (spelling(expected), spelling(test.pattern));
        return Err(Kind::Setup
            .because(format_args!("started with -t {ours}, but the client asks for {theirs}")));
    }
    let (needed, allowed) = (test.footprint(), cli.setup.max_memory);
    if needed > allowed as u64 {
        return Err(Kind::Setup.because(format_args!(
            "the test needs about {needed} bytes, and --max-memory allows {allowed}"
        )));
    }
    Ok(())
}

fn open(test: &Test, group: &Group) -> Result<Iface> {
    let (mut settings, _) = settings(test.transport, test.device.as_deref())?;
    let is_free = settings.net_devices.is_empty() && settings.udp_address.is_none();
    if group.is_loopback && is_free && !wants_rdma(&settings) {
        settings.link = LinkChoice::Udp;
        settings.net_devices = vec!["lo".into()];
    }
    if test.stock {
        settings.dialect = Dialect::Stock;
    }
    settings.fault_loss = test.loss.unwrap_or(settings.fault_loss);
    settings.fault_duplicate = test.duplicate.unwrap_or(settings.fault_duplicate);
    settings.fault_reorder = test.reorder.unwrap_or(settings.fault_reorder);
    // With one seed, all ranks would lose the same datagrams of their streams.
    settings.fault_seed = settings.fault_seed.wrapping_add(group.rank as u64);
    Ok(match test.background {
        Background::Thread => Iface::open(&settings)?,
        Background::Manual => Iface::open_with(&settings, &ManualProgress)?,
    })
}

/// Whether the library would use an RDMA port, or fail trying.
fn wants_rdma(settings: &Settings) -> bool {
    let has_active_port = || {
        let survey = uct_ib_ud::survey(settings);
        let mut ports = survey.devices.iter().flat_map(|device| &device.ports);
        ports.any(|port| port.state == uct_ib_ud::PortState::Active)
    };
    settings.link == LinkChoice::Verbs || settings.link == LinkChoice::Auto && has_active_port()
}
