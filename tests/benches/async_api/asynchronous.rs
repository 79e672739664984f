//! Both ends, through the async API.

use std::hint::black_box;
use std::net::SocketAddr;
use std::time::Instant;

use uct_ib_ud::asynchronous::{AsyncEp, AsyncIface, Batch};
use uct_ib_ud::{AtomicOp, Operation, RemoteKey, Rights, Width};

use super::{
    Api, DATA, ECHO, MAX_COPIED, Meter, SERVICE, Work, announce, burst, on_loopback, open,
};

async fn read(api: Api, ep: AsyncEp) {
    if api == Api::Single {
        while let Some(message) = ep.recv().await.unwrap() {
            if message.id() == ECHO {
                ep.send(ECHO, &message).await.unwrap();
            }
            black_box(message[0]);
        }
        return;
    }
    let mut batch = Batch::new();
    while ep.recv_batch(&mut batch).await.unwrap() > 0 {
        // State that lives across an await stays out of registers, so the loop has none.
        let mut echo = None;
        for (id, data) in &batch {
            echo = if id == ECHO { Some(data) } else { echo };
            black_box(data[0]);
        }
        if let Some(data) = echo {
            ep.send(ECHO, data).await.unwrap();
        }
    }
}

pub async fn serve(api: Api) {
    let iface = open(api).into_async().unwrap();
    let memory = iface.expose(vec![0; 8], Rights::ALL).unwrap();
    let key = memory.key().to_bytes();
    let listener = iface.listen(SERVICE, on_loopback()).unwrap();
    announce(listener.local_addr().unwrap());
    let first = listener.request().await.unwrap().accept(&key).unwrap();
    tokio::spawn(async move {
        while let Ok(request) = listener.request().await {
            tokio::spawn(read(api, request.accept(&key).unwrap()));
        }
    });
    read(api, first).await;
    iface.close().await.unwrap();
}

async fn stream<M: AsRef<[u8]> + Copy>(api: Api, ep: &AsyncEp, message: M) -> Meter {
    let messages = vec![message; burst(message.as_ref().len())];
    let mut meter = Meter::start();
    while meter.admits(messages.len()) {
        if api == Api::Batch {
            ep.send_batch(DATA, &messages).await.unwrap();
        } else {
            for message in &messages {
                ep.send(DATA, message.as_ref()).await.unwrap();
            }
        }
    }
    meter
}

async fn stream_without_copies(iface: &AsyncIface, ep: &AsyncEp, len: usize) -> Meter {
    let data = iface.alloc(len).unwrap().freeze();
    let (count, mut meter) = (burst(len), Meter::start());
    while meter.admits(count) {
        for _ in 1..count {
            drop(ep.start(Operation::Send(DATA, data.clone()), None).await.unwrap());
        }
        ep.send_zcopy(DATA, data.clone()).await.unwrap();
    }
    meter
}

async fn echo(ep: &AsyncEp) {
    ep.send(ECHO, &[1; 8]).await.unwrap();
    ep.recv().await.unwrap().unwrap();
}

pub async fn measure(api: Api, work: Work, server: SocketAddr) -> f64 {
    let iface = open(api).into_async().unwrap();
    let (ep, key) = iface.connect_service(server, SERVICE, &[]).await.unwrap();
    let place = RemoteKey::from_bytes(&key).unwrap().at(0);
    let peer = ep.info().unwrap().peer.unwrap();
    let mut meter = match work {
        Work::Stream(8) => stream(api, &ep, [1; 8]).await,
        Work::Stream(len @ ..=MAX_COPIED) => stream(api, &ep, &vec![1; len][..]).await,
        Work::Stream(len) => stream_without_copies(&iface, &ep, len).await,
        _ => Meter::start(),
    };
    while !matches!(work, Work::Stream(_)) && meter.admits(1) {
        match work {
            Work::Put => ep.put(place, &[1; 8]).await.unwrap(),
            Work::Get => drop(ep.get(place, vec![0; 8]).await.unwrap()),
            Work::Atomic => drop(ep.atomic(place, Width::U64, AtomicOp::Add(1)).await.unwrap()),
            Work::Connect | Work::Close => {
                let began = Instant::now();
                let (ep, _) = iface.connect_service(peer, SERVICE, &[]).await.unwrap();
                let connected = meter.halfway(work, began);
                ep.close().await.unwrap();
                connected.inspect(|&since| meter.exclude(since));
            }
            Work::Open => open(api).into_async().unwrap().close().await.unwrap(),
            _ => echo(&ep).await,
        }
    }
    // The answer shows that the server has read everything.
    echo(&ep).await;
    let time = meter.nanoseconds_each();
    iface.close().await.unwrap();
    time
}
