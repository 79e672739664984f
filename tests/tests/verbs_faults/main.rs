//! What goes wrong with RDMA devices, through the public API and on the software device.

mod addressing;
mod events;
#[cfg(feature = "rigs")]
mod kernel;
mod queues;
mod setup;
mod warnings;

use uct_ib_ud::{Ep, Iface, Settings};
use ud_tests::softverbs::{DeviceSpec, Fabric};
use ud_tests::station::{Station, eventually, on_device, roce};

/// Stations on the devices "a" and "b", and an endpoint from the first to the second.
struct Pair {
    a: Station,
    b: Station,
    ep: Ep,
    fabric: Fabric,
}

impl Pair {
    fn new(devices: impl IntoIterator<Item = DeviceSpec>) -> Self {
        Self::with(devices, |_| {})
    }

    fn with(devices: impl IntoIterator<Item = DeviceSpec>, adjust: impl Fn(&mut Settings)) -> Self {
        let fabric = Fabric::new(devices);
        let [mut a, mut b] = ["a", "b"].map(|device| {
            let mut settings = on_device(&fabric, device);
            adjust(&mut settings);
            Station::open(&settings)
        });
        let ep = a.connect(&mut b);
        Self { a, b, ep, fabric }
    }

    #[track_caller]
    fn transfer(&mut self) {
        self.a.transfer(self.ep, &mut self.b);
    }

    #[track_caller]
    fn finish(self) {
        drop((self.a, self.b));
        assert_released(&self.fabric);
    }
}

/// A resolver thread that the host has kept waiting may outlast its iface by a moment.
#[track_caller]
fn assert_released(fabric: &Fabric) {
    eventually(|| fabric.report().live.is_empty());
    fabric.assert_clean();
}

fn infiniband_pair() -> [DeviceSpec; 2] {
    [DeviceSpec::infiniband("a", 1), DeviceSpec::infiniband("b", 2)]
}

fn roce_pair() -> [DeviceSpec; 2] {
    [roce("a", 1), roce("b", 2)]
}

#[track_caller]
fn refusal(settings: &Settings) -> String {
    Iface::open(settings).unwrap_err().to_string()
}

#[track_caller]
fn assert_mentions(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "{text:?} lacks {part:?}"));
}
