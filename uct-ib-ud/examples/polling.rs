//! A polling loop: one iface streams numbers to another, over loopback.

use std::error::Error;

use uct_ib_ud::{AmId, Event, Handler, Iface, Message, SendError, Settings, Tx};

const NUMBER: AmId = AmId::new(0);
const COUNT: u64 = 100_000;

#[derive(Default)]
struct Receiver {
    received: u64,
}

impl Handler for Receiver {
    fn message(&mut self, _: &mut Tx<'_>, message: Message<'_>) {
        assert_eq!(message.data(), self.received.to_le_bytes());
        self.received += 1;
    }

    fn event(&mut self, _: &mut Tx<'_>, event: Event) {
        eprintln!("{event:?}");
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut settings = Settings::default();
    settings.net_devices = vec!["lo".into()];
    let (mut client, mut server) = (Iface::open(&settings)?, Iface::open(&settings)?);
    let ep = client.tx().connect(&server.address())?;

    let (mut sent, mut receiver) = (0, Receiver::default());
    while receiver.received < COUNT {
        while sent < COUNT {
            match client.tx().am_short(ep, NUMBER, &sent.to_le_bytes()) {
                Ok(()) => sent += 1,
                // Still connecting, or the window is full.
                Err(SendError::NoResource) => break,
                Err(error) => return Err(error.into()),
            }
        }
        client.progress(&mut ());
        server.progress(&mut receiver);
    }
    println!("{COUNT} messages arrived in {} datagrams", client.tx().counters().datagrams_sent);
    Ok(())
}
