//! A service of named counters, over loopback. A client names one as it connects, is given its
//! key, and from then on counts with atomics, in which the server's own code takes no part.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::thread;

use futures::executor::block_on;
use uct_ib_ud::asynchronous::{AsyncError, AsyncIface, AsyncListener};
use uct_ib_ud::{AtomicOp, Iface, Listen, RemoteKey, ServiceId, Settings, Width};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const SERVICE: ServiceId = ServiceId(1);
const NO_SUCH_COUNTER: u32 = 1;
const CLIENTS: u64 = 4;
const TICKETS_EACH: u64 = 250;

fn open() -> Result<AsyncIface> {
    let mut settings = Settings::default();
    settings.net_devices = vec!["lo".into()];
    Ok(Iface::open(&settings)?.into_async()?)
}

async fn serve(iface: AsyncIface, listener: AsyncListener) -> Result<()> {
    let mut counters = HashMap::new();
    for name in ["tickets", "visits"] {
        let cell: Arc<[AtomicU64]> = Arc::new([AtomicU64::new(0)]);
        counters.insert(name.as_bytes(), iface.expose_atomics(cell)?);
    }
    let mut clients = Vec::new();
    while let Ok(request) = listener.request().await {
        match counters.get(&request.data()[..]) {
            Some(counter) => clients.extend(request.accept(&counter.key().to_bytes())),
            None => request.reject(NO_SUCH_COUNTER, &[])?,
        }
        clients.retain(|ep| ep.info().is_ok_and(|info| info.dialect.is_some()));
    }
    Ok(())
}

async fn draw_tickets(server: SocketAddr) -> Result<Vec<u64>> {
    let iface = open()?;
    let unknown = iface.connect_service(server, SERVICE, b"sheep").await;
    assert!(matches!(unknown, Err(AsyncError::Rejected { .. })));

    let (ep, key) = iface.connect_service(server, SERVICE, b"tickets").await?;
    let counter = RemoteKey::from_bytes(&key)?.at(0);
    let mut tickets = Vec::new();
    for _ in 0..TICKETS_EACH {
        tickets.push(ep.atomic(counter, Width::U64, AtomicOp::Add(1)).await?);
    }
    iface.close().await?;
    Ok(tickets)
}

fn main() -> Result<()> {
    let iface = open()?;
    let options = Listen { address: Some("127.0.0.1:0".parse()?), ..Listen::default() };
    let listener = iface.listen(SERVICE, options)?;
    let address = listener.local_addr().ok_or("the listener has no port")?;
    let service = serve(iface.clone(), listener);
    let server = thread::spawn(|| block_on(service));

    let clients: Vec<_> =
        (0..CLIENTS).map(|_| thread::spawn(move || block_on(draw_tickets(address)))).collect();
    let mut tickets = Vec::new();
    for client in clients {
        tickets.extend(client.join().expect("a client does not panic")?);
    }
    tickets.sort_unstable();
    assert!(tickets.into_iter().eq(0..CLIENTS * TICKETS_EACH));
    println!("{CLIENTS} clients drew {TICKETS_EACH} tickets each, all different");

    block_on(iface.close())?;
    server.join().expect("the server does not panic")
}
