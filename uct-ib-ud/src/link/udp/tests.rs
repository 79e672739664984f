use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::net::{Ipv6Addr, UdpSocket};
use std::time::Instant;

use ucs_util::LocalKey;

use super::socket::{Message, Transmit};
use super::*;
use crate::link::Segment;
use crate::link::tester::{Tester, contents, numbered};

fn at(ip: &str) -> Settings {
    let udp_address = Some(ip.parse().unwrap());
    Settings { net_devices: vec!["lo".into()], udp_address, ..Settings::default() }
}

fn small() -> Settings {
    Settings { seg_size: 512, ..at("127.0.0.1") }
}

fn open(settings: &Settings) -> Tester {
    Tester::new(Box::new(UdpLink::open(settings).unwrap()))
}

fn pair(settings: &Settings) -> (Tester, Tester) {
    let (mut a, b) = (open(settings), open(settings));
    a.route(0, b.address());
    (a, b)
}

fn key(address: IfaceAddress) -> u64 {
    let DeviceAddress::Udp { key, .. } = address.device() else { panic!("{address:?}") };
    key
}

/// Loopback delivers during the send, unless a busy kernel puts that off.
fn gather(to: &mut Tester, count: usize) -> Arrivals {
    let (start, mut arrivals) = (Instant::now(), Arrivals::default());
    while arrivals.datagrams.len() < count {
        assert!(start.elapsed().as_secs() < 10, "{} of {count}", arrivals.datagrams.len());
        to.link.receive(&mut to.pool, &mut arrivals);
    }
    arrivals
}

#[track_caller]
fn expect(to: &mut Tester, datagrams: &[Vec<u8>]) -> Arrivals {
    let arrivals = gather(to, datagrams.len());
    assert!(contents(&arrivals) == datagrams);
    arrivals
}

#[test]
fn any_mixture_of_sizes_arrives_whole_and_in_order() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (ip, udp_offload) in [("127.0.0.1", true), ("127.0.0.1", false), ("::1", true)] {
        let (mut a, mut b) = pair(&Settings { udp_offload, ..at(ip) });
        let info = b.link.info().clone();
        assert_eq!((info.mtu, info.safe_mtu), (8184, 8184));
        let source = b.route(0, a.address()).source;
        let mut total = 0;
        for _ in 0..200 {
            let mut batch = Vec::new();
            for _ in 0..rng.usize(1..5) {
                let len = rng.choice([0, 1, 100, 1028, 1029, 1464, 8184]).unwrap();
                batch.extend(numbered(rng.usize(1..50), len));
            }
            batch.truncate(rng.usize(1..=info.rx_capacity.min(200)));
            total += a.send(&batch) as u64;
            let arrivals = expect(&mut b, &batch);
            assert!(arrivals.datagrams.iter().all(|one| one.source.may_be(source)));
            assert!(arrivals.datagrams[0].offset.is_multiple_of(8));
        }
        assert_eq!((a.link.completed(), b.pool.in_use()), (Ticket(total), 0));
    }
}

#[test]
fn sixty_four_full_segments_and_a_short_one_arrive_whole() {
    for len in [500, 1015, 1464] {
        let (mut a, mut b) = pair(&at("127.0.0.1"));
        let batch = [numbered(64, len), numbered(1, 7)].concat();
        assert_eq!(a.send(&batch), 65);
        assert_eq!(expect(&mut b, &batch).buffers.len(), 2);
    }
}

#[test]
fn the_longest_datagram_of_each_ip_version_arrives() {
    for (ip, mtu) in [("127.0.0.1", 65_499), ("::1", 65_479)] {
        let (mut a, mut b) = pair(&Settings { seg_size: usize::MAX, ..at(ip) });
        assert_eq!(a.link.info().mtu, mtu);
        a.send(&numbered(2, mtu.into()));
        expect(&mut b, &numbered(2, mtu.into()));
    }
}

