//! Unmodified tarpc over the async API: a server, and a client with many calls under way.
//!
//! It runs on loopback, unless `UCX_NET_DEVICES` names another device.

mod transport;

use std::error::Error;

use futures::StreamExt;
use futures::future::try_join_all;
use tarpc::context::{self, Context};
use tarpc::server::{BaseChannel, Channel};
use uct_ib_ud::asynchronous::{AsyncError, AsyncListener};
use uct_ib_ud::{Iface, Listen, ServiceId, Settings};

const SERVICE: ServiceId = ServiceId(1);
const CALLS: u32 = 1000;

#[tarpc::service]
trait Greeter {
    async fn greet(name: String) -> String;
}

#[derive(Clone)]
struct Server;

impl Greeter for Server {
    async fn greet(self, _: Context, name: String) -> String {
        format!("Hello, {name}!")
    }
}

async fn serve(listener: AsyncListener) -> Result<(), AsyncError> {
    loop {
        // Accepting fails if the client has gone meanwhile.
        let Ok(ep) = listener.request().await?.accept(&[]) else { continue };
        let calls = BaseChannel::with_defaults(transport::over(ep)).execute(Server.serve());
        tokio::spawn(calls.for_each(async |call| drop(tokio::spawn(call))));
    }
}

async fn run(settings: &Settings) -> Result<(), Box<dyn Error>> {
    let server = Iface::open(settings)?.into_async()?;
    let options = Listen { address: Some("127.0.0.1:0".parse()?), ..Listen::default() };
    let listener = server.listen(SERVICE, options)?;
    let host_and_port = listener.local_addr().ok_or("the listener has no port")?;
    tokio::spawn(serve(listener));

    let client = Iface::open(settings)?.into_async()?;
    let (ep, _) = client.connect_service(host_and_port, SERVICE, &[]).await?;
    let greeter = GreeterClient::new(Default::default(), transport::over(ep)).spawn();
    let calls = (0..CALLS).map(|number| greeter.greet(context::current(), number.to_string()));
    let answers = try_join_all(calls).await?;
    assert!(answers.into_iter().eq((0..CALLS).map(|number| format!("Hello, {number}!"))));
    println!("{CALLS} tarpc calls were answered over {}", client.capabilities().device);

    client.close().await?;
    Ok(server.close().await?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut settings = Settings::from_env()?;
    if settings.net_devices.is_empty() {
        settings.net_devices = vec!["lo".into()];
    }
    tokio::runtime::Builder::new_current_thread().enable_time().build()?.block_on(run(&settings))
}
