//! Faults that the kernel's Soft-RoCE can be made to have. These run in `rigs/rxe-vm` only.

use std::process::{Child, Command};
use std::time::Duration;
use std::{env, fs, thread};

use uct_ib_ud::{DeviceEvent, Ep, Failure, LinkChoice, Settings, Token};
use ud_tests::station::{Station, eventually};
use ud_tests::world::{ID, pattern};

use crate::{assert_mentions, refusal, warnings};

const MESSAGES: usize = 24;
const SHORT_TIMEOUT: Duration = Duration::from_secs(3);

fn message(number: usize) -> Vec<u8> {
    pattern(number as u64, 30_000)
}

fn start(script: &str) -> Child {
    let mac = fs::read_to_string("/sys/class/net/net0/address").unwrap_or_default();
    assert_eq!(mac.trim(), "02:00:00:00:00:01", "this changes the network: run it in rxe-vm");
    Command::new("sh").args(["-ec", script]).spawn().unwrap()
}

#[track_caller]
fn run(script: &str) {
    assert!(start(script).wait().unwrap().success(), "{script}");
}

/// Starting a program is slow in the guest, so one `ip` takes all the commands.
#[track_caller]
fn ip(commands: &[String]) {
    run(&format!("echo '{}' | ip -batch -", commands.join("\n")));
}

fn on(device: &str) -> Settings {
    let mut settings = Settings::default();
    (settings.link, settings.net_devices) = (LinkChoice::Verbs, vec![device.into()]);
    settings
}

/// One end of a veth pair that a test has to itself, and the Soft-RoCE device on it.
#[derive(Clone, Copy)]
struct End {
    wire: u8,
    host: u8,
}

impl End {
    /// Each test names a different `wire`.
    fn pair(wire: u8) -> [Self; 2] {
        let ends @ [a, b] = [1, 2].map(|host| Self { wire, host });
        let mut commands = vec![format!("link add {} type veth peer name {}", a.net(), b.net())];
        for end in ends {
            let (net, table) = (end.net(), end.table());
            commands.push(format!("link set {net} address {} mtu 9000 up", end.mac()));
            commands.push(format!("rule add pref 50 oif {net} lookup {table}"));
            commands.extend(end.addressing());
        }
        ip(&commands);
        for end in ends {
            fs::write(format!("/proc/sys/net/ipv4/conf/{}/accept_local", end.net()), "1").unwrap();
            end.add_device();
        }
        ends
    }

    fn net(self) -> String {
        format!("net{}", self.table())
    }

    fn device(self) -> String {
        format!("rxe{}", self.table())
    }

    fn table(self) -> String {
        format!("{}{}", 1 + self.wire, self.host)
    }

    fn ip(self) -> String {
        format!("10.77.{}.{}", self.wire, self.host)
    }

    fn mac(self) -> String {
        format!("02:00:00:00:{:02}:{:02}", self.wire, self.host)
    }

    /// Both addresses are local, so it takes a route to send over the wire.
    fn addressing(self) -> [String; 3] {
        let (net, far) = (self.net(), Self { host: 3 - self.host, ..self });
        [
            format!("addr replace {}/24 dev {net}", self.ip()),
            format!("neigh replace {} lladdr {} dev {net}", far.ip(), far.mac()),
            format!("route replace {} dev {net} table {}", far.ip(), self.table()),
        ]
    }

    fn add_device(self) {
        run(&format!("rdma link add {} type rxe netdev {}", self.device(), self.net()));
    }

    /// Whether the kernel lets programs open the device.
    fn is_offered(self) -> bool {
        let nodes = fs::read_dir("/sys/class/infiniband_verbs").unwrap().flatten();
        let mut names = nodes.flat_map(|node| fs::read_to_string(node.path().join("ibdev")));
        names.any(|name| name.trim() == self.device())
    }

    fn open(self, timeout: Duration) -> Station {
        let mut settings = on(&self.device());
        settings.timeout = timeout;
        let station = Station::open(&settings);
        assert_mentions(&station.iface.capabilities().description, &[&self.ip()]);
        station
    }
}

/// Two stations with a transfer under way from the first to the second.
struct Transfer {
    a: Station,
    b: Station,
    ep: Ep,
}

