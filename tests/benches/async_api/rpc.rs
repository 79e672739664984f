//! tarpc with one codec, over this transport and over its own on TCP.

#[path = "../../../uct-ib-ud/examples/tarpc/transport.rs"]
mod transport;

use std::net::SocketAddr;
use std::time::Instant;

use futures::StreamExt;
use futures::future::try_join_all;
use tarpc::context::{self, Context};
use tarpc::server::{BaseChannel, Channel};
use tarpc::tokio_serde::formats::Bincode;
use tarpc::{ClientMessage, Response, Transport, serde_transport};
use tokio::net::{TcpListener, TcpStream};

use super::{Api, ROUND, SERVICE, announce, on_loopback, open};

#[tarpc::service]
trait Adder {
    async fn add(left: u32, right: u32) -> u32;
}

#[derive(Clone)]
struct Server;

impl Adder for Server {
    async fn add(self, _: Context, left: u32, right: u32) -> u32 {
        left + right
    }
}

async fn answer(transport: impl Transport<Response<AdderResponse>, ClientMessage<AdderRequest>>) {
    let calls = BaseChannel::with_defaults(transport).execute(Server.serve());
    calls.for_each_concurrent(None, |call| call).await;
}

pub async fn serve(api: Api) {
    if api == Api::Tcp {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        announce(listener.local_addr().unwrap());
        let (socket, _) = listener.accept().await.unwrap();
        socket.set_nodelay(true).unwrap();
        return answer(serde_transport::Transport::from((socket, Bincode::default()))).await;
    }
    let iface = open(api).into_async().unwrap();
    let listener = iface.listen(SERVICE, on_loopback()).unwrap();
    announce(listener.local_addr().unwrap());
    answer(transport::over(listener.request().await.unwrap().accept(&[]).unwrap())).await;
    iface.close().await.unwrap();
}

async fn call(client: AdderClient, depth: usize) -> f64 {
    let began = Instant::now();
    let callers = (0..depth).map(|_| {
        let client = client.clone();
        tokio::spawn(async move {
            let mut calls = 0;
            while began.elapsed() < ROUND {
                calls = client.add(context::current(), calls, 1).await.unwrap();
            }
            calls
        })
    });
    let calls: u32 = try_join_all(callers).await.unwrap().into_iter().sum();
    began.elapsed().as_nanos() as f64 / f64::from(calls)
}

pub async fn measure(api: Api, depth: usize, server: SocketAddr) -> f64 {
    if api == Api::Tcp {
        let socket = TcpStream::connect(server).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let transport = serde_transport::Transport::from((socket, Bincode::default()));
        return call(AdderClient::new(Default::default(), transport).spawn(), depth).await;
    }
    let iface = open(api).into_async().unwrap();
    let (ep, _) = iface.connect_service(server, SERVICE, &[]).await.unwrap();
    let client = AdderClient::new(Default::default(), transport::over(ep)).spawn();
    let time = call(client, depth).await;
    iface.close().await.unwrap();
    time
}
