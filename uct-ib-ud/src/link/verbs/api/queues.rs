//! A UD queue pair with its two completion queues and their channel.

use std::ffi::c_int;
use std::iter::successors;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, ptr};

use uct_core::Error;

use super::memory::blame_memlock;
use super::{Device, Owned, Subject, os, status};
use crate::link::verbs::sys::{self, ibv_qp_attr_mask as Mask, ibv_qp_state as State};
use crate::wire::address::Qpn;

/// UCX's Q_Key. A queue pair drops datagrams that carry any other.
pub const QKEY: u32 = 0x1ee7_a330;

/// A send is a header and a payload.
const USED_SGE: u32 = 2;
/// A device that refuses a send queue this short has another reason.
const SURE_SENDS: u32 = 256;

type Post<Request> =
    unsafe extern "C" fn(*mut sys::ibv_qp, *mut Request, *mut *mut Request) -> c_int;

/// The sizes asked of a queue pair, or granted by it.
#[derive(Clone, Copy, Debug)]
pub struct QueueLimits {
    pub sends: u32,
    pub receives: u32,
    pub sge: u32,
    pub inline: u32,
}

impl QueueLimits {
    /// These limits, and then ever smaller ones. No query tells how much inline data a device
    /// takes, and the queue length and entries that it reports may be too many for UD.
    fn descending(self) -> impl Iterator<Item = Self> {
        let halves = |from: u32, floor: u32, last: Option<u32>| {
            let next = move |&size: &u32| if size > floor { Some(size / 2) } else { None };
            successors(Some(from), next).chain(last.filter(|&last| last < from))
        };
        let modest = Self { sge: self.sge.min(USED_SGE), ..self };
        let smaller = halves(self.sends, SURE_SENDS, None).flat_map(move |sends| {
            halves(self.inline, 32, Some(0)).map(move |inline| Self { sends, inline, ..modest })
        });
        (self.sge > USED_SGE).then_some(self).into_iter().chain(smaller)
    }
}

/// Why a device did not take a whole chain of sends.
pub enum PostError {
    /// It took those before this one.
    Refused(NonNull<sys::ibv_send_wr>),
    /// It may hold any of them. Soft-RoCE queues them all, and then makes a call that can fail.
    Unknown,
}

pub struct CompletionQueue {
    raw: Owned<sys::ibv_cq>,
    poll: unsafe extern "C" fn(*mut sys::ibv_cq, c_int, *mut sys::ibv_wc) -> c_int,
}

impl CompletionQueue {
    fn new(device: &Arc<Device>, len: u32, channel: Option<&Channel>) -> Result<Self, Error> {
        let (library, context) = (&device.library, device.context.as_ptr());
        let channel = channel.map_or(ptr::null_mut(), |channel| channel.0.as_ptr());
        let poll = required(device, "ibv_poll_cq", operations(device).poll_cq)?;
        // SAFETY: the context and channel are live, and `QueuePair` drops the channel later.
        let raw = unsafe {
            let create =
                || (library.ibv_create_cq)(context, len as c_int, ptr::null_mut(), channel, 0);
            Owned::new(create, library.ibv_destroy_cq, device)
        };
        Ok(Self { raw: raw.map_err(|cause| queue_failed(device, "ibv_create_cq", cause))?, poll })
    }

    /// Takes what has completed. A broken queue gives nothing, and raises an event.
    #[inline]
    pub fn poll<'a>(&self, room: &'a mut [sys::ibv_wc]) -> &'a [sys::ibv_wc] {
        let (len, start) = (room.len() as c_int, room.as_mut_ptr());
        // SAFETY: the queue is live, and the call writes at most `len` completions.
        match unsafe { (self.poll)(self.raw.as_ptr(), len, start) } {
            ..=0 => &[],
            count => &room[..count as usize],
        }
    }

    fn request_notification(&self) -> bool {
        let request = operations(&self.raw.device).req_notify_cq;
        // SAFETY: the queue is live.
        request.is_some_and(|request| unsafe { request(self.raw.as_ptr(), 0) } == 0)
    }
}

struct Channel(Owned<sys::ibv_comp_channel>);

