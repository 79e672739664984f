use std::net::UdpSocket;
use std::task::Poll;
use std::time::Duration;

use ucs_util::Time;

use super::*;

const PATIENCE: Duration = Duration::from_secs(10);

fn iface(socket: &str) -> IfaceAddress {
    iface_address(socket.parse().unwrap(), 0x1122_3344_5566_7788)
}

fn door(address: &str) -> Door {
    Door::bind(address.parse().unwrap()).unwrap()
}

fn plain_socket() -> UdpSocket {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn until<T>(mut step: impl FnMut() -> Poll<T>) -> T {
    let start = Instant::now();
    loop {
        if let Poll::Ready(value) = step() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE);
    }
}

fn serve_one(door: &mut Door) {
    until(|| match door.serve(&iface("127.0.0.1:7"), None) {
        0 => Poll::Pending,
        _ => Poll::Ready(()),
    });
}

fn read(socket: &UdpSocket) -> (Packet, SocketAddr) {
    let mut buffer = [0; 256];
    let (len, from) = socket.recv_from(&mut buffer).unwrap();
    assert!(len <= REQUEST_LEN);
    (Packet::parse(&buffer[..len]).unwrap(), from)
}

fn ask(door: &mut Door, client: &UdpSocket, nonce: u8, cookie: Cookie) -> Body {
    let request = Packet { nonce: Nonce([nonce; 8]), body: Body::Request(cookie) };
    client.send_to(&request.emit(), door.local_addr()).unwrap();
    serve_one(door);
    let (reply, _) = read(client);
    assert_eq!(reply.nonce, request.nonce);
    reply.body
}

#[test]
fn a_lookup_learns_the_address_that_it_can_reach() {
    let (fixed, verbs) = (iface("127.0.0.1:7"), "000500:563412".parse().unwrap());
    for (bound, asked, address, udp_address, expected) in [
        ("127.0.0.1:0", "127.0.0.1", fixed, None, fixed),
        ("[::1]:0", "::1", verbs, Some("::"), verbs),
        ("0.0.0.0:0", "127.0.0.2", fixed, Some("127.0.0.1"), fixed),
        ("0.0.0.0:0", "127.0.0.2", fixed, Some("0.0.0.0"), iface("127.0.0.2:7")),
        ("127.0.0.3:0", "127.0.0.3", fixed, Some("0.0.0.0"), iface("127.0.0.3:7")),
        ("[::]:0", "127.0.0.2", fixed, Some("::"), iface("127.0.0.2:7")),
        ("[::]:0", "::1", fixed, Some("::"), iface("[::1]:7")),
        ("[::]:0", "::1", fixed, Some("0.0.0.0"), fixed),
    ] {
        let mut door = door(bound);
        let asked = SocketAddr::new(asked.parse().unwrap(), door.local_addr().port());
        let mut lookup = Lookup::start(asked).unwrap();
        let learnt = until(|| {
            door.serve(&address, udp_address.map(|ip| ip.parse().unwrap()));
            lookup.poll(Time(0))
        });
        assert_eq!(learnt, Ok(expected));
    }
}

#[test]
fn a_cookie_serves_only_its_own_client_and_nonce_for_a_while() {
    let (mut door, client) = (door("127.0.0.1:0"), plain_socket());
    let Body::Challenge(cookie) = ask(&mut door, &client, 1, Cookie::default()) else { panic!() };
    assert!(matches!(ask(&mut door, &plain_socket(), 1, cookie), Body::Challenge(_)));
    assert!(matches!(ask(&mut door, &client, 2, cookie), Body::Challenge(_)));
    for valid in [true, true, false] {
        assert_eq!(matches!(ask(&mut door, &client, 1, cookie), Body::Answer(_)), valid);
        door.opened -= Duration::from_secs(COOKIE_PERIOD_SECS);
    }
}

#[test]
fn only_a_request_of_full_length_gets_a_reply() {
    let (mut door, client) = (door("127.0.0.1:0"), plain_socket());
    let packet = |body| Packet { nonce: Nonce([9; 8]), body }.emit();
    let request = packet(Body::Request(Cookie::default()));
    let challenge = packet(Body::Challenge(Cookie::default()));
    for bytes in [&[], &request[..REQUEST_LEN - 1], &challenge, &[0xff; 500]] {
        client.send_to(bytes, door.local_addr()).unwrap();
        serve_one(&mut door);
    }
    assert!(matches!(ask(&mut door, &client, 1, Cookie::default()), Body::Challenge(_)));
}

#[test]
fn one_call_serves_a_bounded_number() {
    let (mut door, client) = (door("127.0.0.1:0"), plain_socket());
    for _ in 0..=MAX_PER_CALL {
        client.send_to(&[], door.local_addr()).unwrap();
    }
    assert!(door.serve(&iface("127.0.0.1:7"), None) <= MAX_PER_CALL);
    serve_one(&mut door);
}

#[test]
fn a_lookup_backs_off_and_ignores_stray_answers() {
    let server = plain_socket();
    let mut lookup = Lookup::start(server.local_addr().unwrap()).unwrap();
    for pause in [10, 20, 40, 80, 160, 320, 640, 1000, 1000].map(Duration::from_millis) {
        let now = lookup.next_deadline();
        assert!(lookup.poll(now).is_pending());
        assert!((pause / 2..=pause * 3 / 2).contains(&(lookup.next_deadline() - now)));
    }
    let (Packet { nonce, .. }, client) = read(&server);
    let stray = Nonce(nonce.0.map(|byte| !byte));
    for (nonce, socket) in [(stray, "127.0.0.1:8"), (nonce, "127.0.0.1:7")] {
        let answer = Packet { nonce, body: Body::Answer(iface(socket)) };
        server.send_to(&answer.emit(), client).unwrap();
    }
    assert_eq!(until(|| lookup.poll(Time(0))), Ok(iface("127.0.0.1:7")));
}

#[test]
fn a_port_where_nothing_listens_fails_without_a_retry() {
    // Connected to itself, it keeps its port but draws "port unreachable" for anyone else.
    let deaf = plain_socket();
    deaf.connect(deaf.local_addr().unwrap()).unwrap();
    let mut lookup = Lookup::start(deaf.local_addr().unwrap()).unwrap();
    assert_eq!(until(|| lookup.poll(Time(0))), Err(LookupError::NoListener));
}
