//! Exchanges numbered messages with stock UCX, or with another copy of itself.
//!
//! ```text
//! peer DEVICE OWN_FILE PEER_FILE ENDPOINTS MESSAGES [early|late|check|ep]
//! ```
//!
//! The arguments, address files, messages and output are those of
//! `tests/rigs/ucx-peer/ucx-peer.c`, which describes them. Counters go to standard error.

use std::error::Error;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use uct_ib_ud::{
    AmId, Ep, EpAddress, Event, Flush, Handler, Iface, IfaceAddress, Message, Notify, SendError,
    Settings, Tx,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const USAGE: &str =
    "usage: peer DEVICE OWN_FILE PEER_FILE ENDPOINTS MESSAGES [early|late|check|ep]";
const ID: AmId = AmId::new(1);
const LABEL_LEN: usize = 8;
const MAX_FILL: usize = 900;
const TIME_LIMIT: Duration = Duration::from_secs(120);

/// Names a message, and decides its bytes.
#[derive(Clone, Copy)]
struct Label {
    ep: u32,
    seq: u32,
}

impl Label {
    fn read(message: &[u8]) -> Option<Self> {
        let ([ep, seq, ..], _) = message.as_chunks() else { return None };
        Some(Self { ep: u32::from_le_bytes(*ep), seq: u32::from_le_bytes(*seq) })
    }

    fn message_len(self) -> usize {
        LABEL_LEN + 37 * self.seq as usize % (MAX_FILL + 1)
    }

    fn write_message(self, out: &mut [u8]) {
        out[..4].copy_from_slice(&self.ep.to_le_bytes());
        out[4..LABEL_LEN].copy_from_slice(&self.seq.to_le_bytes());
        for (i, byte) in out[LABEL_LEN..].iter_mut().enumerate() {
            *byte = (self.ep as usize + self.seq as usize + i) as u8;
        }
    }
}

/// Checks that the other side's messages come whole, once and in order.
struct Checker {
    /// The next sequence number, by the sender's endpoint.
    expected: Vec<u32>,
    received: u64,
    fault: Option<String>,
}

impl Checker {
    fn check(&mut self, message: &[u8]) -> Result<()> {
        let label = Label::read(message).ok_or("message too short")?;
        let expected = self.expected.get_mut(label.ep as usize).ok_or("unknown endpoint")?;
        if label.seq != *expected {
            return Err("lost, repeated or out of order".into());
        }
        let wanted = &mut [0; LABEL_LEN + MAX_FILL][..label.message_len()];
        label.write_message(wanted);
        if message != wanted {
            return Err("wrong content".into());
        }
        *expected += 1;
        self.received += 1;
        Ok(())
    }
}

impl Handler for Checker {
    fn message(&mut self, _: &mut Tx<'_>, message: Message<'_>) {
        if let Err(fault) = self.check(message.data()) {
            self.fault.get_or_insert(format!("receive: {fault}"));
        }
    }

    fn event(&mut self, _: &mut Tx<'_>, event: Event) {
        if let Event::Failed(error) = event {
            self.fault.get_or_insert(error.to_string());
        }
    }
}

struct Peer {
    iface: Iface,
    checker: Checker,
    deadline: Instant,
}

impl Peer {
    fn open(device: &str, endpoints: u32) -> Result<Self> {
        let mut settings = Settings::from_env()?;
        settings.net_devices = vec![device.to_owned()];
        let mut iface = Iface::open(&settings)?;
        iface.enable_progress();
        let checker = Checker { expected: vec![0; endpoints as usize], received: 0, fault: None };
        Ok(Self { iface, checker, deadline: Instant::now() + TIME_LIMIT })
    }

    fn progress(&mut self) -> Result<()> {
        if self.iface.progress(&mut self.checker) == 0 && Instant::now() > self.deadline {
            return Err("timed out".into());
        }
        self.checker.fault.take().map_or(Ok(()), |fault| Err(fault.into()))
    }

    /// Repeats `call` for as long as it meets back-pressure.
    fn retry<T>(
        &mut self,
        mut call: impl FnMut(&mut Tx<'_>) -> std::result::Result<T, SendError>,
    ) -> Result<T> {
        loop {
            let result = call(&mut self.iface.tx());
            match result {
                Err(SendError::NoResource) => self.progress()?,
                result => return Ok(result?),
            }
        }
    }

    fn receive(&mut self, total: u64) -> Result<()> {
        while self.checker.received < total {
            self.progress()?;
        }
        Ok(())
    }

    fn flush(&mut self, ep: Ep) -> Result<()> {
        while self.retry(|tx| tx.flush(ep, Notify::NONE))? != Flush::Done {
            self.progress()?;
        }
        Ok(())
    }

    fn check_peer(&mut self, ep: Ep) -> Result<()> {
        self.flush(ep)?;
        self.retry(|tx| tx.check(ep, Notify::NONE))?;
        self.flush(ep)
    }

    fn connect(&mut self, address: &IfaceAddress) -> Result<Ep> {
        let ep = self.iface.tx().connect(address)?;
        self.progress()?;
        Ok(ep)
    }

    fn connect_to_ep(&mut self, own_file: &str, peer_file: &str) -> Result<Ep> {
        let ep = self.iface.tx().create_stock_ep()?;
        let own = self.iface.tx().ep_address(ep)?;
        publish(own_file, own.to_ucx())?;
        let (device, address) = self.await_address(peer_file)?;
        self.iface.tx().connect_to_ep(ep, &EpAddress::from_ucx(&device, &address)?)?;
        Ok(ep)
    }

    fn await_address(&self, path: &str) -> Result<(Vec<u8>, Vec<u8>)> {
        while !fs::exists(path)? {
            if Instant::now() > self.deadline {
                return Err(format!("{path} never appeared").into());
            }
            thread::sleep(Duration::from_micros(200));
        }
        let text = fs::read_to_string(path)?;
        let (device, rest) = text.trim().split_once(':').ok_or(format!("{path} is no address"))?;
        Ok((hex::decode(device)?, hex::decode(rest)?))
    }
}

fn publish(path: &str, (device, rest): (&[u8], impl AsRef<[u8]>)) -> Result<()> {
    let partial = format!("{path}.partial");
    fs::write(&partial, format!("{}:{}\n", hex::encode(device), hex::encode(rest)))
        .and_then(|()| fs::rename(&partial, path))
        .map_err(|why| format!("{path} cannot be written: {why}").into())
}

fn resident_bytes() -> Result<i64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let field = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    Ok(field.ok_or("the process has no VmRSS")?.trim().parse::<i64>()? * 1024)
}

fn run(arguments: &[&str]) -> Result<()> {
    let &[device, own_file, peer_file, endpoints, messages, ref mode @ ..] = arguments else {
        return Err(USAGE.into());
    };
    let (Ok(endpoints), Ok(messages), [] | ["early" | "late" | "check" | "ep"]) =
        (endpoints.parse::<u32>(), messages.parse::<u32>(), mode)
    else {
        return Err(USAGE.into());
    };
    let total = u64::from(endpoints) * u64::from(messages);

    let mut peer = Peer::open(device, endpoints)?;
    let mut eps = Vec::new();
    if mode == ["ep"] {
        for e in 0..endpoints {
            eps.push(peer.connect_to_ep(&format!("{own_file}.{e}"), &format!("{peer_file}.{e}"))?);
        }
    }
    publish(own_file, peer.iface.address().to_ucx())?;
    let (device, iface) = peer.await_address(peer_file)?;
    let address = IfaceAddress::from_ucx(&device, &iface)?;

    let (resident_before, start) = (resident_bytes()?, Instant::now());
    if mode == ["late"] {
        peer.receive(total)?;
    }
    while eps.len() < endpoints as usize {
        eps.push(peer.connect(&address)?);
    }
    for seq in 0..messages {
        for (&ep, label) in eps.iter().zip((0..).map(|ep| Label { ep, seq })) {
            if mode == ["check"] {
                peer.check_peer(ep)?;
            }
            peer.retry(|tx| {
                tx.am_bcopy(ep, ID, label.message_len(), |out| label.write_message(out))
            })?;
        }
    }
    peer.receive(total)?;
    eps.iter().try_for_each(|&ep| peer.flush(ep))?;

    let (seconds, growth) = (start.elapsed().as_secs_f64(), resident_bytes()? - resident_before);
    println!(
        r#"{{"received": {total}, "seconds": {seconds:.6}, "resident_growth_bytes": {growth}}}"#
    );
    eprintln!("{}", serde_json::to_string(&peer.iface.tx().counters())?);
    // The other side may still be waiting for its last acks, which background progress sends.
    thread::sleep(Duration::from_secs(1));
    Ok(())
}

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match run(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("peer: {error}");
            ExitCode::FAILURE
        }
    }
}
