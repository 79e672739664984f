//! What an application does with a connection.

use uct_ib_ud::{AmId, Buf, Dialect, Failure, Flush, Notify, Region, SendError, Token, Tx};

use crate::app::{App, node_id};
use crate::ledger::{ASYNC_ID, EndId, Kind, LABEL_LEN, Op, payload, token};
use crate::plan::{one_in, pick};

impl App<'_> {
    pub fn use_connection(&mut self, tx: &mut Tx<'_>, id: EndId) {
        let ep = self.ledger.ends[id].ep;
        match self.rng.u32(..100) {
            0..25 => drop(self.send_any(tx, id)),
            25..35 => self.send_burst(tx, id),
            35..47 => self.send_zero_copy(tx, id),
            47..64 => (0..pick(self.rng, &[1, 1, 6])).for_each(|_| self.access(tx, id)),
            64..67 => self.inspect(tx, id),
            67..70 => self.defer(tx, id),
            70..77 => self.flush(tx, id),
            77..80 => self.check(tx, id),
            80..84 => self.add_pending(tx, id),
            84 => {
                let (purged, end) = (tx.pending_purge(ep), &mut self.ledger.ends[id]);
                let expected = Vec::from(std::mem::take(&mut end.pending));
                let was_freed = purged.is_empty() && tx.ep_info(ep).is_none();
                assert!(purged == expected || was_freed, "end {id}: a wrong purge");
            }
            85..88 => self.fire_triggers(tx),
            88..90 => {
                let len = self.rng.usize(..8192);
                let region = self.region(tx, len);
                if let Err((error, _)) = tx.post_buffer(ep, region) {
                    self.ledger.on_unusable(id, error);
                }
            }
            90 => self.set_paused(tx, id, true),
            91..95 => self.set_paused(tx, id, false),
            95..97 => drop(self.flush_all(tx)),
            _ => self.release_kept(),
        }
    }

    pub fn op(&self, kind: Kind) -> Op {
        Op {
            kind,
            issued: self.ledger.network.now(),
            doom: None,
            lent: None,
            is_deferred: false,
            is_held: false,
            is_silent: false,
            is_counted: false,
            awaits_done: true,
            has_succeeded: false,
            is_delivered: false,
        }
    }

    pub fn next_token(&self, id: EndId) -> Token {
        token(id, self.ledger.ends[id].ops.len())
    }

    /// Chooses how the end of `op` is reported.
    pub fn notify(&mut self, id: EndId, op: &mut Op) -> Notify {
        (op.awaits_done, op.is_counted) = (!one_in(self.rng, 3), one_in(self.rng, 4));
        op.is_silent = !op.awaits_done && !op.is_counted;
        Notify {
            token: op.awaits_done.then(|| self.next_token(id)),
            counter: op.is_counted.then_some(self.state.counter),
        }
    }

    pub fn issue(&mut self, id: EndId, op: Op) {
        let index = self.ledger.ends[id].ops.len();
        self.ledger.trace(format_args!("end {id} issues {index}: {op:?}"));
        self.state.counted += u64::from(op.is_counted);
        self.ledger.ends[id].ops.push(op);
    }

    /// Records a send if the library took it, and checks the reason if not.
    pub fn attempt(
        &mut self,
        id: EndId,
        op: Op,
        outcome: Result<(), SendError>,
    ) -> Result<(), SendError> {
        let end = &self.ledger.ends[id];
        match outcome {
            Ok(()) => {
                assert!(end.pending.is_empty(), "end {id}: a send overtook a pending request");
                assert!(!end.is_released, "end {id}: a send after its release");
                self.issue(id, op);
            }
            Err(SendError::Unsupported) => assert!(end.is_stock),
            Err(SendError::TooLarge { len, limit }) => assert!(len > limit && op.doom.is_some()),
            Err(SendError::NoResource) => {}
            Err(error) => self.ledger.on_unusable(id, error),
        }
        outcome
    }

    /// Zeroed memory, of the library's or of the application's own.
    pub fn region(&mut self, tx: &mut Tx<'_>, len: usize) -> Region {
        let zeros = vec![0; len];
        let region =
            if one_in(self.rng, 16) { tx.alloc(len).unwrap() } else { zeros.clone().into() };
        assert!(*region == *zeros, "a region is not {len} zeros");
        region
    }

    /// A buffer whose last owner can tell that it is the last.
    pub fn lend(&mut self, tx: &mut Tx<'_>, data: &[u8]) -> Buf {
        let mut region = self.region(tx, data.len());
        region.copy_from_slice(data);
        region.freeze()
    }

    fn max_len(&self, id: EndId) -> usize {
        let (end, plan) = (&self.ledger.ends[id], &self.ledger.plan);
        let limits = [end.node, end.peer].map(|node| plan.nodes[node].max_message_size);
        if end.is_stock { plan.safe_len() } else { limits[0].min(limits[1]) }
    }

    /// Often within a few bytes of what fills a datagram.
    pub fn any_len(&mut self, id: EndId) -> usize {
        let mtu = pick(self.rng, &[256, usize::from(self.ledger.plan.network.mtu)]);
        let len = match self.rng.u32(..10) {
            0..5 => self.rng.usize(..64),
            5..7 => mtu - self.rng.usize(..72),
            7 => self.rng.usize(..mtu),
            _ => self.rng.usize(..=self.max_len(id)),
        };
        len.min(self.max_len(id))
    }

    fn any_message(&mut self, id: EndId) -> (AmId, usize) {
        // The oracle needs a label until it knows who reads.
        let end = &self.ledger.ends[id];
        let may_go_astray = end.is_stock && self.ledger.plan.has_crashes;
        let least = if end.partner.is_none() || may_go_astray { LABEL_LEN } else { 0 };
        let am =
            pick(self.rng, &[AmId::new(0), AmId::new(0), AmId::new(0), AmId::new(9), ASYNC_ID]);
        (am, self.any_len(id).max(least))
    }

    pub fn send_any(&mut self, tx: &mut Tx<'_>, id: EndId) -> Result<(), SendError> {
        let (am, len) = self.any_message(id);
        self.send(tx, id, am, len)
    }

    pub fn send(
        &mut self,
        tx: &mut Tx<'_>,
        id: EndId,
        am: AmId,
        len: usize,
    ) -> Result<(), SendError> {
        let (ep, data) = (self.ledger.ends[id].ep, payload(self.next_token(id), len));
        let outcome = match self.rng.u32(..3) {
            0 => tx.am_short(ep, am, &data),
            1 => tx.am_short_iov(ep, am, &[&data[..len / 3], &[], &data[len / 3..]]),
            _ => tx.am_bcopy(ep, am, len, |out| out.copy_from_slice(&data)),
        };
        let op = Op { awaits_done: false, ..self.op(Kind::Message { id: am, len }) };
        self.attempt(id, op, outcome)
    }

    fn send_burst(&mut self, tx: &mut Tx<'_>, id: EndId) {
        let (am, len) = self.any_message(id);
        for _ in 0..pick(self.rng, &[4, 20, 100]) {
            if self.send(tx, id, am, len).is_err() {
                return self.add_pending(tx, id);
            }
        }
    }

    fn send_zero_copy(&mut self, tx: &mut Tx<'_>, id: EndId) {
        let (am, mut len) = self.any_message(id);
        let is_too_large = one_in(self.rng, 30);
        if is_too_large {
            len = self.max_len(id) + 1;
        }
        let mut op = self.op(Kind::Message { id: am, len });
        op.doom = is_too_large.then_some(Failure::TooLarge);
        let (data, notify) = (payload(self.next_token(id), len), self.notify(id, &mut op));
        let (header, rest) = data.split_at(pick(self.rng, &[0, 8, 13, 128]).min(len));
        let buf = op.lent.insert(self.lend(tx, rest)).clone();
        let outcome = tx.am_zcopy(self.ledger.ends[id].ep, am, header, buf, notify);
        let _ = self.attempt(id, op, outcome.map_err(|(error, _)| error));
    }

    pub fn flush(&mut self, tx: &mut Tx<'_>, id: EndId) {
        let mut op = self.op(Kind::Flush);
        let mut notify = self.notify(id, &mut op);
        // A counter alone would not tell the oracle which refusal the flush has taken.
        op.is_counted &= op.awaits_done;
        notify.counter.take_if(|_| !op.is_counted);
        match tx.flush(self.ledger.ends[id].ep, notify) {
            Ok(Flush::InProgress) => self.issue(id, op),
            Ok(Flush::Done) => {
                self.issue(
                    id,
                    Op { awaits_done: false, is_counted: false, has_succeeded: true, ..op },
                );
                self.ledger.confirm(id, self.ledger.ends[id].ops.len());
            }
            Err(SendError::Earlier(cause)) => {
                assert!(self.ledger.take_refusal(id, cause), "end {id}: {cause:?} from nowhere");
            }
            Err(error) => self.ledger.on_unusable(id, error),
        }
    }

    /// Once it is done, it vouches for every endpoint that is still connected.
    pub fn flush_all(&mut self, tx: &mut Tx<'_>) -> Flush {
        let flush = tx.flush_all();
        for (&ep, &id) in &self.state.ends {
            if flush == Flush::Done && tx.ep_info(ep).is_some_and(|info| info.dialect.is_some()) {
                self.ledger.confirm(id, self.ledger.ends[id].ops.len());
            }
        }
        flush
    }

    fn check(&mut self, tx: &mut Tx<'_>, id: EndId) {
        match tx.check(self.ledger.ends[id].ep, self.next_token(id)) {
            Ok(()) => self.issue(id, self.op(Kind::Flush)),
            Err(SendError::NoResource) => {}
            Err(error) => self.ledger.on_unusable(id, error),
        }
    }

    fn add_pending(&mut self, tx: &mut Tx<'_>, id: EndId) {
        for _ in 0..pick(self.rng, &[1, 5, 30]) {
            let (request, end) = (Token(self.rng.u64(..)), &mut self.ledger.ends[id]);
            match tx.pending_add(end.ep, request) {
                Ok(()) => end.pending.push_back(request),
                Err(error) => self.ledger.on_unusable(id, error),
            }
        }
    }

    pub fn set_paused(&mut self, tx: &mut Tx<'_>, id: EndId, is_paused: bool) {
        self.ledger.trace(format_args!("end {id} is paused: {is_paused}"));
        let end = &mut self.ledger.ends[id];
        end.paused.note(self.ledger.network.now(), is_paused);
        if is_paused { tx.pause(end.ep) } else { tx.resume(end.ep) }
    }

    /// Compares what the library says of an endpoint with the ledger, and changes its user data.
    fn inspect(&mut self, tx: &mut Tx<'_>, id: EndId) {
        let (max_len, plan) = (self.max_len(id), &self.ledger.plan);
        let end = &mut self.ledger.ends[id];
        let Some(info) = tx.ep_info(end.ep) else {
            return assert!(end.may_be_freed(), "end {id} has vanished");
        };
        assert!(!end.is_released, "end {id} is still there");
        assert_eq!(info.peer, Some(node_id(end.peer).address()), "end {id}");
        assert_eq!(tx.user_data(end.ep), Some(end.user_data), "end {id}");
        assert!(info.mtu <= plan.network.mtu.into(), "end {id}: {info:?}");
        assert!(info.unacknowledged <= plan.nodes[end.node].max_window as usize, "end {id}");
        if let Some(dialect) = info.dialect {
            assert!(end.is_live(), "end {id} has outlived its end");
            assert_eq!((dialect == Dialect::Stock, info.max_message), (end.is_stock, max_len));
            end.user_data = self.rng.u64(..);
            tx.set_user_data(end.ep, end.user_data);
        }
    }
}
