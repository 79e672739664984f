//! The command line.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};

use crate::error::{Error, Kind};
use crate::test::{Background, Layout, Pattern, Transport, Wait};
use crate::units::{self, Sizes};

const EXAMPLES: &str = "\
Examples:
  ud_perftest -l                              a short sweep on this machine
  ud_perftest                                 a server, which takes its test from the client
  ud_perftest HOST -t am_bw -s 8..1M          its client
  mpirun -n 8 ud_perftest -t alltoall HOST    many ranks; HOST is where rank 0 runs";

/// Measures the uct-ib-ud transport, with the command line of ucx_perftest.
#[derive(Debug, Parser)]
#[command(name = "ud_perftest", version, args_override_self = true, after_help = EXAMPLES)]
#[command(disable_help_subcommand = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// The server; under a launcher, the host of rank 0. Without it, this is the server
    #[arg(conflicts_with = "local")]
    pub host: Option<String>,
    #[command(flatten)]
    pub test: TestFlags,
    /// Run the tests of a file, whose lines each hold a name and flags
    #[arg(short = 'b', value_name = "FILE")]
    pub batch: Option<PathBuf>,
    #[command(flatten)]
    pub setup: SetupFlags,
    #[command(flatten)]
    pub output: OutputFlags,
}

#[derive(Clone, Copy, Debug, Subcommand)]
pub enum Command {
    /// Show the devices, the link that would be chosen, and what to mend
    Info,
    /// Show every setting, in a form that reads back as ucx.conf
    Config,
}