#[test]
fn the_socket_holds_its_stated_capacity() {
    for seg_size in [512, 1472, 4096, 8192] {
        let settings =
            Settings { seg_size, udp_offload: false, udp_buffer_size: 1 << 17, ..small() };
        let (mut a, mut b) = pair(&settings);
        let batch = numbered(b.link.info().rx_capacity, seg_size - KEY_LEN);
        a.send(&batch);
        expect(&mut b, &batch);
    }
}

#[test]
fn a_refused_segmented_send_goes_again_unsegmented() {
    let link = UdpLink::open(&small()).unwrap();
    // The kernel refuses to segment for a socket that sends no checksums.
    link.socket.set_option(libc::SOL_SOCKET, libc::SO_NO_CHECK, 1).unwrap();
    let (mut a, mut b) = (Tester::new(Box::new(link)), open(&small()));
    a.route(0, b.address());
    for _ in 0..2 {
        assert_eq!(a.send(&numbered(10, 500)), 10);
        assert_eq!(expect(&mut b, &numbered(10, 500)).buffers.len(), 10);
    }
}

#[test]
fn peers_that_cannot_be_reached_leave_the_others_alone() {
    let link = UdpLink::open(&at("::1")).unwrap();
    link.socket.set_option(libc::SOL_IPV6, libc::IPV6_MTU, 1280).unwrap();
    let (mut a, mut b) = (Tester::new(Box::new(link)), open(&at("::1")));
    // Connected to itself, it keeps its port but draws "port unreachable" for anyone else.
    let deaf = UdpSocket::bind("[::1]:0").unwrap();
    deaf.connect(deaf.local_addr().unwrap()).unwrap();
    a.route(0, b.address());
    a.route(1, iface_address(deaf.local_addr().unwrap(), 1));
    a.route(2, b.address());
    a.route(3, b.address());
    a.link.close_route(RouteId(3));
    let good = numbered(6, 100);
    // The second and third draw EMSGSIZE, alone and as a run; the last two are never sent.
    let bad = [(1, 100, 2), (2, 2000, 1), (2, 2000, 3), (2, 9000, 1), (3, 100, 2)];
    let mut batch = vec![(0, good[0].clone())];
    for ((route, len, count), next) in bad.into_iter().zip(&good[1..]) {
        batch.extend(numbered(count, len).into_iter().map(|bytes| (route, bytes)));
        batch.push((0, next.clone()));
    }
    for _ in 0..2 {
        assert_eq!(a.send_to(&batch), batch.len());
        expect(&mut b, &good);
    }
    b.route(0, a.address());
    b.send(&good);
    expect(&mut a, &good);
    assert_eq!(a.link.next_deadline(), None);
}

/// Takes as many messages as its script says, or fails with the given `errno`.
struct Scripted {
    script: RefCell<VecDeque<Result<usize, i32>>>,
    ports: RefCell<Vec<u16>>,
}

impl Transmit for Scripted {
    fn transmit(&self, messages: &[Message<'_>], _: &[IoSlice<'_>]) -> io::Result<usize> {
        let step = self.script.borrow_mut().pop_front().expect("one call too many");
        let sent = step.map_err(io::Error::from_raw_os_error)?;
        self.ports.borrow_mut().extend(messages[..sent].iter().map(|one| one.ends.remote.port()));
        Ok(sent)
    }
}

/// Sends one datagram on each of `routes`. Gives the number taken and the routes that were served.
#[allow(unsafe_code)]
fn scripted(routes: &[u16], script: &[Result<usize, i32>]) -> (usize, Vec<u16>) {
    let mut sender = Sender::new(1000, true);
    let mut batch = Vec::new();
    for &port in routes {
        let ends = Ends { remote: ([127, 0, 0, 1], port).into(), local: None };
        let route = RouteId(port.into());
        *sender.route(route) = Some(Destination { ends, key: [0; 8], refuses_segments: false });
        batch.push(Outgoing { route, ..Outgoing::EMPTY });
    }
    let socket =
        Scripted { script: RefCell::new(script.to_vec().into()), ports: RefCell::default() };
    // SAFETY: the payloads are empty.
    let taken = unsafe { sender.send(&socket, &batch) };
    assert!(socket.script.borrow().is_empty());
    (taken, socket.ports.take())
}