impl Channel {
    /// `None` if the device has no completion events.
    fn new(device: &Arc<Device>) -> Result<Option<Self>, Error> {
        let library = &device.library;
        // SAFETY: the context is open.
        let made = unsafe {
            let create = || (library.ibv_create_comp_channel)(device.context.as_ptr());
            Owned::new(create, library.ibv_destroy_comp_channel, device)
        };
        let channel = match made {
            Ok(raw) => Self(raw),
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EOPNOTSUPP | libc::ENOSYS)) => {
                return Ok(None);
            }
            Err(cause) => return Err(device.failed("ibv_create_comp_channel", cause)),
        };
        os::set_nonblocking(channel.fd()).map_err(|cause| device.failed("ioctl", cause))?;
        Ok(Some(channel))
    }

    fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.0.as_ptr()).fd) }
    }

    /// Acknowledges each event at once, since destroying a queue waits for that.
    fn clear(&self) {
        let library = &self.0.device.library;
        let (mut queue, mut user_data) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live and does not block, and an event names a live queue.
        unsafe {
            while (library.ibv_get_cq_event)(self.0.as_ptr(), &mut queue, &mut user_data) == 0 {
                (library.ibv_ack_cq_events)(queue, 1);
            }
        }
    }
}

/// The fields are dropped in the order that verbs demands.
pub struct QueuePair {
    raw: Owned<sys::ibv_qp>,
    pub send_cq: CompletionQueue,
    pub recv_cq: CompletionQueue,
    channel: Option<Channel>,
    post_send: Post<sys::ibv_send_wr>,
    post_recv: Post<sys::ibv_recv_wr>,
    pub limits: QueueLimits,
}

impl QueuePair {
    /// Makes a queue pair, with less than `wanted` if the device refuses that much.
    pub fn new(device: &Arc<Device>, wanted: QueueLimits) -> Result<Self, Error> {
        let post_send = required(device, "ibv_post_send", operations(device).post_send)?;
        let post_recv = required(device, "ibv_post_recv", operations(device).post_recv)?;
        let channel = Channel::new(device)?;
        // After an error even unsignalled sends complete, so each needs a place.
        let send_cq = CompletionQueue::new(device, wanted.sends, channel.as_ref())?;
        let recv_cq = CompletionQueue::new(device, wanted.receives, channel.as_ref())?;
        let mut made = Err(io::ErrorKind::InvalidInput.into());
        for limits in wanted.descending() {
            made = create(device, &send_cq, &recv_cq, limits);
            if !made.as_ref().is_err_and(|cause| cause.raw_os_error() == Some(libc::EINVAL)) {
                break;
            }
        }
        let (raw, limits) = made.map_err(|cause| queue_failed(device, "ibv_create_qp", cause))?;
        Ok(Self { raw, send_cq, recv_cq, channel, post_send, post_recv, limits })
    }

    pub fn number(&self) -> Qpn {
        // SAFETY: the queue pair is live, and its number never changes.
        Qpn(unsafe { (*self.raw.as_ptr()).qp_num })
    }

    /// Whether an event about `subject` concerns one of these queues.
    pub fn owns(&self, subject: Subject) -> bool {
        [self.raw.raw.addr(), self.send_cq.raw.raw.addr(), self.recv_cq.raw.raw.addr()]
            .iter()
            .any(|address| subject == Subject::Queue(address.get()))
    }

    /// Takes a new or reset queue pair to where it sends and receives.
    pub fn start(&self, port_num: u8, pkey_index: u16) -> Result<(), Error> {
        let attributes =
            sys::ibv_qp_attr { port_num, pkey_index, qkey: QKEY, ..Default::default() };
        let identity = Mask::IBV_QP_PORT | Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_QKEY;
        self.modify(State::IBV_QPS_INIT, attributes, identity)?;
        self.modify(State::IBV_QPS_RTR, attributes, Mask(0))?;
        self.modify(State::IBV_QPS_RTS, attributes, Mask::IBV_QP_SQ_PSN)
    }

    /// Makes the device forget all that is posted, and discards the completions.
    pub fn reset(&self) -> Result<(), Error> {
        self.modify(State::IBV_QPS_RESET, Default::default(), Mask(0))?;
        let mut room = [sys::ibv_wc::default(); 16];
        while !self.send_cq.poll(&mut room).is_empty() {}
        while !self.recv_cq.poll(&mut room).is_empty() {}
        Ok(())
    }

    /// Whether an error has stopped receives as well as sends.
    pub fn has_stopped(&self) -> bool {
        let (mut now, mut initial) = (sys::ibv_qp_attr::default(), Default::default());
        let (query, mask) = (self.raw.device.library.ibv_query_qp, Mask::IBV_QP_STATE.0 as c_int);
        // SAFETY: the queue pair is live, and the call writes one of each struct.
        let known = unsafe { query(self.raw.as_ptr(), &mut now, mask, &mut initial) } == 0;
        !known || !matches!(now.qp_state, State::IBV_QPS_SQE | State::IBV_QPS_RTS)
    }

