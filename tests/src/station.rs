//! Ifaces with their own device, driver and lifetime, for tests that control all three.

use std::net::Ipv4Addr;
use std::thread;
use std::time::{Duration, Instant};

use uct_ib_ud::progress::{AsyncProgress, ThreadProgress};
use uct_ib_ud::{
    Buf, DeviceEvent, Done, Ep, EpError, Event, Flush, Handler, Iface, LinkChoice, Message, Notify,
    SendError, Settings, Tx,
};

use crate::softverbs::{DeviceSpec, Fabric, Gid};
use crate::world::{ID, pattern};

/// How long anything may take on a busy host.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Settings for UDP on loopback.
pub fn on_loopback() -> Settings {
    let mut settings = Settings::default();
    (settings.link, settings.udp_address) = (LinkChoice::Udp, Some(Ipv4Addr::LOCALHOST.into()));
    settings
}

/// Settings for one device of `fabric`.
pub fn on_device(fabric: &Fabric, device: &str) -> Settings {
    let mut settings = Settings::default();
    (settings.link, settings.net_devices) = (LinkChoice::Verbs, vec![device.into()]);
    settings.verbs_library = Some(fabric.library().into());
    settings
}

/// A RoCE v2 device at `192.0.2.host`.
pub fn roce(name: &str, host: u8) -> DeviceSpec {
    DeviceSpec::roce(name, [Some(Gid::v2_ipv4([192, 0, 2, host]))])
}

/// Calls `holds` until it is true.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        thread::sleep(Duration::from_micros(100));
    }
}

/// All that a handler was told, with messages kept in the buffers that they came in.
#[derive(Debug, Default)]
#[allow(missing_docs)]
pub struct Log {
    pub messages: Vec<Buf>,
    pub connected: Vec<Ep>,
    pub done: Vec<Done>,
    pub failed: Vec<EpError>,
    pub device: Vec<DeviceEvent>,
}

impl Handler for Log {
    fn message(&mut self, _: &mut Tx<'_>, message: Message<'_>) {
        self.messages.push(message.keep());
    }

    fn event(&mut self, _: &mut Tx<'_>, event: Event) {
        match event {
            Event::Connected { ep, .. } => self.connected.push(ep),
            Event::Done(done) => self.done.push(done),
            Event::Failed(error) => self.failed.push(error),
            Event::Device(event) => self.device.push(event),
            other => panic!("nothing here causes {other:?}"),
        }
    }
}

/// An iface and its log.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Station {
    pub iface: Iface,
    pub log: Log,
}

impl Station {
    /// Opens one on the background thread.
    #[track_caller]
    pub fn open(settings: &Settings) -> Self {
        Self::open_with(settings, &ThreadProgress::default())
    }

    /// Opens one on `driver`.
    #[track_caller]
    pub fn open_with(settings: &Settings, driver: &dyn AsyncProgress) -> Self {
        Self { iface: Iface::open_with(settings, driver).unwrap(), log: Log::default() }
    }

    /// Makes progress until there is none to make.
    pub fn poll(&mut self) {
        while self.iface.progress(&mut self.log) > 0 {}
    }

    /// Polls this and `peer` until `holds` is true of them.
    #[track_caller]
    pub fn run(&mut self, peer: &mut Self, mut holds: impl FnMut(&mut Self, &mut Self) -> bool) {
        eventually(|| {
            self.poll();
            peer.poll();
            holds(self, peer)
        });
    }

    /// Starts to connect to `peer`.
    #[track_caller]
    pub fn dial(&mut self, peer: &Self) -> Ep {
        self.iface.tx().connect(&peer.iface.address()).unwrap()
    }

    /// Connects to `peer`.
    #[track_caller]
    pub fn connect(&mut self, peer: &mut Self) -> Ep {
        let ep = self.dial(peer);
        self.run(peer, |this, _| {
            assert!(this.log.failed.iter().all(|error| error.ep != ep), "{:?}", this.log.failed);
            this.log.connected.contains(&ep)
        });
        ep
    }

    /// Sends unless there is back-pressure.
    #[track_caller]
    pub fn try_send(&mut self, ep: Ep, data: &[u8]) -> bool {
        match self.iface.tx().am_short(ep, ID, data) {
            Err(SendError::NoResource) => false,
            sent => sent.map(|()| true).unwrap(),
        }
    }

    /// Whether all that was sent on `ep` is acknowledged.
    #[track_caller]
    pub fn is_flushed(&mut self, ep: Ep) -> bool {
        self.iface.tx().flush(ep, Notify::NONE).unwrap() == Flush::Done
    }

    /// Sends short, inline, whole-datagram and fragmented messages, and checks that `peer` gets
    /// those alone, in order.
    #[track_caller]
    pub fn transfer(&mut self, ep: Ep, peer: &mut Self) {
        let lens = [0, 8, 30, 200, 1000, 4000, 20_000].into_iter().cycle().take(42);
        let messages: Vec<_> = (0..).zip(lens).map(|(number, len)| pattern(number, len)).collect();
        let mut unsent = messages.iter().peekable();
        self.run(peer, |this, peer| {
            while unsent.next_if(|data| this.try_send(ep, data)).is_some() {}
            peer.log.messages.len() >= messages.len() && this.is_flushed(ep)
        });
        assert!(peer.log.messages == messages, "the messages differ");
        peer.log.messages.clear();
    }
}