/// The flags that a line of a batch file may hold too.
#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Test")]
pub struct TestFlags {
    /// The test to run
    #[arg(short = 't', value_name = "TEST")]
    pub pattern: Option<Pattern>,
    /// The kind of link [default: RDMA if there is a port]
    #[arg(short = 'x', global = true)]
    pub transport: Option<Transport>,
    /// The device, such as mlx5_0:1 or eth0
    #[arg(short = 'd', global = true)]
    pub device: Option<String>,
    /// The send call [default: short]
    #[arg(short = 'D')]
    pub layout: Option<Layout>,
    /// Bytes in a message (8, 4k), its parts (16,48 or 1024:16), or a sweep (8..1M) [default: 8]
    #[arg(short = 's', value_name = "SIZE", value_parser = units::sizes)]
    pub sizes: Option<Sizes>,
    /// Mix the sizes of the -s range at random instead of sweeping them
    #[arg(long)]
    pub mix: bool,
    /// Bytes of a zcopy message that go as its header [default: 8]
    #[arg(short = 'H', value_name = "SIZE", value_parser = units::size)]
    pub header: Option<usize>,
    /// Distance between the starts of a shortiov message's parts
    #[arg(short = 'i', value_name = "SIZE", value_parser = units::size)]
    pub stride: Option<usize>,
    /// Iterations of each sender [default: 1000000; 10000 for connect]
    #[arg(short = 'n', value_name = "COUNT")]
    pub iterations: Option<u64>,
    /// Run for this long, such as 500ms [default in a sweep: 250ms a size]
    #[arg(long, value_parser = units::time)]
    pub time: Option<Duration>,
    /// Warm-up iterations [default: a tenth of the run, up to 10000]
    #[arg(short = 'w', value_name = "COUNT")]
    pub warm_up: Option<u64>,
    /// Messages of a stream that an endpoint may have unanswered [default: 127]
    #[arg(short = 'W', value_name = "COUNT")]
    pub window: Option<u64>,
    /// Operations that may await completion [default: 1; 32 for put_bw, get_bw and large messages]
    #[arg(short = 'O', value_name = "COUNT")]
    pub outstanding: Option<u64>,
    /// Background progress; UCX's three modes all mean thread [default: thread]
    #[arg(short = 'A', value_name = "MODE")]
    pub background: Option<Background>,
    /// How to wait [default: poll]
    #[arg(short = 'E', value_name = "MODE")]
    pub wait: Option<Wait>,
    /// Leave the responder of a one-sided test to background progress
    #[arg(short = 'o')]
    pub passive_responder: bool,
    /// Endpoints to each peer, used in turn [default: 1]
    #[arg(long, value_name = "COUNT")]
    pub eps: Option<usize>,
    /// Send both ways at once
    #[arg(long)]
    pub bidirectional: bool,
    /// Check every byte, and the order
    #[arg(long)]
    pub verify: bool,
    /// Send every message through the pending queue
    #[arg(long)]
    pub pending: bool,
    /// Keep the buffers of the last COUNT messages received
    #[arg(long, value_name = "COUNT")]
    pub keep: Option<usize>,
    /// Speak stock UCX's dialect
    #[arg(long)]
    pub stock: bool,
    /// Senders compute for this long, now and then, without making progress
    #[arg(long, value_name = "TIME", value_parser = units::time)]
    pub gap: Option<Duration>,
    /// Receivers do so
    #[arg(long, value_name = "TIME", value_parser = units::time)]
    pub peer_gap: Option<Duration>,
    /// Iterations between gaps [default: 1 in latency tests, else 1000]
    #[arg(long, value_name = "COUNT")]
    pub gap_every: Option<u64>,
    /// Every rank drops this share of the datagrams that it receives, such as 1%
    #[arg(long, value_name = "SHARE", value_parser = units::share)]
    pub loss: Option<f64>,
    /// Every rank repeats this share
    #[arg(long, value_name = "SHARE", value_parser = units::share)]
    pub duplicate: Option<f64>,
    /// Every rank delays this share behind later ones
    #[arg(long, value_name = "SHARE", value_parser = units::share)]
    pub reorder: Option<f64>,
    /// Memory type, for ucx_perftest's sake
    #[arg(short = 'm', value_name = "TYPE", value_parser = ["host", "host,host"], hide = true)]
    _memory: Option<String>,
    /// Non-blocking registration, for ucx_perftest's sake
    #[arg(short = 'B', hide = true)]
    _non_blocking: bool,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Set-up")]
pub struct SetupFlags {
    /// Run all ranks in this process, a thread each
    #[arg(short = 'l', value_name = "RANKS", num_args = 0..=1, default_missing_value = "2")]
    #[arg(value_parser = clap::value_parser!(u16).range(2..=1024))]
    pub local: Option<u16>,
    /// The TCP port for set-up
    #[arg(short = 'p', default_value_t = 13337)]
    pub port: u16,
    /// Set up over IPv6
    #[arg(short = '6')]
    pub ipv6: bool,
    /// The address that a server listens on [default: all]
    #[arg(long, value_name = "ADDRESS")]
    pub bind: Option<IpAddr>,
    /// CPUs to run on; with -l, one for each rank in turn
    #[arg(short = 'c', value_name = "CPUS", value_delimiter = ',', action = clap::ArgAction::Set)]
    pub cpus: Vec<usize>,
    /// The most memory that a client's test may need of a server
    #[arg(long, value_name = "SIZE", default_value = "4G", value_parser = units::size)]
    pub max_memory: usize,
    /// The longest that a server serves its client
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = units::time)]
    pub max_time: Duration,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Output")]
pub struct OutputFlags {
    /// Print only final rows
    #[arg(short = 'f')]
    pub final_only: bool,
    /// Print CSV
    #[arg(short = 'v', conflicts_with = "json")]
    pub csv: bool,
    /// Print one JSON object for each result, with counters
    #[arg(long, global = true)]
    pub json: bool,
    /// Add p99, p99.9, resends and drops, also where ucx_perftest's columns are the default
    #[arg(short = 'X')]
    pub extra: bool,
    /// The percentile in the first column of times
    #[arg(short = 'R', value_name = "RANK", default_value_t = 50.0, value_parser = units::rank)]
    pub percentile: f64,
    /// Separate thousands
    #[arg(short = 'N')]
    pub thousands: bool,
    /// Draw latency and bandwidth against size, and the latency distribution
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
    /// Print no error messages
    #[arg(short = 'q')]
    pub quiet: bool,
}

impl From<clap::Error> for Error {
    /// Keeps the first paragraph, as one line.
    fn from(error: clap::Error) -> Self {
        let text = error.to_string();
        let lines = text.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
        let line = lines.map(str::trim).collect::<Vec<_>>().join(" ");
        Kind::Usage.because(format_args!("{line} (see --help)"))
    }
}