impl Transfer {
    /// Half the messages are sent before `fault`, and half after.
    fn across(ends: [End; 2], timeout: Duration, fault: impl FnOnce()) -> Self {
        let [mut a, mut b] = ends.map(|end| end.open(timeout));
        let ep = a.connect(&mut b);
        let mut send = |number| {
            let data = message(number).into();
            a.iface.tx().am_zcopy(ep, ID, &[], data, Token(number as u64)).unwrap();
        };
        (0..MESSAGES / 2).for_each(&mut send);
        fault();
        (MESSAGES / 2..MESSAGES).for_each(send);
        Self { a, b, ep }
    }

    /// Runs until the sender has asked in vain a few times.
    #[track_caller]
    fn stall(&mut self) {
        let probes = self.a.iface.tx().counters().probes_sent;
        self.a.run(&mut self.b, |a, _| {
            assert!(a.log.done.len() < MESSAGES, "the fault had no effect: {:?}", a.log.failed);
            a.iface.tx().counters().probes_sent >= probes + 3
        });
    }

    #[track_caller]
    fn succeed(&mut self) {
        let Self { a, b, ep } = self;
        a.run(b, |a, _| a.log.done.len() == MESSAGES);
        assert!(a.log.done.iter().all(|done| done.result.is_ok()), "{:?}", a.log.failed);
        a.run(b, |_, b| b.log.messages.len() >= MESSAGES);
        assert!(b.log.messages.drain(..).eq((0..MESSAGES).map(message)));
        a.transfer(*ep, b);
    }

    /// Checks that each send ends once, and that what succeeded arrived. Returns the cause.
    #[track_caller]
    fn fail(&mut self) -> Failure {
        let Self { a, b, .. } = self;
        a.run(b, |a, _| a.log.done.len() >= MESSAGES);
        let mut tokens = Vec::from_iter(a.log.done.iter().map(|done| done.token.0));
        tokens.sort_unstable();
        assert!(tokens.into_iter().eq(0..MESSAGES as u64));
        let succeeded = a.log.done.iter().filter(|done| done.result.is_ok()).count();
        assert!(succeeded < MESSAGES, "the fault had no effect");
        a.run(b, |a, b| !a.log.failed.is_empty() && b.log.messages.len() >= succeeded);
        assert!((0..).zip(&b.log.messages).all(|(it, got)| *got == message(it)));
        a.log.failed[0].cause
    }
}

#[test]
fn a_network_device_that_goes_down_and_up_loses_nothing() {
    let ends = End::pair(1);
    for end in ends {
        let set = |state| format!("link set {} {state}", end.net());
        let mut transfer =
            Transfer::across(ends, Settings::default().timeout, || ip(&[set("down")]));
        transfer.stall();
        assert_mentions(&refusal(&on(&end.device())), &[&end.device(), "is down"]);
        ip(&[&[set("up")][..], &ends[0].addressing(), &ends[1].addressing()].concat());
        transfer.succeed();
        let events = &if end.host == 1 { transfer.a } else { transfer.b }.log.device;
        assert!(events.contains(&DeviceEvent::PortDown), "{events:?}");
        assert!(events.contains(&DeviceEvent::PortUp), "{events:?}");
    }
}

#[test]
fn an_address_that_returns_at_another_gid_index_loses_nothing() {
    warnings::collect();
    let ends = End::pair(2);
    for end in ends {
        let (net, address) = (end.net(), end.ip());
        let remove = || ip(&[format!("addr del {address}/24 dev {net}")]);
        let mut transfer = Transfer::across(ends, Settings::default().timeout, remove);
        transfer.stall();
        let usurper = format!("10.78.2.{}/32 dev {net}", end.host);
        ip(&[&[format!("addr add {usurper}")][..], &end.addressing()].concat());
        transfer.succeed();
        ip(&[format!("addr del {usurper}")]);
        let events = &if end.host == 1 { transfer.a } else { transfer.b }.log.device;
        assert!(events.contains(&DeviceEvent::GidChanged), "{events:?}");
    }
    // Each send from a GID that has gone stops the whole queue pair.
    let restart = format!("restarted the queue pair \"{}:1\"", ends[0].device());
    assert_mentions(&warnings::text(), &[&restart]);
}

