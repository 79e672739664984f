//! How the ranks find each other: as client and server, under a launcher, or in one process.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};
use std::{env, thread};

use crate::cli::SetupFlags;
use crate::error::{Context, Kind, Result};
use crate::group::Group;

/// What each side says first, before its rank and the number of ranks.
const GREETING: &str = concat!("ud_perftest ", env!("CARGO_PKG_VERSION"), "\n");
const GREETING_TIME: Duration = Duration::from_secs(5);
/// Covers a server that was started a moment before its client.
const SERVER_PATIENCE: Duration = Duration::from_secs(1);
/// Covers a launcher that starts its ranks one by one.
const LAUNCH_PATIENCE: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_millis(10);
const MAX_RANKS: usize = 4096;

/// For Open MPI, MPICH and Slurm: the variables for the rank, the size, and the ranks on this host.
/// Slurm comes last, since the others run inside its jobs.
const LAUNCHERS: [[&str; 3]; 3] = [
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"],
];

/// This process's place in a job.
#[derive(Clone, Copy)]
pub struct Launch {
    pub rank: usize,
    pub ranks: usize,
    is_one_host: bool,
}

impl Launch {
    /// What a launcher says, if it has started more than this process.
    pub fn from_env() -> Result<Option<Self>> {
        let number = |name| env::var(name).ok()?.parse::<usize>().ok();
        let is_set = |name| env::var_os(name).is_some();
        let found = LAUNCHERS.into_iter().find(|[rank, size, _]| is_set(*rank) && is_set(*size));
        let Some([rank, size, local]) = found else { return Ok(None) };
        match (number(rank), number(size)) {
            (Some(0), Some(1)) => Ok(None),
            (Some(rank), Some(ranks)) if rank < ranks && ranks <= MAX_RANKS => {
                Ok(Some(Self { rank, ranks, is_one_host: number(local) == Some(ranks) }))
            }
            _ => Err(Kind::Usage.because(format_args!(
                "{rank} must be a number below {size}, which is at most {MAX_RANKS}"
            ))),
        }
    }

    /// Joins the other ranks at `host`, where rank 0 runs.
    pub fn join(self, host: Option<&str>, flags: &SetupFlags) -> Result<Group> {
        let own = loopback(flags).to_string();
        let host = host.or(self.is_one_host.then_some(&own)).ok_or_else(|| {
            Kind::Usage.because("the ranks may be on several hosts: name the host of rank 0")
        })?;
        if self.rank > 0 {
            let mut stream = dial(host, flags, LAUNCH_PATIENCE)?;
            greet(&mut stream, self.rank, self.ranks)?;
            return Group::new(self.rank, self.ranks, vec![("rank 0".into(), stream)]);
        }
        let named = if host == "localhost" { Some(loopback(flags)) } else { host.parse().ok() };
        let listener = listen(flags.bind.or(named).unwrap_or(wildcard(flags)), flags.port)?;
        Group::new(0, self.ranks, admit(&listener, self.ranks)?)
    }
}

/// Rank 0 of two.
pub fn client(host: &str, flags: &SetupFlags) -> Result<Group> {
    let mut stream = dial(host, flags, SERVER_PATIENCE)?;
    greet(&mut stream, 0, 2)?;
    Group::new(0, 2, vec![("the server".into(), stream)])
}

/// Rank 1 of two. Calls `announce` once it listens.
pub fn server(flags: &SetupFlags, announce: impl FnOnce(SocketAddr)) -> Result<Group> {
    let listener = listen(flags.bind.unwrap_or(wildcard(flags)), flags.port)?;
    announce(listener.local_addr().context(Kind::System, "cannot listen")?);
    let (mut stream, _) = listener.accept().context(Kind::System, "cannot accept a client")?;
    greet(&mut stream, 1, 2)?;
    Group::new(1, 2, vec![("the client".into(), stream)])
}

/// All ranks of one process, in order.
pub fn local(ranks: usize, flags: &SetupFlags) -> Result<Vec<Group>> {
    let listener = listen(loopback(flags), 0)?;
    let pair = || -> io::Result<_> {
        let near = TcpStream::connect(listener.local_addr()?)?;
        loop {
            let (far, from) = listener.accept()?;
            if from == near.local_addr()? {
                return Ok((near, far));
            }
        }
    };
    let (mut groups, mut streams) = (Vec::new(), Vec::new());
    for rank in 1..ranks {
        let (near, far) = pair().context(Kind::System, "cannot connect over loopback")?;
        groups.push(Group::new(rank, ranks, vec![("rank 0".into(), near)])?);
        streams.push((format!("rank {rank}"), far));
    }
    groups.insert(0, Group::new(0, ranks, streams)?);
    groups.iter_mut().for_each(|group| group.ranks_here = ranks);
    Ok(groups)
}

