//! Turns batches of datagrams into as few system calls as possible.

use std::io::{self, IoSlice};
use std::mem;

use arrayvec::ArrayVec;

use super::socket::{Ends, MAX_SENDS, Message, Transmit};
use super::{IPV6_UDP_HEADERS, KEY_LEN};
use crate::link::{Outgoing, RouteId};

/// The most datagrams in a segmented send, on every kernel that has them. Later ones take 128.
const MAX_SEGMENTS: usize = 64;
/// The most bytes in one. With its headers it stays under 64 KiB, so a device takes it uncut.
const MAX_RUN_BYTES: usize = 65_472;
/// Within a batch, copying a payload up to this size costs less than two more `iovec`s.
const COPY_IN_BATCH: usize = 1024;
/// Alone, copying a payload up to this size costs less than `sendmsg` adds to `sendto`.
const COPY_ALONE: usize = 8192;
const STAGING_BYTES: usize = 4 * MAX_RUN_BYTES;
const MAX_PARTS: usize = 8 * MAX_SEGMENTS;

// One message may have them all, and the kernel refuses more than this in one.
const _: () = assert!(MAX_PARTS <= libc::UIO_MAXIOV as usize);

/// The most bytes in a segmented send of datagrams of `len` bytes. Older kernels count the IP and
/// UDP headers towards their limit on segments, and so refuse 64 full ones.
fn run_bytes(len: usize) -> usize {
    MAX_RUN_BYTES.min(MAX_SEGMENTS * (KEY_LEN + len) - IPV6_UDP_HEADERS)
}

/// How many datagrams of `len` bytes fit in one segmented send.
pub(super) fn run_capacity(len: usize) -> usize {
    (run_bytes(len) / (KEY_LEN + len)).max(1)
}

/// Where a route leads.
#[derive(Clone, Copy, Debug)]
pub(super) struct Destination {
    pub ends: Ends,
    pub key: [u8; KEY_LEN],
    /// The path refused a segmented send, but took its datagrams one by one.
    pub refuses_segments: bool,
}

impl Destination {
    /// How many datagrams at the front of `batch` can share a send: equal ones, and one shorter.
    fn run_len(&self, batch: &[Outgoing]) -> usize {
        if self.refuses_segments {
            return 1;
        }
        let (route, len) = (batch[0].route, batch[0].len());
        let full = batch.iter().take(run_capacity(len));
        let full = full.take_while(|next| next.route == route && next.len() == len).count();
        let short = batch.get(full).is_some_and(|last| {
            let bytes = full * (KEY_LEN + len) + KEY_LEN + last.len();
            last.route == route && last.len() < len && bytes <= run_bytes(len)
        });
        full + usize::from(short)
    }
}

/// The routes of a link, and what it needs to send on them.
pub(super) struct Sender {
    routes: Vec<Option<Destination>>,
    staging: Box<[u8]>,
    mtu: usize,
    segment: bool,
}

impl Sender {
    pub fn new(mtu: usize, segment: bool) -> Self {
        Self { routes: Vec::new(), staging: vec![0; STAGING_BYTES].into(), mtu, segment }
    }

    pub fn route(&mut self, id: RouteId) -> &mut Option<Destination> {
        let index = id.0 as usize;
        if index >= self.routes.len() {
            self.routes.resize(index + 1, None);
        }
        &mut self.routes[index]
    }

    /// Returns how many datagrams were sent or lost. It stops only when the socket is full:
    /// any other error concerns one destination, and loses only what was meant for it.
    ///
    /// # Safety
    /// The payloads must be valid during the call.
    #[inline]
    pub unsafe fn send(&mut self, socket: &impl Transmit, batch: &[Outgoing]) -> usize {
        let batch = Batch(batch);
        let mut taken = 0;
        while taken < batch.0.len() {
            let step = match batch.from(taken) {
                rest @ Batch([_]) => usize::from(!is_full(&self.send_first(socket, rest))),
                rest => self.send_runs(socket, rest),
            };
            if step == 0 {
                break;
            }
            taken += step;
        }
        taken
    }

    #[inline]
    fn send_first(&mut self, socket: &impl Transmit, batch: Batch<'_>) -> io::Result<usize> {
        let to = destination(&self.routes, self.mtu, &batch.0[0]);
        let to = to.ok_or(io::ErrorKind::InvalidInput)?;
        let mut gather = Gather::<2>::new(&mut self.staging);
        gather.datagram(to, batch, COPY_ALONE);
        let message = Message { ends: &to.ends, parts: 0..gather.cut(), segment_size: None };
        socket.transmit(&[message], &gather.parts)
    }

