//! A handler that writes everything down.

use std::fmt;

use uct_ib_ud::{
    AmId, Buf, ConnectionRequest, DeviceEvent, Done, Ep, EpError, Event, Failure, Handler, Message,
    Pending, Refusal, Token, Tx,
};

/// A copy of a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Received {
    /// The endpoint that it came through.
    pub ep: Ep,
    /// Its id.
    pub id: AmId,
    /// Its payload.
    pub data: Vec<u8>,
}

type OnMessage = Box<dyn FnMut(&mut Tx<'_>, Message<'_>) + Send>;
type OnWritable = Box<dyn FnMut(&mut Tx<'_>, Ep, Token) -> Pending + Send>;

/// What progress calls have reported, each kind in order.
#[derive(Default)]
pub struct Log {
    /// Messages, unless `on_message` is set.
    pub messages: Vec<Received>,
    /// Endpoints that connected, with their listeners' data.
    pub connected: Vec<(Ep, Buf)>,
    /// Operations that ended.
    pub done: Vec<Done>,
    /// Endpoints that ended.
    pub failed: Vec<EpError>,
    /// Requests to listeners.
    pub requests: Vec<ConnectionRequest>,
    /// Endpoints that were refused, with their listeners' data.
    pub rejected: Vec<(Ep, Refusal, Buf)>,
    /// Device events.
    pub device: Vec<DeviceEvent>,
    /// Pending requests that are done.
    pub served: Vec<(Ep, Token)>,
    /// Takes messages in place of `messages`.
    pub on_message: Option<OnMessage>,
    /// Runs pending requests, which otherwise are done at once.
    pub on_writable: Option<OnWritable>,
}

impl Log {
    /// The payloads of `messages`.
    pub fn payloads(&self) -> Vec<&[u8]> {
        self.messages.iter().map(|message| &message.data[..]).collect()
    }

    /// Whether `ep` was reported as connected.
    pub fn is_connected(&self, ep: Ep) -> bool {
        self.connected.iter().any(|(connected, _)| *connected == ep)
    }

    /// Why `ep` ended, if it has.
    pub fn failure(&self, ep: Ep) -> Option<Failure> {
        self.failed.iter().find(|error| error.ep == ep).map(|error| error.cause)
    }

    /// Takes the end of the operation with this token, if it has ended.
    pub fn take_done(&mut self, token: Token) -> Option<Done> {
        let index = self.done.iter().position(|done| done.token == token)?;
        Some(self.done.remove(index))
    }
}

impl Handler for Log {
    fn message(&mut self, tx: &mut Tx<'_>, message: Message<'_>) {
        match &mut self.on_message {
            Some(on_message) => on_message(tx, message),
            None => {
                let (ep, id, data) = (message.ep(), message.id(), message.data().to_vec());
                self.messages.push(Received { ep, id, data });
            }
        }
    }

    fn event(&mut self, _: &mut Tx<'_>, event: Event) {
        match event {
            Event::Connected { ep, data } => self.connected.push((ep, data)),
            Event::Done(done) => self.done.push(done),
            Event::Failed(error) => self.failed.push(error),
            Event::Request(request) => self.requests.push(request),
            Event::Rejected { ep, refusal, data } => self.rejected.push((ep, refusal, data)),
            Event::Device(event) => self.device.push(event),
            other => panic!("the log has no place for {other:?}"),
        }
    }

    fn writable(&mut self, tx: &mut Tx<'_>, ep: Ep, request: Token) -> Pending {
        let outcome = self.on_writable.as_mut().map_or(Pending::Done, |run| run(tx, ep, request));
        if outcome == Pending::Done {
            self.served.push((ep, request));
        }
        outcome
    }
}

impl fmt::Debug for Log {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Log")
            .field("messages", &self.messages.len())
            .field("connected", &self.connected.len())
            .field("done", &self.done.len())
            .field("served", &self.served.len())
            .field("requests", &self.requests.len())
            .field("failed", &self.failed)
            .field("rejected", &self.rejected)
            .field("device", &self.device)
            .finish()
    }
}