    /// Lets sends go on after one has failed, if that takes no reset.
    pub fn resume_sending(&self) -> bool {
        // The query is also how the driver learns which state it is leaving.
        !self.has_stopped() && self.modify(State::IBV_QPS_RTS, Default::default(), Mask(0)).is_ok()
    }

    fn modify(&self, to: State::Type, with: sys::ibv_qp_attr, mask: Mask) -> Result<(), Error> {
        let mut attributes = sys::ibv_qp_attr { qp_state: to, ..with };
        let (device, mask) = (&self.raw.device, (mask | Mask::IBV_QP_STATE).0 as c_int);
        // SAFETY: the queue pair is live.
        status(unsafe { (device.library.ibv_modify_qp)(self.raw.as_ptr(), &mut attributes, mask) })
            .map_err(|cause| device.failed("ibv_modify_qp", cause))
    }

    /// Posts a chain of sends.
    ///
    /// # Safety
    /// The chain must be valid. Its address handles, and any bytes that are not inline, must
    /// stay so until it completes or the queue pair is reset or dropped.
    #[inline]
    pub unsafe fn post_send(&self, first: *mut sys::ibv_send_wr) -> Result<(), PostError> {
        // SAFETY: the caller's promise.
        unsafe { self.post(self.post_send, first) }
            .map_err(|named| named.map_or(PostError::Unknown, PostError::Refused))
    }

    /// Posts a chain of receives, or returns the first that the device refused.
    ///
    /// # Safety
    /// The chain must be valid. Each buffer must be left to the device until it completes or the
    /// queue pair is reset or dropped.
    #[inline]
    pub unsafe fn post_recv(
        &self,
        first: *mut sys::ibv_recv_wr,
    ) -> Result<(), *mut sys::ibv_recv_wr> {
        // SAFETY: the caller's promise.
        unsafe { self.post(self.post_recv, first) }
            .map_err(|named| named.map_or(first, NonNull::as_ptr))
    }

    /// The error is the request that the device named, if any.
    #[inline]
    unsafe fn post<R>(&self, post: Post<R>, first: *mut R) -> Result<(), Option<NonNull<R>>> {
        let mut refused = ptr::null_mut();
        // SAFETY: the queue pair is live, and the caller answers for the chain.
        match unsafe { post(self.raw.as_ptr(), first, &mut refused) } {
            0 => Ok(()),
            _ => Err(NonNull::new(refused)),
        }
    }

    /// Readable at the first completion after [`arm`](Self::arm).
    pub fn completion_fd(&self) -> Option<BorrowedFd<'_>> {
        self.channel.as_ref().map(Channel::fd)
    }

    /// False if the device will not notify.
    pub fn arm(&self) -> bool {
        self.channel.as_ref().is_some_and(|channel| {
            channel.clear();
            self.recv_cq.request_notification() && self.send_cq.request_notification()
        })
    }
}

fn create(
    device: &Arc<Device>,
    send_cq: &CompletionQueue,
    recv_cq: &CompletionQueue,
    wanted: QueueLimits,
) -> io::Result<(Owned<sys::ibv_qp>, QueueLimits)> {
    let mut attributes = sys::ibv_qp_init_attr {
        send_cq: send_cq.raw.as_ptr(),
        recv_cq: recv_cq.raw.as_ptr(),
        qp_type: sys::ibv_qp_type::IBV_QPT_UD,
        cap: sys::ibv_qp_cap {
            max_send_wr: wanted.sends,
            max_recv_wr: wanted.receives,
            max_send_sge: wanted.sge,
            max_recv_sge: 1,
            max_inline_data: wanted.inline,
        },
        ..Default::default()
    };
    // SAFETY: the domain and queues are live, and `QueuePair` drops the queues later.
    let raw = unsafe {
        let create = || (device.library.ibv_create_qp)(device.pd.as_ptr(), &mut attributes);
        Owned::new(create, device.library.ibv_destroy_qp, device)
    }?;
    let granted = attributes.cap;
    Ok((raw, QueueLimits { sge: granted.max_send_sge, inline: granted.max_inline_data, ..wanted }))
}

fn operations(device: &Device) -> &sys::ibv_context_ops {
    // SAFETY: the context is open, and its table does not change.
    unsafe { &(*device.context.as_ptr()).ops }
}

fn required<F>(device: &Device, call: &'static str, function: Option<F>) -> Result<F, Error> {
    function.ok_or_else(|| device.failed(call, io::ErrorKind::Unsupported.into()))
}

/// Queues are locked memory too: at least a page, and how much more only the provider knows.
fn queue_failed(device: &Device, call: &'static str, cause: io::Error) -> Error {
    device.failed(call, blame_memlock(cause, device.registered.load(Relaxed) + 4096))
}
