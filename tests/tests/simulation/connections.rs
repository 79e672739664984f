//! The ways in which an application opens and ends connections.

use std::time::Duration;

use uct_ib_ud::{Ep, Listen, MAX_PRIVATE_DATA, PathIndex, ServiceId, Token, Tx};

use crate::app::{App, node_id, sender_of};
use crate::ledger::{EndId, Kind, LABEL_LEN, Origin, payload, token};
use crate::plan::{one_in, pick, span};

pub const SERVICE: ServiceId = ServiceId(7);

impl App<'_> {
    pub fn open_connection(&mut self, tx: &mut Tx<'_>) {
        let nodes = self.ledger.plan.nodes.len();
        let step = if one_in(self.rng, 20) { 0 } else { self.rng.usize(1..nodes) };
        let peer = (self.node + step) % nodes;
        if one_in(self.rng, 3) {
            let service = if one_in(self.rng, 10) { ServiceId(0) } else { SERVICE };
            let data = self.private_data();
            if let Ok(ep) = tx.connect_service(node_id(peer).address(), service, &data) {
                self.add_end(tx, peer, ep, Origin::Client);
            }
        } else {
            self.connect(tx, peer);
        }
    }

    pub fn connect(&mut self, tx: &mut Tx<'_>, peer: usize) -> Option<EndId> {
        let address = node_id(peer).address();
        // The simulated paths are all one, so their connects are counted together.
        let ep = match self.rng.u8(..4) {
            0 => tx.connect(&address),
            path => tx.connect_via(&address, PathIndex(path)),
        };
        let ep = ep.ok()?;
        let count = self.state.connects.entry(peer).or_default();
        let origin = Origin::Connect(std::mem::replace(count, *count + 1));
        let Some(&id) = self.state.ends.get(&ep) else {
            return Some(self.add_end(tx, peer, ep, origin));
        };
        self.ledger.trace(format_args!("end {id} is adopted: {origin:?}"));
        let end = &mut self.ledger.ends[id];
        assert_eq!(
            (end.origin, end.peer),
            (Origin::Passive, peer),
            "end {id} was handed out again"
        );
        (end.origin, end.is_connecting) = (origin, true);
        Some(id)
    }

    pub fn add_end(&mut self, tx: &mut Tx<'_>, peer: usize, ep: Ep, origin: Origin) -> EndId {
        let id = self.ledger.add_end(self.node, peer, ep, origin);
        assert_eq!(self.state.ends.insert(ep, id), None, "{ep:?} was handed out again");
        // So that an endpoint which never connects has some to report too.
        let user_data = self.rng.u64(..);
        self.ledger.ends[id].user_data = user_data;
        tx.set_user_data(ep, user_data);
        id
    }

    /// Names the end that is made next.
    fn private_data(&mut self) -> Vec<u8> {
        payload(token(self.ledger.ends.len(), 0), self.rng.usize(LABEL_LEN..=MAX_PRIVATE_DATA))
    }

    /// An answer may be refused, since the client may have gone.
    pub fn serve_requests(&mut self, tx: &mut Tx<'_>) {
        for request in std::mem::take(&mut self.state.requests) {
            let (client, data) = (sender_of(&request.data), self.private_data());
            let accepted = match self.rng.u32(..10) {
                0 => None,
                1 => {
                    let data = payload(Token(client as u64), data.len());
                    tx.reject(&request, client as u32, &data).ok().and(None)
                }
                2..5 => tx.create_ep().ok().and_then(|ep| {
                    tx.set_user_data(ep, client as u64);
                    let outcome = tx.accept_into(&request, ep, &data);
                    assert_eq!(tx.user_data(ep), Some(client as u64));
                    outcome.inspect_err(|_| tx.destroy(ep)).ok().map(|()| ep)
                }),
                _ => tx.accept(&request, &data).ok(),
            };
            if let Some(ep) = accepted {
                let id = self.add_end(tx, self.ledger.ends[client].node, ep, Origin::Accepted);
                self.ledger.pair(id, client);
            }
        }
        if one_in(self.rng, 8) {
            tx.unlisten(SERVICE);
        } else {
            self.listen(tx);
        }
    }

    /// Refused if it listens already, or speaks only the stock dialect.
    pub fn listen(&mut self, tx: &mut Tx<'_>) {
        let (backlog, single_use) = (pick(self.rng, &[1, 100]), one_in(self.rng, 8));
        let _ = tx.listen(SERVICE, Listen { address: None, backlog, single_use });
    }

    pub fn end_connection(&mut self, tx: &mut Tx<'_>, id: EndId) {
        let timeout = self.ledger.plan.timeout;
        match self.rng.u32(..6) {
            0 => {
                self.ledger.trace(format_args!("end {id} is cancelled"));
                tx.cancel(self.ledger.ends[id].ep);
                self.ledger.let_go(id);
            }
            1 => self.destroy(tx, id),
            2 => {
                let deadline = span(self.rng, timeout);
                self.close(tx, id, deadline);
            }
            _ => self.close(tx, id, 4 * timeout),
        }
    }

    pub fn close(&mut self, tx: &mut Tx<'_>, id: EndId, deadline: Duration) {
        let (end, op) = (&self.ledger.ends[id], self.op(Kind::Close));
        let outcome = tx.close(end.ep, deadline, token(id, end.ops.len()));
        if let Err(error) = outcome {
            return self.ledger.on_unusable(id, error);
        }
        assert!(!end.is_released, "end {id} closed twice");
        self.issue(id, op);
        self.ledger.release(id);
    }

    pub fn destroy(&mut self, tx: &mut Tx<'_>, id: EndId) {
        self.ledger.trace(format_args!("end {id} is destroyed"));
        tx.destroy(self.ledger.ends[id].ep);
        self.ledger.release(id);
    }
}
