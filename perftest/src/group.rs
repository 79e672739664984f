//! The ranks' TCP connections: a star round rank 0, for set-up, results and bad news.
//!
//! Each connection has a thread that reads it, so that a measuring loop makes no system call to
//! learn that a peer is gone.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::{self, Receiver, SyncSender, TryRecvError};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Context, Error, Kind, Result};

const HEARTBEAT: Duration = Duration::from_secs(1);
const SILENCE: Duration = Duration::from_secs(10);
const MAX_LINE: u64 = 64 << 20;
/// How long a failed transfer waits for the peer's own account of it.
const EXPLANATION: Duration = Duration::from_millis(200);
const NAP: Duration = Duration::from_micros(200);

/// One line on a connection.
#[derive(Serialize, Deserialize)]
enum Note {
    Alive,
    Value(Value),
    Failed(Error),
    Goodbye,
}

/// The first failure that another rank has caused.
pub type Alarm = Arc<OnceLock<Error>>;

pub struct Group {
    pub rank: usize,
    pub ranks: usize,
    /// Whether all ranks are known to be on this machine.
    pub is_loopback: bool,
    /// How many ranks share this process.
    pub ranks_here: usize,
    /// To every other rank in order for rank 0, and to rank 0 for the others.
    lines: Vec<Line>,
    alarm: Alarm,
}

struct Line {
    writer: Arc<Mutex<TcpStream>>,
    values: Receiver<Value>,
}

impl Group {
    /// Takes over `streams`, each with a name for its far end.
    pub fn new(rank: usize, ranks: usize, streams: Vec<(String, TcpStream)>) -> Result<Self> {
        let is_loopback = streams.iter().all(|(_, stream)| {
            stream.peer_addr().is_ok_and(|peer| peer.ip().to_canonical().is_loopback())
        });
        let alarm = Alarm::default();
        let lines = streams.into_iter().map(|(name, stream)| Line::new(name, stream, &alarm));
        let lines =
            lines.collect::<io::Result<_>>().context(Kind::System, "cannot watch a peer")?;
        Ok(Self { rank, ranks, is_loopback, ranks_here: 1, lines, alarm })
    }

    /// The rank that a test of pairs puts this one with.
    pub fn partner(&self) -> usize {
        (self.rank + self.ranks / 2) % self.ranks
    }

    pub fn alarm(&self) -> Alarm {
        self.alarm.clone()
    }

    /// Raises the alarm with `error` after `time`.
    pub fn limit_time(&self, time: Duration, error: Error) {
        let alarm = self.alarm();
        thread::spawn(move || {
            thread::sleep(time);
            alarm.get_or_init(|| error);
        });
    }

    /// Gives every rank the `value` of every rank, in rank order. Calls `wait` until it has them.
    pub fn gather<T: Serialize + DeserializeOwned>(
        &self,
        value: T,
        mut wait: impl FnMut() -> Result<()>,
    ) -> Result<Vec<T>> {
        let value = serde_json::to_value(value).context(Kind::System, "cannot encode a note")?;
        let all = if self.rank == 0 {
            let others = self.lines.iter().map(|line| self.receive(line, &mut wait));
            let all: Value = std::iter::once(Ok(value)).chain(others).collect::<Result<_>>()?;
            self.tell(&Note::Value(all.clone()));
            all
        } else {
            self.tell(&Note::Value(value));
            self.receive(&self.lines[0], &mut wait)?
        };
        let all = serde_json::from_value(all).ok().filter(|all: &Vec<T>| all.len() == self.ranks);
        all.ok_or_else(|| Kind::Setup.because("a peer sent a set-up message that makes no sense"))
    }

    /// Ends the group's work in `outcome`, tells the others, and returns its truest cause.
    pub fn finish(self, outcome: Result<()>) -> Result<()> {
        let Err(error) = outcome else {
            self.tell(&Note::Goodbye);
            return Ok(());
        };
        let start = Instant::now();
        let is_symptom = error.kind() == Kind::Peer;
        while is_symptom && self.alarm.get().is_none() && start.elapsed() < EXPLANATION {
            thread::sleep(NAP);
        }
        let error = self.alarm.get().filter(|_| is_symptom).cloned().unwrap_or(error);
        self.tell(&Note::Failed(error.clone()));
        Err(error)
    }

    fn tell(&self, note: &Note) {
        self.lines.iter().for_each(|line| write(&line.writer, note));
    }

    fn receive(&self, line: &Line, wait: &mut impl FnMut() -> Result<()>) -> Result<Value> {
        loop {
            match (line.values.try_recv(), self.alarm.get()) {
                (Ok(value), _) => return Ok(value),
                (_, Some(error)) => return Err(error.clone()),
                (Err(TryRecvError::Empty), _) => wait()?,
                _ => return Err(Kind::Peer.because("a peer left before the end")),
            }
        }
    }
}

/// The way to wait for [`Group::gather`] with no iface to serve.
pub fn nap() -> Result<()> {
    thread::sleep(NAP);
    Ok(())
}

impl Line {
    fn new(name: String, stream: TcpStream, alarm: &Alarm) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(HEARTBEAT))?;
        stream.set_write_timeout(Some(SILENCE))?;
        let writer = Arc::new(Mutex::new(stream.try_clone()?));
        let (sender, values) = mpsc::sync_channel(1);
        let (beats, alarm) = (writer.clone(), alarm.clone());
        thread::Builder::new().spawn(move || {
            if let Err(error) = watch(stream, &beats, &sender) {
                alarm.get_or_init(|| error.within(name));
            }
        })?;
        Ok(Self { writer, values })
    }
}

/// A failure to write shows in the reading thread.
fn write(writer: &Mutex<TcpStream>, note: &Note) {
    let mut line = serde_json::to_vec(note).expect("notes are plain data");
    line.push(b'\n');
    let mut stream = writer.lock().unwrap_or_else(PoisonError::into_inner);
    if stream.write_all(&line).is_err() {
        let _ = stream.shutdown(Shutdown::Write);
    }
}

/// Passes values on and exchanges heartbeats, until the peer says goodbye or fails.
fn watch(stream: TcpStream, writer: &Mutex<TcpStream>, values: &SyncSender<Value>) -> Result<()> {
    let mut reader = BufReader::new(stream);
    let mut line = Vec::new();
    let (mut last_beat, mut silence) = (Instant::now(), Duration::ZERO);
    loop {
        if last_beat.elapsed() >= HEARTBEAT {
            write(writer, &Note::Alive);
            last_beat = Instant::now();
        }
        let room = MAX_LINE - line.len() as u64;
        match reader.by_ref().take(room).read_until(b'\n', &mut line) {
            Ok(_) if line.ends_with(b"\n") => silence = Duration::ZERO,
            Ok(0) if room == 0 => return Err(Kind::Setup.because("its set-up message is too long")),
            Ok(1..) => continue,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                silence += HEARTBEAT;
                if silence >= SILENCE {
                    return Err(Kind::Peer.because(format_args!("silent for {SILENCE:?}")));
                }
                continue;
            }
            _ => return Err(Kind::Peer.because("it died or was interrupted")),
        }
        match serde_json::from_slice(&line).context(Kind::Setup, "bad set-up message")? {
            Note::Alive => {}
            Note::Value(value) => drop(values.send(value)),
            Note::Failed(error) => return Err(error),
            Note::Goodbye => return Ok(()),
        }
        line.clear();
    }
}
