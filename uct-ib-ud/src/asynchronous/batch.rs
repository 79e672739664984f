//! Received messages, queued without an allocation or a reference count for each.

use std::collections::{VecDeque, vec_deque};
use std::fmt;
use std::ops::Deref;

use crate::{AmId, Buf};

/// Longer messages keep the buffer that they arrived in, which costs less than copying them.
pub(super) const MAX_COPIED: usize = 8192;
const MAX_INLINE: usize = 32;
/// Counted for each message, so that empty ones fill a queue too.
const MESSAGE_WEIGHT: usize = 16;

/// Messages with one id and one length.
#[derive(Clone, Copy, Debug)]
struct Run {
    id: AmId,
    len: usize,
    count: usize,
}

/// The messages that one [`recv_batch`](super::AsyncEp::recv_batch) took. Reuse it, and
/// receiving small messages allocates nothing.
#[derive(Default)]
pub struct Batch {
    runs: VecDeque<Run>,
    /// The copied messages, back to back from `start`.
    bytes: Vec<u8>,
    start: usize,
    kept: VecDeque<Buf>,
    len: usize,
    payload: usize,
}

impl Batch {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many messages it holds.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Lends each message's id and payload, in order.
    #[inline]
    pub fn iter(&self) -> Messages<'_> {
        Messages {
            run: Run { id: AmId::new(0), len: 0, count: 0 },
            runs: self.runs.iter(),
            bytes: &self.bytes[self.start..],
            kept: self.kept.iter(),
        }
    }

    /// Takes out the first message.
    #[inline]
    pub fn pop(&mut self) -> Option<Received> {
        let run = self.runs.front_mut()?;
        let Run { id, len, .. } = *run;
        run.count -= 1;
        if run.count == 0 {
            self.runs.pop_front();
        }
        (self.len, self.payload) = (self.len - 1, self.payload - len);
        if len > MAX_COPIED {
            return Some(Received { id, payload: Payload::Buf(self.kept.pop_front()?) });
        }
        let rest = &self.bytes[self.start..];
        self.start += len;
        let payload = match rest.first_chunk() {
            _ if len > MAX_INLINE => Payload::Buf(Buf::copy_from(&rest[..len])),
            // A copy of fixed length needs no call.
            Some(&bytes) => Payload::Inline { bytes, len },
            None => {
                let mut bytes = [0; MAX_INLINE];
                bytes[..len].copy_from_slice(&rest[..len]);
                Payload::Inline { bytes, len }
            }
        };
        Some(Received { id, payload })
    }

    /// Drops the messages, and keeps the memory.
    pub fn clear(&mut self) {
        self.runs.clear();
        self.bytes.clear();
        self.kept.clear();
        (self.start, self.len, self.payload) = (0, 0, 0);
    }

    pub(super) fn capacity(&self) -> usize {
        self.bytes.capacity() + self.runs.capacity() * size_of::<Run>()
    }

    #[inline]
    pub(super) fn weight(&self) -> usize {
        self.payload + MESSAGE_WEIGHT * self.len
    }

    /// Adds the `count` messages in `data`, of `len` bytes each and at most [`MAX_COPIED`].
    #[inline]
    pub(super) fn push_copies(&mut self, id: AmId, len: usize, count: usize, data: &[u8]) {
        if self.start > self.bytes.len() / 2 {
            self.bytes.drain(..std::mem::take(&mut self.start));
        }
        self.bytes.extend_from_slice(data);
        self.push_run(Run { id, len, count });
    }

    /// Adds a message of more than [`MAX_COPIED`] bytes.
    pub(super) fn push_kept(&mut self, id: AmId, data: Buf) {
        self.push_run(Run { id, len: data.len(), count: 1 });
        self.kept.push_back(data);
    }

    #[inline]
    fn push_run(&mut self, run: Run) {
        self.len += run.count;
        self.payload += run.len * run.count;
        match self.runs.back_mut() {
            Some(last) if (last.id, last.len) == (run.id, run.len) => last.count += run.count,
            _ => self.runs.push_back(run),
        }
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Batch({} messages, {} bytes)", self.len, self.payload)
    }
}

impl<'a> IntoIterator for &'a Batch {
    type Item = (AmId, &'a [u8]);
    type IntoIter = Messages<'a>;

    #[inline]
    fn into_iter(self) -> Messages<'a> {
        self.iter()
    }
}

/// The ids and payloads in a [`Batch`].
#[derive(Clone, Debug)]
pub struct Messages<'a> {
    run: Run,
    runs: vec_deque::Iter<'a, Run>,
    bytes: &'a [u8],
    kept: vec_deque::Iter<'a, Buf>,
}

impl<'a> Iterator for Messages<'a> {
    type Item = (AmId, &'a [u8]);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.run.count == 0 {
            self.run = *self.runs.next()?;
        }
        self.run.count -= 1;
        let data = match self.run.len {
            len @ ..=MAX_COPIED => self.bytes.split_off(..len)?,
            _ => self.kept.next()?,
        };
        Some((self.run.id, data))
    }
}

/// One received message, which owns its payload and dereferences to it.
#[derive(Clone)]
pub struct Received {
    id: AmId,
    payload: Payload,
}

#[derive(Clone)]
enum Payload {
    Inline { bytes: [u8; MAX_INLINE], len: usize },
    Buf(Buf),
}

impl Received {
    /// The id that it was sent with.
    #[inline]
    pub fn id(&self) -> AmId {
        self.id
    }

    /// The payload, as a buffer that can be sliced and sent on.
    pub fn into_buf(self) -> Buf {
        match self.payload {
            Payload::Inline { .. } => Buf::copy_from(&self),
            Payload::Buf(buf) => buf,
        }
    }
}

impl Deref for Received {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.payload {
            Payload::Inline { bytes, len } => &bytes[..*len],
            Payload::Buf(buf) => buf,
        }
    }
}

impl AsRef<[u8]> for Received {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Received {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Received({} bytes, {:?})", self.len(), self.id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_behaves_like_a_queue_of_vectors_and_does_not_grow() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut batch, mut model) = (Batch::new(), VecDeque::new());
        for _ in 0..3000 {
            let lens = [0, 1, MAX_INLINE, MAX_INLINE + 1, MAX_COPIED, MAX_COPIED + 1];
            let (id, len) = (AmId::new(rng.u8(..2)), lens[rng.usize(..lens.len())]);
            let count = if len > MAX_COPIED { 1 } else { rng.usize(1..4) };
            let mut data = vec![0; len * count];
            rng.fill(&mut data);
            model.extend((0..count).map(|index| (id, data[index * len..][..len].to_vec())));
            if len > MAX_COPIED {
                batch.push_kept(id, data.into());
            } else {
                batch.push_copies(id, len, count, &data);
            }
            while model.len() > rng.usize(..8) {
                let message = batch.pop().map(|message| (message.id(), message.to_vec()));
                assert_eq!(message, model.pop_front());
            }
            assert_eq!(batch.len(), model.len());
            assert!(batch.iter().eq(model.iter().map(|(id, data)| (*id, &data[..]))));
            assert!(batch.bytes.len() <= 20 * MAX_COPIED);
        }
    }
}