    /// Makes one system call for as much of `batch` as fits, and returns how much that took.
    fn send_runs(&mut self, socket: &impl Transmit, batch: Batch<'_>) -> usize {
        let mut gather = Gather::<MAX_PARTS>::new(&mut self.staging);
        let mut messages = ArrayVec::<Message<'_>, MAX_SENDS>::new();
        let mut run_ends = ArrayVec::<usize, MAX_SENDS>::new();
        let mut next = 0;
        while next < batch.0.len() && !messages.is_full() && gather.has_room_for_run() {
            let first = &batch.0[next];
            let Some(to) = destination(&self.routes, self.mtu, first) else { break };
            let count = if self.segment { to.run_len(&batch.0[next..]) } else { 1 };
            let first_part = gather.parts.len();
            for index in next..next + count {
                gather.datagram(to, batch.from(index), COPY_IN_BATCH);
            }
            let segment_size = (count > 1).then_some((KEY_LEN + first.len()) as u16);
            let parts = first_part..gather.cut();
            messages.push(Message { ends: &to.ends, parts, segment_size });
            next += count;
            run_ends.push(next);
        }
        if messages.is_empty() {
            return 1;
        }
        let result = socket.transmit(&messages, &gather.parts);
        drop((messages, gather));
        match result {
            Ok(sent) => run_ends[..sent].last().copied().unwrap_or(0),
            Err(_) if is_full(&result) => 0,
            Err(_) if run_ends[0] == 1 => 1,
            Err(error) => self.send_apart(socket, Batch(&batch.0[..run_ends[0]]), &error),
        }
    }

    /// Sends one by one a run that failed as a whole.
    #[cold]
    fn send_apart(&mut self, socket: &impl Transmit, run: Batch<'_>, error: &io::Error) -> usize {
        // EIO means IPsec or no checksum offload, and EINVAL no checksums. A segment above the MTU
        // draws EINVAL from older kernels and EMSGSIZE from newer, but then fails alone too.
        let suspect = matches!(error.raw_os_error(), Some(libc::EIO | libc::EINVAL));
        for index in 0..run.0.len() {
            let result = self.send_first(socket, run.from(index));
            if is_full(&result) {
                return index;
            }
            if index == 0
                && suspect
                && result.is_ok()
                && let Some(to) = self.route(run.0[0].route)
            {
                tracing::debug!(peer = %to.ends.remote, %error, "segmentation offload refused");
                to.refuses_segments = true;
            }
        }
        run.0.len()
    }
}

/// `None` if the datagram can never be sent.
#[inline]
fn destination<'a>(
    routes: &'a [Option<Destination>],
    mtu: usize,
    datagram: &Outgoing,
) -> Option<&'a Destination> {
    routes.get(datagram.route.0 as usize)?.as_ref().filter(|_| datagram.len() <= mtu)
}

#[inline]
fn is_full(result: &io::Result<usize>) -> bool {
    result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
}

/// Datagrams whose payloads are valid for `'a`: part of what [`Sender::send`] was given.
#[derive(Clone, Copy)]
struct Batch<'a>(&'a [Outgoing]);

impl<'a> Batch<'a> {
    #[inline]
    fn from(self, index: usize) -> Self {
        Self(&self.0[index..])
    }

    #[inline]
    fn first_payload(self) -> &'a [u8] {
        // SAFETY: the type's invariant.
        unsafe { self.0[0].payload.bytes() }
    }
}

/// Lists the bytes of a send, joining small pieces in a staging buffer.
struct Gather<'a, const PARTS: usize> {
    parts: ArrayVec<IoSlice<'a>, PARTS>,
    staging: &'a mut [u8],
    staged: usize,
}

impl<'a, const PARTS: usize> Gather<'a, PARTS> {
    #[inline]
    fn new(staging: &'a mut [u8]) -> Self {
        Self { parts: ArrayVec::new(), staging, staged: 0 }
    }

    fn has_room_for_run(&self) -> bool {
        self.staging.len() >= MAX_RUN_BYTES && self.parts.remaining_capacity() >= 2 * MAX_SEGMENTS
    }

    /// Adds the first datagram of `batch`, behind its key.
    #[inline]
    fn datagram(&mut self, to: &Destination, batch: Batch<'a>, copy_limit: usize) {
        self.copy(&to.key);
        self.copy(batch.0[0].header());
        let payload = batch.first_payload();
        if payload.len() <= copy_limit {
            self.copy(payload);
        } else {
            self.cut();
            self.parts.push(IoSlice::new(payload));
        }
    }

    #[inline]
    fn copy(&mut self, bytes: &[u8]) {
        self.staging[self.staged..][..bytes.len()].copy_from_slice(bytes);
        self.staged += bytes.len();
    }

    /// Makes a part of what has been staged, and returns the number of parts.
    #[inline]
    fn cut(&mut self) -> usize {
        if self.staged > 0 {
            let (part, rest) = mem::take(&mut self.staging).split_at_mut(self.staged);
            self.parts.push(IoSlice::new(part));
            (self.staging, self.staged) = (rest, 0);
        }
        self.parts.len()
    }
}
