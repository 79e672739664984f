//! Runs one test on one rank: connect, warm up, measure, and gather the results.

mod connect;
mod messages;
mod meter;
mod outcome;
mod payload;
mod poller;
mod remote;

use std::time::Instant;

use rustix::thread::{CpuSet, sched_getaffinity};
use serde::Serialize;
use serde::de::DeserializeOwned;
use uct_ib_ud::{Ep, EpAddress, Iface};

pub use meter::{Distribution, Tally};
pub use outcome::Outcome;
pub use payload::mean_size;

use crate::error::{Context, Kind, Result};
use crate::group::{Group, nap};
use crate::output::Output;
use crate::test::{Layout, Length, Pattern, Test};
use connect::Connect;
use messages::Messages;
use meter::Meter;
use outcome::{Counts, Lifecycle, Share};
use payload::{Bcopy, Form, Payload, Short, ShortIov, Zcopy};
use poller::{Poller, Workload};
use remote::{Exposed, Remote};

/// A rank's endpoints.
struct Wiring {
    eps: Vec<Ep>,
    /// Those that it sends on, in an order that visits every peer before any again.
    targets: Vec<Ep>,
}

/// One rank, while it runs one test.
struct Run<'a, 'cli> {
    test: &'a Test,
    group: &'a Group,
    poller: Poller,
    output: Option<&'a mut Output<'cli>>,
    open_seconds: f64,
}

/// Does this rank's part of `test`, on an iface of its own, and shows its progress on `output`.
pub fn run(
    test: &Test,
    group: &Group,
    open: impl FnOnce() -> Result<Iface>,
    output: Option<&mut Output<'_>>,
) -> Result<Outcome> {
    let start = Instant::now();
    let mut iface = open()?;
    iface.enable_progress();
    let open_seconds = start.elapsed().as_secs_f64();
    check_link(test, group, &iface)?;
    let poller = Poller::new(iface, group.alarm(), test.wait, shares_cpu(group)?);
    let mut run = Run { test, group, poller, output, open_seconds };
    match (test.pattern, test.layout) {
        (Pattern::Connect, _) => run.connect(),
        (_, Layout::Short) => run.transfer::<Short>(),
        (_, Layout::Shortiov) => run.messages::<ShortIov>(),
        (_, Layout::Bcopy) => run.transfer::<Bcopy>(),
        (_, Layout::Zcopy) => run.transfer::<Zcopy>(),
    }
}

/// Whether another rank may need a CPU that this one polls on.
fn shares_cpu(group: &Group) -> Result<bool> {
    let set = sched_getaffinity(None).context(Kind::System, "sched_getaffinity")?;
    let own = (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu));
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let mut others = group.gather((host.clone(), own.collect::<Vec<_>>()), nap)?;
    others.swap_remove(group.rank);
    let mut cpus = others.iter().filter(|(other, _)| *other == host).flat_map(|(_, cpus)| cpus);
    Ok(cpus.any(|&cpu| cpu < CpuSet::MAX_CPU && set.is_set(cpu)))
}

/// Checks that all ranks have the same kind of link, and that it takes the test's messages.
fn check_link(test: &Test, group: &Group, iface: &Iface) -> Result<()> {
    let capabilities = iface.capabilities();
    let link = format!("{:?}", capabilities.link).to_lowercase();
    let all = group.gather((link.clone(), capabilities.max_message), nap)?;
    if let Some((other, _)) = all.iter().find(|(other, _)| *other != link) {
        let cause = format_args!("the link is {link} on this side, and {other} on another");
        return Err(Kind::Setup.because(cause));
    }
    match all.iter().map(|&(_, limit)| limit).min().filter(|&limit| limit < test.size) {
        Some(limit) => Err(Kind::Usage.because(format_args!(
            "-s {} exceeds the longest message, which is {limit} bytes here",
            test.size
        ))),
        None => Ok(()),
    }
}

impl Run<'_, '_> {
    fn connect(&mut self) -> Result<Outcome> {
        let addresses = self.group.gather(self.poller.iface.address(), nap)?;
        let mut workload = Connect::new(addresses[self.group.partner()], self.test.outstanding(0));
        let outcome = self.measure(&mut workload)?;
        let closing = workload.close(&mut self.poller)?;
        self.gather((), &mut workload)?;
        self.group.gather((), nap)?;
        let eps = outcome.tallies[0].iterations as f64;
        let lifecycle = Lifecycle {
            bytes_per_ep: workload.grown_bytes as f64 / eps / self.group.ranks_here as f64,
            close_us_per_ep: closing.as_secs_f64() * 1e6 / eps,
        };
        Ok(Outcome { lifecycle: Some(lifecycle), ..outcome })
    }

    fn transfer<F: Form>(&mut self) -> Result<Outcome> {
        if self.test.pattern.is_message() { self.messages::<F>() } else { self.remote::<F>() }
    }