#[test]
fn an_error_loses_only_its_own_datagram() {
    for errno in [libc::ENOBUFS, libc::EPERM, libc::ENETUNREACH, libc::EMSGSIZE] {
        assert_eq!(scripted(&[1, 2, 3, 4], &[Ok(1), Err(errno), Ok(2)]), (4, vec![1, 3, 4]));
        assert_eq!(scripted(&[1, 1, 2], &[Err(errno), Err(errno), Ok(1), Ok(1)]), (3, vec![1, 2]));
    }
}

#[test]
fn a_full_socket_takes_fewer_datagrams() {
    assert_eq!(scripted(&[1], &[Err(libc::EAGAIN)]), (0, vec![]));
    assert_eq!(scripted(&[1, 1, 2, 3], &[Ok(1), Err(libc::EAGAIN)]), (2, vec![1]));
    let full = Err(libc::EAGAIN);
    assert_eq!(scripted(&[1, 1, 1], &[Err(libc::EIO), Ok(1), full, full]), (1, vec![1]));
}

#[test]
fn only_the_route_that_refused_stops_segmenting() {
    let script = [Err(libc::EIO), Ok(1), Ok(1), Ok(3)];
    assert_eq!(scripted(&[1, 1, 2, 2, 1, 1], &script), (6, vec![1, 1, 2, 1, 1]));
}

/// Checks each message against the strictest limits of any kernel, and counts them.
#[derive(Default)]
struct Strict(Cell<usize>);

impl Transmit for Strict {
    fn transmit(&self, messages: &[Message<'_>], parts: &[IoSlice<'_>]) -> io::Result<usize> {
        const ETHERNET_HEADER: usize = 14;
        for message in messages {
            let parts = &parts[message.parts.clone()];
            let packet = IPV6_UDP_HEADERS + parts.iter().map(|part| part.len()).sum::<usize>();
            assert!(parts.len() <= libc::UIO_MAXIOV as usize);
            if let Some(size) = message.segment_size {
                assert!(packet <= 64 * usize::from(size), "{packet} bytes in segments of {size}");
                assert!(ETHERNET_HEADER + packet < 1 << 16);
            }
        }
        self.0.set(self.0.get() + messages.len());
        Ok(messages.len())
    }
}

#[test]
#[allow(unsafe_code)]
fn segmented_sends_keep_within_the_limits_of_every_kernel() {
    let (mut sender, bytes) = (Sender::new(9000, true), [0; 9000]);
    let ends = Ends { remote: (Ipv6Addr::LOCALHOST, 1).into(), local: None };
    *sender.route(RouteId(0)) = Some(Destination { ends, key: [0; 8], refuses_segments: false });
    let of =
        |len| Outgoing { payload: Segment::new(&bytes[..len], LocalKey(0)), ..Outgoing::EMPTY };
    for len in (1..100).chain(1000..1040).chain([1224, 1464, 8184, 9000]) {
        let most = send::run_capacity(len);
        for (full, last) in
            [most - 1, most, 64, 200].into_iter().flat_map(|n| [(n, 0), (n, len - 1)])
        {
            let (batch, socket) =
                ([vec![of(len); full], vec![of(last)]].concat(), Strict::default());
            // SAFETY: `bytes` outlives the call.
            assert_eq!(unsafe { sender.send(&socket, &batch) }, batch.len());
            assert!(socket.0.get() <= batch.len().div_ceil(most));
        }
    }
    assert_eq!([500, 1464, 8184].map(send::run_capacity), [63, 44, 7]);
}

