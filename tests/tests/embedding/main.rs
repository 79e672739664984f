//! The library inside someone else's program, on UDP and on the software verbs device.

mod drivers;
mod lifetimes;
#[allow(unsafe_code)]
mod os;
mod process;
mod sleeping;

use uct_ib_ud::Settings;
use ud_tests::softverbs::Fabric;
use ud_tests::station::{Station, eventually, on_device, on_loopback, roce};

/// Where stations open: on a RoCE fabric of two devices, or on loopback.
struct Link(Option<Fabric>);

impl Link {
    fn udp() -> Self {
        Self(None)
    }

    fn verbs() -> Self {
        Self(Some(Fabric::new([roce("a", 1), roce("b", 2)])))
    }

    fn settings(&self) -> [Settings; 2] {
        ["a", "b"].map(|device| {
            let mut settings = self.0.as_ref().map_or_else(on_loopback, |it| on_device(it, device));
            settings.rx_queue_len = 256;
            settings
        })
    }

    fn stations(&self) -> [Station; 2] {
        self.settings().each_ref().map(Station::open)
    }

    /// Runs `test`, after which nothing may be left on the device.
    fn run(self, test: fn(&Self)) {
        test(&self);
        if let Some(fabric) = self.0 {
            eventually(|| fabric.report().live.is_empty());
            fabric.assert_clean();
        }
    }
}

/// Makes a test for each link from each function, and has `$runner` call it.
macro_rules! on_each_link {
    ($runner:path: $($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn udp() {
                $runner(|| crate::Link::udp().run(super::$test));
            }

            #[test]
            fn verbs() {
                $runner(|| crate::Link::verbs().run(super::$test));
            }
        }
    )*};
}
use on_each_link;

fn in_this_process(test: fn()) {
    test();
}

/// Runs the calling test again in a process where it is alone.
fn in_own_process(test: fn()) {
    const MARK: &str = "UD_TEST_ALONE";
    if std::env::var_os(MARK).is_some() {
        return test();
    }
    let name = std::thread::current().name().unwrap().to_owned();
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    let output = command.args(["--exact", "--nocapture", &name]).env(MARK, "1").output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    println!("{said}");
    assert!(output.status.success() && said.contains(" 1 passed"), "{}", output.status);
}