    fn remote<F: Form>(&mut self) -> Result<Outcome> {
        let (test, wiring) = (self.test, self.wire()?);
        let iface = &mut self.poller.iface;
        let payload = Payload::new(test, &mut iface.tx())?;
        let own = Exposed::new(test, &payload, &mut iface.tx())?;
        let theirs = self.group.gather(own.key, nap)?[self.group.partner()];
        let mut workload = Remote::<F>::new(test, iface, wiring, payload, (own, theirs));
        self.measure(&mut workload)
    }

    fn messages<F: Form>(&mut self) -> Result<Outcome> {
        let (test, wiring) = (self.test, self.wire()?);
        let iface = &mut self.poller.iface;
        if messages::has_options(test) {
            let mut workload = Messages::<F, true>::new(test, iface, wiring)?;
            self.measure(&mut workload)
        } else {
            let mut workload = Messages::<F, false>::new(test, iface, wiring)?;
            self.measure(&mut workload)
        }
    }

    /// Makes the test's endpoints, and connects each to its twin.
    fn wire(&mut self) -> Result<Wiring> {
        let (test, &Group { rank, ranks, .. }) = (self.test, self.group);
        let mut tx = self.poller.iface.tx();
        // Each rank begins with its successor, so that they do not all begin with the same one.
        let mut peers: Vec<_> = test.peers(rank, ranks).collect();
        peers.sort_by_key(|&peer| peer < rank);
        let (mut made, mut addresses) = (Vec::new(), vec![Vec::<EpAddress>::new(); ranks]);
        for nth in 0..test.eps {
            for &peer in &peers {
                let ep = if test.stock { tx.create_stock_ep() } else { tx.create_ep() }?;
                addresses[peer].push(tx.ep_address(ep)?);
                made.push((ep, peer, nth));
            }
        }
        let all = self.group.gather(addresses, nap)?;
        for &(ep, peer, nth) in &made {
            let twin = all[peer].get(rank).and_then(|addresses| addresses.get(nth));
            let twin = twin.ok_or_else(|| Kind::Setup.because("a peer made too few endpoints"))?;
            tx.connect_to_ep(ep, twin)?;
        }
        let targets = made.iter().filter(|&&(_, peer, _)| test.sends(rank, peer, ranks));
        Ok(Wiring {
            eps: made.iter().map(|&(ep, ..)| ep).collect(),
            targets: targets.map(|&(ep, ..)| ep).collect(),
        })
    }

    fn is_sender(&self) -> bool {
        let Group { rank, ranks, .. } = *self.group;
        (0..ranks).any(|peer| self.test.sends(rank, peer, ranks))
    }

    fn measure(&mut self, workload: &mut impl Workload) -> Result<Outcome> {
        if self.is_sender() {
            Meter::calibrate();
        }
        self.gather((), workload)?;
        let (warm_up, _) = self.phase(workload, self.test.warm_up, None)?;
        self.gather((), workload)?;
        let before = Counts::of(&mut self.poller.iface);
        self.gather((), workload)?;
        let output = self.output.take();
        let (tally, distribution) = self.phase(workload, self.test.length, output)?;
        let operations = self.gather(warm_up.iterations + tally.iterations, workload)?;
        let counts = Counts::of(&mut self.poller.iface).since(&before);

        workload.audit(&mut self.poller.iface, operations[self.group.partner()])?;
        // Without progress, since the first rank to leave resets the others' endpoints.
        let shares = self.group.gather(Share { tally, distribution, counts }, nap)?;
        Ok(Outcome::new(shares, &self.poller.iface, self.open_seconds))
    }

    fn phase(
        &mut self,
        workload: &mut impl Workload,
        length: Length,
        mut output: Option<&mut Output<'_>>,
    ) -> Result<(Tally, Distribution)> {
        if !self.is_sender() {
            return Ok(Default::default());
        }
        let (test, ranks, alarm) = (self.test, self.group.ranks, self.group.alarm());
        let mut observer =
            |tally, distribution: &dyn Fn() -> Distribution| match (alarm.get(), &mut output) {
                (Some(error), _) => Err(error.clone()),
                (None, Some(output)) => output.progress(test, ranks, tally, distribution),
                (None, None) => Ok(()),
            };
        let mut meter = Meter::start(test, length, &mut observer);
        workload.drive(&mut self.poller, &mut meter)?;
        Ok(meter.stop())
    }

    /// Meets the other ranks, and answers their traffic meanwhile. This is all that a receiver does.
    fn gather<T: Serialize + DeserializeOwned>(
        &mut self,
        value: T,
        workload: &mut impl Workload,
    ) -> Result<Vec<T>> {
        if self.test.passive_responder && !self.is_sender() {
            return self.group.gather(value, nap);
        }
        self.group.gather(value, || self.poller.serve(workload))
    }
}
