//! Runs the built `ud_perftest` over UDP on loopback.

mod failures;
mod output;
mod patterns;

use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

const TIME_LIMIT: Duration = Duration::from_secs(120);

/// A process that does not outlive its test.
struct Running(Child);

struct Ended {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

/// The program with no settings from the environment, confined to loopback.
fn command(flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ud_perftest"));
    command.env_clear().env("UCX_UD_LINK", "udp").env("UCX_NET_DEVICES", "lo");
    command.args(flags.split_whitespace()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn start(command: &mut Command) -> Running {
    Running(command.spawn().unwrap())
}

fn run(flags: &str) -> Ended {
    start(&mut command(flags)).wait()
}

/// A listening server, and the flags that lead a client to it.
fn server(flags: &str) -> (Running, String) {
    let mut server = start(&mut command(&format!("--bind 127.0.0.1 -p 0 {flags}")));
    let port = server.first_line().trim_end().rsplit(':').next().unwrap().to_owned();
    (server, format!("127.0.0.1 -p {port}"))
}

/// A port that was free a moment ago.
fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

fn scratch(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name)
}

impl Running {
    fn first_line(&mut self) -> String {
        let mut line = String::new();
        BufReader::new(self.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        line
    }

    fn wait(mut self) -> Ended {
        fn collect(mut pipe: impl Read + Send + 'static) -> thread::JoinHandle<String> {
            thread::spawn(move || std::io::read_to_string(&mut pipe).unwrap())
        }
        let stdout = collect(self.0.stdout.take().unwrap());
        let stderr = collect(self.0.stderr.take().unwrap());
        let start = Instant::now();
        while self.0.try_wait().unwrap().is_none() {
            assert!(start.elapsed() < TIME_LIMIT, "it hangs");
            thread::sleep(Duration::from_millis(5));
        }
        let status = self.0.wait().unwrap().code();
        Ended { status, stdout: stdout.join().unwrap(), stderr: stderr.join().unwrap() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Ended {
    #[track_caller]
    fn success(self) -> String {
        assert_eq!((self.status, &*self.stderr), (Some(0), ""));
        self.stdout
    }

    #[track_caller]
    fn json(self) -> Vec<Value> {
        self.success().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    fn fails(self, status: i32, cause: &str) {
        assert_eq!(
            (self.status, self.stderr.lines().count()),
            (Some(status), 1),
            "{}",
            self.stderr
        );
        assert!(self.stderr.contains(cause), "{}", self.stderr);
    }
}