#[test]
fn a_run_above_the_mtu_does_not_end_segmenting() {
    for errno in [libc::EINVAL, libc::EMSGSIZE] {
        let alone = Err(libc::EMSGSIZE);
        let script = [Err(errno), alone, alone, Ok(2)];
        assert_eq!(scripted(&[1, 1, 2, 1, 1], &script), (5, vec![2, 1]));
    }
}

#[test]
fn datagrams_without_the_key_or_above_the_mtu_are_foreign() {
    for udp_offload in [true, false] {
        let mut b = open(&Settings { udp_offload, ..small() });
        let stranger = UdpSocket::bind("127.0.0.1:0").unwrap();
        let key = key(b.address()).to_le_bytes();
        let keyed = |bytes: &[u8]| [&key, bytes].concat();
        for bytes in [vec![], key[..7].to_vec(), vec![0; 100], keyed(&[0; 505]), keyed(&[5])] {
            stranger.send_to(&bytes, b.address().socket_addr().unwrap()).unwrap();
        }
        assert_eq!(expect(&mut b, &[vec![5]]).foreign, 4);
    }
}

#[test]
fn a_wildcard_answers_from_each_address_and_publishes_a_real_one() {
    let cases =
        [("0.0.0.0", "127.0.0.2"), ("0.0.0.0", "127.0.0.3"), ("::", "127.0.0.2"), ("::", "::1")];
    for (wildcard, asked) in cases {
        let mut server = open(&at(wildcard));
        let published = server.address().socket_addr().unwrap();
        assert!(published.ip().is_loopback());
        assert_eq!(usize::from(server.link.info().safe_mtu), SAFE_MTU);
        let asked = SocketAddr::new(asked.parse().unwrap(), published.port());
        let mut client = open(&at(if asked.is_ipv4() { "127.0.0.4" } else { "::1" }));
        let expected = client.route(0, iface_address(asked, key(server.address()))).source;
        client.send(&numbered(1, 8));
        let request = gather(&mut server, 1);
        let heard = Some(&request.buffers[0][..]);
        let route = server.link.open_route(RouteId(0), &client.address(), PathIndex(0), heard);
        assert!(route.unwrap().source.may_be(request.datagrams[0].source));
        for count in [1, 5] {
            server.send(&numbered(count, 100));
            assert!(
                expect(&mut client, &numbered(count, 100)).datagrams[0].source.may_be(expected)
            );
        }
    }
}

#[test]
fn a_wildcard_that_speaks_first_is_recognised_by_its_published_address() {
    for wildcard in ["0.0.0.0", "::"] {
        let (mut a, mut b) = (open(&at(wildcard)), open(&at("127.0.0.2")));
        a.route(0, b.address());
        a.send(&numbered(1, 8));
        assert!(gather(&mut b, 1).datagrams[0].source.may_be(b.route(0, a.address()).source));
    }
}

#[test]
fn mistakes_are_named() {
    let refusal = |settings| UdpLink::open(&settings).err().unwrap().to_string();
    assert!(refusal(Settings { seg_size: 100, ..small() }).contains("seg_size is 100"));
    let mut a = open(&small());
    let udp_port = a.address().socket_addr().unwrap().port();
    assert!(refusal(Settings { udp_port, ..small() }).starts_with("bind failed on UDP 127.0.0.1:"));
    let other_version = open(&at("::1")).address();
    for to in [other_version, crate::sim::NodeId(1).address()] {
        let route = a.link.open_route(RouteId(0), &to, PathIndex(0), None);
        assert!(matches!(route, Err(Error::Unreachable(_))));
    }
}

#[test]
fn the_survey_gives_the_choice_and_the_remedy_for_small_buffers() {
    let settings = Settings { udp_address: None, udp_buffer_size: 1 << 31, ..small() };
    let survey = udp_survey(&settings).unwrap();
    assert_eq!(survey.chosen.unwrap().ip.to_string(), "127.0.0.1");
    assert_eq!(survey.reason, "it was named");
    assert!(survey.advice[0].contains("net.core.rmem_max=2147483648"));
}
