//! The datagrams that an endpoint has sent and its peer has not acknowledged.

use std::collections::VecDeque;

use crate::wire::number::{Seq, Serial};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    InFlight,
    /// Selectively acknowledged.
    Arrived,
    /// Waiting to be sent again.
    Lost,
}

#[derive(Debug)]
struct Entry<B> {
    body: B,
    serial: Serial,
    state: State,
}

/// What an acknowledgement revealed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct News {
    /// Datagrams that were in flight and have arrived.
    pub delivered: u32,
    /// Datagrams that were taken for lost, and arrived before they were resent.
    pub found: u32,
    /// The most transmissions by which one of the delivered had been overtaken.
    pub overtaken: u64,
}

/// What a search for losses found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Losses {
    pub lost: u32,
    /// Whether others have been overtaken, but not yet by enough.
    pub suspects: bool,
}

#[derive(Debug)]
pub(crate) struct SendWindow<B> {
    entries: VecDeque<Entry<B>>,
    acked: Seq,
    in_flight: u32,
    lost: u32,
    /// No datagram before this one is `Lost`.
    first_lost: Seq,
    /// The latest transmission that a selective ack has reported.
    echoed: Serial,
}

impl<B> Default for SendWindow<B> {
    fn default() -> Self {
        let (acked, first_lost, echoed) = Default::default();
        Self { entries: VecDeque::new(), acked, in_flight: 0, lost: 0, first_lost, echoed }
    }
}

impl<B> SendWindow<B> {
    /// Makes an empty window continue from `acked`.
    pub fn restart(&mut self, acked: Seq) {
        debug_assert!(self.is_empty());
        (self.acked, self.echoed) = (acked, Serial::default());
    }

    #[inline]
    pub fn acked(&self) -> Seq {
        self.acked
    }

    /// The last datagram sent.
    #[inline]
    pub fn last(&self) -> Seq {
        self.acked + self.entries.len()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// The longest that the window has been, or more.
    pub fn capacity(&self) -> usize {
        self.entries.capacity()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline]
    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    #[inline]
    pub fn has_lost(&self) -> bool {
        self.lost > 0
    }

    pub fn echoed(&self) -> Serial {
        self.echoed
    }

    /// When the oldest datagram was last sent.
    pub fn oldest_serial(&self) -> Option<Serial> {
        self.entries.front().map(|entry| entry.serial)
    }

    pub fn oldest(&self) -> Option<&B> {
        self.entries.front().map(|entry| &entry.body)
    }

    /// Adds the datagram after [`last`](Self::last), which has just been sent.
    #[inline(always)]
    pub fn push(&mut self, body: B, serial: Serial) {
        self.entries.push_back(Entry { body, serial, state: State::InFlight });
        self.in_flight += 1;
    }

    /// Removes all up to `ack`, which must not be beyond [`last`](Self::last).
    #[inline(always)]
    pub fn acknowledge(&mut self, ack: Seq, mut release: impl FnMut(B)) -> News {
        let mut news = News::default();
        while self.acked < ack
            && let Some(entry) = self.entries.pop_front()
        {
            self.acked = self.acked + 1;
            self.note_arrival(entry.state, entry.serial, &mut news);
            release(entry.body);
        }
        news
    }

    /// Takes a selective ack, which was sent when transmission `echo` had arrived. `arrived` is
    /// asked about each datagram, counting from the oldest.
    pub fn select(&mut self, echo: Serial, arrived: impl Fn(usize) -> bool, limit: usize) -> News {
        let mut news = News::default();
        for index in (0..self.entries.len().min(limit)).filter(|&index| arrived(index)) {
            let entry = &mut self.entries[index];
            let (state, serial) =
                (std::mem::replace(&mut entry.state, State::Arrived), entry.serial);
            self.note_arrival(state, serial, &mut news);
        }
        self.echoed = self.echoed.max(echo);
        news
    }

    #[inline]
    fn note_arrival(&mut self, state: State, serial: Serial, news: &mut News) {
        match state {
            State::InFlight => {
                self.in_flight -= 1;
                news.delivered += 1;
                news.overtaken = news.overtaken.max(self.echoed.0.saturating_sub(serial.0));
            }
            State::Lost => {
                self.lost -= 1;
                news.found += 1;
            }
            State::Arrived => {}
        }
    }

    /// Takes for lost whatever is in flight and was sent before transmission `before`.
    pub fn find_losses(&mut self, before: Serial) -> Losses {
        let mut losses = Losses::default();
        let mut unseen = self.in_flight;
        for (index, entry) in self.entries.iter_mut().enumerate() {
            if unseen == 0 {
                break;
            }
            if entry.state != State::InFlight {
                continue;
            }
            unseen -= 1;
            if entry.serial >= before {
                losses.suspects |= entry.serial <= self.echoed;
                continue;
            }
            let seq = self.acked + index + 1;
            if self.lost + losses.lost == 0 || seq < self.first_lost {
                self.first_lost = seq;
            }
            entry.state = State::Lost;
            losses.lost += 1;
        }
        self.in_flight -= losses.lost;
        self.lost += losses.lost;
        losses
    }

    /// The oldest datagram that waits to be resent.
    #[inline]
    pub fn next_lost(&mut self) -> Option<Seq> {
        if self.lost == 0 {
            return None;
        }
        let start = self.first_lost - (self.acked + 1);
        let skipped = self.entries.range(start..).position(|entry| entry.state == State::Lost)?;
        self.first_lost = self.acked + start + skipped + 1;
        Some(self.first_lost)
    }

    /// Puts the datagram that [`next_lost`](Self::next_lost) named back in flight.
    pub fn resend(&mut self, seq: Seq, serial: Serial) -> &mut B {
        let entry = &mut self.entries[seq - (self.acked + 1)];
        debug_assert_eq!(entry.state, State::Lost);
        (entry.state, entry.serial) = (State::InFlight, serial);
        self.lost -= 1;
        self.in_flight += 1;
        &mut entry.body
    }

    /// Gives up on everything. `acked` stays, since none of it was acknowledged.
    pub fn abandon(&mut self) -> impl Iterator<Item = B> {
        (self.in_flight, self.lost) = (0, 0);
        self.entries.drain(..).map(|entry| entry.body)
    }
}
