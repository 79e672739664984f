//! A peer's process is killed in the middle of a transfer, on UDP over loopback.

use std::io::{self, BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use uct_ib_ud::{
    Ep, EpError, Event, Failure, Handler, Iface, IfaceAddress, Message, Settings, Token, Tx,
};
use ud_tests::world::{ID, pattern};

/// Makes this program a peer, when the test starts it again.
const AS_PEER: &str = "UD_TEST_AS_PEER";
const ADDRESS_PREFIX: &str = "address=";
const TIMEOUT: Duration = Duration::from_secs(3);
/// How late a busy machine may make the report.
const SLACK: Duration = Duration::from_secs(2);
const MESSAGE_LEN: usize = 100_000;
const DEPTH: u64 = 4;
const VICTIM: usize = 1;

fn open() -> Iface {
    let mut settings = Settings::default();
    settings.net_devices = vec!["lo".into()];
    settings.timeout = TIMEOUT;
    Iface::open(&settings).unwrap()
}

fn step(iface: &mut Iface, handler: &mut impl Handler) {
    if iface.progress(handler) == 0 {
        thread::sleep(Duration::from_micros(200));
    }
}

fn message(number: u64) -> Vec<u8> {
    pattern(number as _, MESSAGE_LEN)
}

/// Checks each message, and answers with how many it has had.
struct Checker(u64);

impl Handler for Checker {
    fn message(&mut self, tx: &mut Tx<'_>, received: Message<'_>) {
        assert!(received.data() == message(self.0));
        self.0 += 1;
        let count = self.0.to_le_bytes().to_vec();
        tx.am_zcopy(received.ep(), ID, &[], count.into(), Token(0)).unwrap();
    }

    fn event(&mut self, _: &mut Tx<'_>, _: Event) {}
}

/// Serves until standard input closes, so that no peer outlives the test.
fn serve() {
    let (mut iface, mut checker) = (open(), Checker(0));
    println!("{ADDRESS_PREFIX}{}", hex::encode(iface.address().to_bytes()));
    let parent = thread::spawn(|| io::stdin().lines().count());
    while !parent.is_finished() {
        step(&mut iface, &mut checker);
    }
}

struct Peer {
    process: Child,
    address: IfaceAddress,
    ep: Ep,
    sent: u64,
    /// Sends that were reported, with either result.
    ended: u64,
    checked: u64,
}

impl Peer {
    fn start(iface: &mut Iface) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.arg("--nocapture").env(AS_PEER, "1").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let address = BufReader::new(process.stdout.as_mut().unwrap())
            .lines()
            .find_map(|line| hex::decode(line.unwrap().split_once(ADDRESS_PREFIX)?.1).ok());
        let address = IfaceAddress::from_bytes(&address.expect("the peer's address")).unwrap();
        let ep = iface.tx().connect(&address).unwrap();
        Self { process, address, ep, sent: 0, ended: 0, checked: 0 }
    }
}

/// Keeps a stream going to each peer whose endpoint has not failed.
struct Survivor {
    peers: [Peer; 3],
    failures: Vec<EpError>,
}

impl Survivor {
    fn peer(&mut self, ep: Ep) -> &mut Peer {
        self.peers.iter_mut().find(|peer| peer.ep == ep).unwrap()
    }

    #[track_caller]
    fn run_until(&mut self, iface: &mut Iface, limit: Duration, goal: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        while !goal(self) {
            assert!(start.elapsed() < limit, "not within {limit:?}; {:?}", self.failures);
            for peer in &mut self.peers {
                let is_open = self.failures.iter().all(|failure| failure.ep != peer.ep);
                if is_open && peer.sent < peer.checked + DEPTH {
                    let data = message(peer.sent).into();
                    let outcome = iface.tx().am_zcopy(peer.ep, ID, &[], data, Token(peer.sent));
                    peer.sent += u64::from(outcome.is_ok());
                }
            }
            step(iface, self);
        }
    }

    /// Runs until each of `peers` has checked more than was under way.
    #[track_caller]
    fn expect_traffic(&mut self, iface: &mut Iface, peers: &[usize]) {
        let goals = self.peers.each_ref().map(|peer| peer.sent + DEPTH);
        let is_met = |it: &Self| peers.iter().all(|&peer| it.peers[peer].checked >= goals[peer]);
        self.run_until(iface, Duration::from_secs(60), is_met);
    }
}

impl Handler for Survivor {
    fn message(&mut self, _: &mut Tx<'_>, answer: Message<'_>) {
        let peer = self.peer(answer.ep());
        peer.checked += 1;
        assert_eq!(answer.data(), peer.checked.to_le_bytes());
    }

    fn event(&mut self, _: &mut Tx<'_>, event: Event) {
        match event {
            Event::Done(done) => {
                assert!(done.result.is_ok() || done.ep == self.peers[VICTIM].ep);
                assert!(done.buf.is_some());
                self.peer(done.ep).ended += 1;
            }
            Event::Failed(failure) => self.failures.push(failure),
            _ => {}
        }
    }
}

#[test]
fn a_killed_peer_is_named_while_the_others_carry_on() {
    if env::var_os(AS_PEER).is_some() {
        return serve();
    }
    let iface = &mut open();
    let mut survivor = Survivor { peers: [(); 3].map(|()| Peer::start(iface)), failures: vec![] };
    survivor.expect_traffic(iface, &[0, VICTIM, 2]);

    // Something must be unacknowledged at the kill, or soon after, for silence to be a failure.
    let has_room = |it: &Survivor| it.peers[VICTIM].sent < it.peers[VICTIM].checked + DEPTH;
    survivor.run_until(iface, Duration::from_secs(60), has_room);
    survivor.peers[VICTIM].process.kill().unwrap();
    let killed = Instant::now();
    survivor.peers[VICTIM].process.wait().unwrap();
    survivor.expect_traffic(iface, &[0, 2]);
    assert!(survivor.failures.is_empty(), "the others waited for {:?}", survivor.failures);
    let left = (TIMEOUT + SLACK).saturating_sub(killed.elapsed());
    survivor.run_until(iface, left, |it| !it.failures.is_empty());
    survivor.expect_traffic(iface, &[0, 2]);

    let ([failure], victim) = (&survivor.failures[..], &survivor.peers[VICTIM]) else {
        panic!("{:?}", survivor.failures)
    };
    assert_eq!((failure.ep, failure.cause), (victim.ep, Failure::Timeout));
    assert_eq!(failure.peer.as_ref(), Some(&victim.address));
    let name = victim.address.socket_addr().unwrap().to_string();
    assert!(failure.to_string().contains(&name), "{failure}");
    assert_eq!(victim.ended, victim.sent);
    for index in [0, 2] {
        assert!(survivor.peers[index].process.wait().unwrap().success());
    }
}