fn loopback(flags: &SetupFlags) -> IpAddr {
    if flags.ipv6 { Ipv6Addr::LOCALHOST.into() } else { Ipv4Addr::LOCALHOST.into() }
}

fn wildcard(flags: &SetupFlags) -> IpAddr {
    if flags.ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() }
}

fn listen(ip: IpAddr, port: u16) -> Result<TcpListener> {
    let address = SocketAddr::new(ip, port);
    TcpListener::bind(address).context(Kind::System, format_args!("cannot listen on {address}"))
}

fn dial(host: &str, flags: &SetupFlags, patience: Duration) -> Result<TcpStream> {
    let mut addresses: Vec<_> = (host, flags.port)
        .to_socket_addrs()
        .context(Kind::Setup, format_args!("cannot resolve {host}"))?
        .collect();
    addresses.sort_by_key(|address| address.is_ipv6() != flags.ipv6);
    let start = Instant::now();
    loop {
        let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in &addresses {
            outcome = outcome.or_else(|_| TcpStream::connect_timeout(address, GREETING_TIME));
        }
        if outcome.is_ok() || start.elapsed() > patience {
            let port = flags.port;
            return outcome.context(Kind::Setup, format_args!("no server at {host} port {port}"));
        }
        thread::sleep(RETRY);
    }
}

/// Accepts every rank but 0, and returns them in order.
fn admit(listener: &TcpListener, ranks: usize) -> Result<Vec<(String, TcpStream)>> {
    listener.set_nonblocking(true).context(Kind::System, "cannot listen")?;
    let mut joined = std::collections::BTreeMap::new();
    let start = Instant::now();
    while joined.len() < ranks - 1 {
        match listener.accept() {
            Ok((mut stream, _)) => {
                let rank = hear(&mut stream, 0, ranks);
                if rank.is_err() {
                    say(&mut stream, 0, ranks)?;
                }
                let rank = rank?;
                if joined.insert(rank, stream).is_some() {
                    return Err(Kind::Setup.because(format_args!("two processes are rank {rank}")));
                }
            }
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                return Err(error).context(Kind::System, "cannot accept a rank");
            }
            Err(_) if start.elapsed() < LAUNCH_PATIENCE => thread::sleep(RETRY),
            Err(_) => {
                let count = joined.len() + 1;
                return Err(Kind::Setup.because(format_args!("only {count} of {ranks} ranks came")));
            }
        }
    }
    // The answer starts a rank's heartbeat, so it waits until all can be watched.
    let answer =
        |(rank, mut stream)| say(&mut stream, 0, ranks).map(|()| (format!("rank {rank}"), stream));
    joined.into_iter().map(answer).collect()
}

fn greet(stream: &mut TcpStream, rank: usize, ranks: usize) -> Result<()> {
    say(stream, rank, ranks)?;
    hear(stream, rank, ranks).map(drop)
}

fn say(stream: &mut TcpStream, rank: usize, ranks: usize) -> Result<()> {
    let numbers = [rank, ranks].map(|number| (number as u16).to_be_bytes());
    let greeting = [GREETING.as_bytes(), numbers.as_flattened()].concat();
    stream.write_all(&greeting).context(Kind::Setup, "cannot greet the other side")
}

/// Checks the other side's greeting, and returns its rank.
fn hear(stream: &mut TcpStream, rank: usize, ranks: usize) -> Result<usize> {
    let (mut text, mut numbers) = ([0; GREETING.len()], [[0; 2]; 2]);
    let patience = if rank > 0 && ranks > 2 { LAUNCH_PATIENCE } else { GREETING_TIME };
    let heard = stream.set_read_timeout(Some(patience)).is_ok()
        && stream.read_exact(&mut text).is_ok()
        && text == GREETING.as_bytes()
        && stream.read_exact(numbers.as_flattened_mut()).is_ok();
    if !heard {
        let us = GREETING.trim_end();
        return Err(Kind::Setup.because(format_args!("the other side does not answer as {us}")));
    }
    let [their_rank, their_ranks] = numbers.map(|bytes| usize::from(u16::from_be_bytes(bytes)));
    if their_ranks != ranks || their_rank >= ranks || (their_rank == 0) == (rank == 0) {
        return Err(Kind::Setup.because(format_args!(
            "this is rank {rank} of {ranks}, and the other side is rank {their_rank} of {their_ranks}"
        )));
    }
    Ok(their_rank)
}
