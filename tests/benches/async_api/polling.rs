//! Both ends, through the polling API.

use std::hint::black_box;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use uct_ib_ud::{
    AtomicOp, Buf, Ep, Event, Handler, Iface, Message, Notify, RemoteKey, Rights, SendError, Token,
    Tx, Width,
};

use super::{
    Api, DATA, ECHO, MAX_COPIED, Meter, SERVICE, Work, announce, burst, on_loopback, open,
};

struct Server {
    key: RemoteKey,
    /// The first connection, with which the round ends.
    first: Option<Ep>,
    is_over: bool,
}

impl Handler for Server {
    #[inline]
    fn message(&mut self, tx: &mut Tx<'_>, message: Message<'_>) {
        if message.id() == ECHO {
            tx.am_short(message.ep(), ECHO, message.data()).unwrap();
        }
        black_box(message.data()[0]);
    }

    fn event(&mut self, tx: &mut Tx<'_>, event: Event) {
        match event {
            Event::Request(request) => {
                self.first.get_or_insert(tx.accept(&request, &self.key.to_bytes()).unwrap());
            }
            Event::Failed(error) => {
                tx.destroy(error.ep);
                self.is_over |= self.first == Some(error.ep);
            }
            _ => {}
        }
    }
}

pub fn serve(api: Api) {
    let mut iface = open(api);
    let key = iface.tx().expose(vec![0; 8], Rights::ALL).unwrap();
    announce(iface.tx().listen(SERVICE, on_loopback()).unwrap().unwrap());
    let mut server = Server { key, first: None, is_over: false };
    while !server.is_over {
        iface.progress(&mut server);
    }
}

/// The one thing that the client waits for, with the buffer that came with it.
#[derive(Default)]
struct Answer(Option<Buf>);

impl Handler for Answer {
    fn message(&mut self, _: &mut Tx<'_>, _: Message<'_>) {
        self.0 = Some(Buf::default());
    }

    fn event(&mut self, _: &mut Tx<'_>, event: Event) {
        self.0 = Some(match event {
            Event::Connected { data, .. } => data,
            Event::Done(done) => done.result.map(|_| done.buf.unwrap_or_default()).unwrap(),
            other => panic!("{other:?}"),
        });
    }
}

struct Client {
    iface: Iface,
    answer: Answer,
}

impl Client {
    #[inline(always)]
    fn send(&mut self, mut call: impl FnMut(&mut Tx<'_>) -> Result<(), SendError>) {
        while let Err(error) = { call(&mut self.iface.tx()) } {
            assert_eq!(error, SendError::NoResource);
            self.iface.progress(&mut self.answer);
        }
    }

    fn answer(&mut self) -> Buf {
        loop {
            self.iface.progress(&mut self.answer);
            if let Some(answer) = self.answer.0.take() {
                return answer;
            }
        }
    }

    fn ask(&mut self, call: impl FnMut(&mut Tx<'_>) -> Result<(), SendError>) {
        self.send(call);
        self.answer();
    }

    fn close(&mut self, ep: Ep) {
        self.ask(|tx| tx.close(ep, Duration::from_secs(10), Token(0)));
    }

    #[inline(never)]
    fn stream(&mut self, ep: Ep, message: impl AsRef<[u8]>) -> Meter {
        let (count, mut meter) = (burst(message.as_ref().len()), Meter::start());
        while meter.admits(count) {
            for _ in 0..count {
                self.send(|tx| tx.am_short(ep, DATA, message.as_ref()));
            }
        }
        meter
    }

    fn stream_without_copies(&mut self, ep: Ep, len: usize) -> Meter {
        let data = self.iface.tx().alloc(len).unwrap().freeze();
        let (count, mut meter) = (burst(len), Meter::start());
        while meter.admits(count) {
            for _ in 1..count {
                self.send(|tx| tx.am_zcopy(ep, DATA, &[], data.clone(), Notify::NONE).map_err(why));
            }
            self.ask(|tx| tx.am_zcopy(ep, DATA, &[], data.clone(), Token(0)).map_err(why));
        }
        meter
    }
}

fn why<T>((error, _): (SendError, T)) -> SendError {
    error
}

pub fn measure(api: Api, work: Work, server: SocketAddr) -> f64 {
    let mut client = Client { iface: open(api), answer: Answer::default() };
    let ep = client.iface.tx().connect_service(server, SERVICE, &[]).unwrap();
    let place = RemoteKey::from_bytes(&client.answer()).unwrap().at(0);
    let peer = client.iface.tx().ep_info(ep).unwrap().peer.unwrap();
    let mut meter = match work {
        Work::Stream(8) => client.stream(ep, [1; 8]),
        Work::Stream(len @ ..=MAX_COPIED) => client.stream(ep, vec![1; len]),
        Work::Stream(len) => client.stream_without_copies(ep, len),
        _ => Meter::start(),
    };
    while !matches!(work, Work::Stream(_)) && meter.admits(1) {
        match work {
            Work::Put => client.ask(|tx| tx.put_short(ep, place, &[1; 8], Token(0))),
            Work::Get => {
                client.ask(|tx| tx.get(ep, place, vec![0; 8].into(), Token(0)).map_err(why))
            }
            Work::Atomic => {
                client.ask(|tx| tx.atomic(ep, place, Width::U64, AtomicOp::Add(1), Token(0)))
            }
            Work::Connect | Work::Close => {
                let began = Instant::now();
                let ep = client.iface.tx().connect_service(peer, SERVICE, &[]).unwrap();
                client.answer();
                let connected = meter.halfway(work, began);
                client.close(ep);
                connected.inspect(|&since| meter.exclude(since));
            }
            Work::Open => drop(open(api)),
            _ => client.ask(|tx| tx.am_short(ep, ECHO, &[1; 8])),
        }
    }
    // The answer shows that the server has read everything.
    client.ask(|tx| tx.am_short(ep, ECHO, &[1]));
    let time = meter.nanoseconds_each();
    client.close(ep);
    time
}