#[test]
fn an_address_that_is_replaced_fails_its_endpoints_and_is_named() {
    let ends @ [end, _] = End::pair(3);
    let (net, address) = (end.net(), end.ip());
    let replace =
        [format!("addr del {address}/24 dev {net}"), format!("addr add 10.77.3.9/24 dev {net}")];
    let mut transfer = Transfer::across(ends, SHORT_TIMEOUT, || ip(&replace));
    assert_eq!(transfer.fail(), Failure::Timeout);
    let (a, mut stranger) = (&mut transfer.a, Station::open(&on("rxe1")));
    let ep = a.dial(&stranger);
    a.run(&mut stranger, |a, _| a.log.failed.len() == 2);
    assert_eq!((a.log.failed[1].ep, a.log.failed[1].cause), (ep, Failure::Unreachable));
    assert_mentions(&a.log.failed[1].to_string(), &[&end.device(), &address, "no longer has"]);
}

#[test]
fn an_mtu_that_shrinks_is_named_as_the_cause() {
    let ends @ [end, _] = End::pair(4);
    let shrink = || ip(&[format!("link set {} mtu 1500", end.net())]);
    let mut transfer = Transfer::across(ends, SHORT_TIMEOUT, shrink);
    assert_eq!(transfer.fail(), Failure::PathMtu);
    let mut fresh = end.open(Settings::default().timeout);
    let ep = fresh.connect(&mut transfer.b);
    transfer.b.log.messages.clear();
    fresh.transfer(ep, &mut transfer.b);
}

/// Checks that `deletion`, which waits for the device's users, ends once `users` are gone.
#[track_caller]
fn assert_awaited(mut deletion: Child, users: impl Sized) {
    assert_eq!(deletion.try_wait().unwrap(), None);
    drop(users);
    eventually(|| deletion.try_wait().unwrap().is_some());
    assert!(deletion.wait().unwrap().success());
}

/// Soft-RoCE cannot take a device from its users, and raises no event.
#[test]
fn a_deleted_device_serves_its_iface_to_the_end_and_can_be_added_again() {
    let ends @ [end, _] = End::pair(5);
    let mut deletion = None;
    let mut transfer = Transfer::across(ends, Settings::default().timeout, || {
        deletion = Some(start(&format!("rdma link delete {}", end.device())));
        eventually(|| !end.is_offered());
    });
    transfer.succeed();
    assert_mentions(&refusal(&on(&end.device())), &["no active RDMA port matches", &end.device()]);
    let Transfer { a, mut b, .. } = transfer;
    assert_awaited(deletion.unwrap(), a);

    end.add_device();
    let mut a = end.open(Settings::default().timeout);
    let ep = a.connect(&mut b);
    a.transfer(ep, &mut b);
}

#[test]
fn a_deleted_network_device_fails_its_endpoints_and_is_released() {
    let ends @ [end, _] = End::pair(6);
    let mut deletion = None;
    let mut transfer = Transfer::across(ends, SHORT_TIMEOUT, || {
        deletion = Some(start(&format!("ip link delete {}", end.net())));
        eventually(|| !end.is_offered());
    });
    assert_eq!(transfer.fail(), Failure::Timeout);
    assert_awaited(deletion.unwrap(), transfer);
}

/// The limit is the whole process's, so the test starts itself again without the right to pass it.
#[test]
fn a_small_memlock_limit_is_named_or_lived_within() {
    const IS_LIMITED: &str = "UD_TEST_LIMITED";
    if env::var_os(IS_LIMITED).is_none() {
        let (program, test) = (env::current_exe().unwrap(), thread::current());
        let (program, test) = (program.display(), test.name().unwrap());
        return run(&format!("{IS_LIMITED}=1 setpriv --bounding-set -ipc_lock '{program}' {test}"));
    }
    let limit = |bytes| rlimit::Resource::MEMLOCK.set(bytes, rlimit::INFINITY).unwrap();
    for bytes in [0, 64 << 10] {
        limit(bytes);
        let allowed = format!("memlock allows {bytes}");
        assert_mentions(&refusal(&on("rxe0")), &["rxe0", "bytes must be locked", &allowed]);
    }
    // The usual default, which is less than the two receive queues would take.
    limit(8 << 20);
    let [mut a, mut b] = ["rxe0", "rxe1"].map(|device| Station::open(&on(device)));
    let ep = a.connect(&mut b);
    a.transfer(ep, &mut b);
    let error = a.iface.tx().alloc(8 << 20).unwrap_err().to_string();
    assert_mentions(&error, &["ibv_reg_mr", "memlock allows 8388608"]);
    a.transfer(ep, &mut b);
}
