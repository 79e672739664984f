//! Devices: finding, sharing and querying them, and their events.

use std::ffi::{CStr, c_int};
use std::net::Ipv6Addr;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::{io, mem, process};

use ucs_util::PerProcess;
use uct_core::Error;

use super::{Owned, non_null, os, status};
use crate::link::DeviceEvent;
use crate::link::verbs::mailbox::{Mail, Mailbox};
use crate::link::verbs::port::{Gid, GidKind, Port};
use crate::link::verbs::sys::{self, Library};
use crate::wire::device_address::Pkey;

/// Every open device, so that ifaces share contexts, registrations and events.
static DEVICES: PerProcess<Mutex<Vec<Weak<Device>>>> = PerProcess::new();

/// The devices that a library offers.
pub struct DeviceList {
    raw: NonNull<*mut sys::ibv_device>,
    len: usize,
    library: Arc<Library>,
}

/// One entry of a [`DeviceList`].
pub struct ListedDevice<'a> {
    pub name: String,
    /// False for iWARP and the like, which have no UD queue pairs of this kind.
    pub has_ud: bool,
    raw: *mut sys::ibv_device,
    list: &'a DeviceList,
}

impl DeviceList {
    pub fn new(library: Library) -> io::Result<Self> {
        let mut len = 0;
        // SAFETY: the call writes one integer.
        let raw = non_null(|| unsafe { (library.ibv_get_device_list)(&mut len) })?;
        Ok(Self { raw, len: len.try_into().unwrap_or(0), library: Arc::new(library) })
    }

    pub fn iter(&self) -> impl Iterator<Item = ListedDevice<'_>> {
        // SAFETY: the list holds `len` devices, which with their names live until it is freed.
        (0..self.len).map(|index| unsafe {
            let raw = self.raw.add(index).read();
            let name = CStr::from_ptr((self.library.ibv_get_device_name)(raw));
            let has_ud = (*raw).transport_type == sys::IBV_TRANSPORT_IB;
            ListedDevice { name: name.to_string_lossy().into(), has_ud, raw, list: self }
        })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the list, and devices opened from it stay valid.
        unsafe { (self.library.ibv_free_device_list)(self.raw.as_ptr()) };
    }
}

impl ListedDevice<'_> {
    /// Opens the device, unless this process has it open already.
    pub fn open(&self) -> Result<Arc<Device>, Error> {
        let library = &self.list.library;
        let devices = DEVICES.get_or_init(Mutex::default);
        let mut devices = devices.lock().unwrap_or_else(PoisonError::into_inner);
        devices.retain(|device| device.strong_count() > 0);
        let shared = devices.iter().filter_map(Weak::upgrade).find(|device| {
            device.name == self.name
                && ptr::fn_addr_eq(device.library.ibv_open_device, library.ibv_open_device)
                && !device.has_died()
        });
        if let Some(device) = shared {
            return Ok(device);
        }
        let device = Arc::new(self.open_anew()?);
        os::set_nonblocking(device.event_fd()).map_err(|cause| device.failed("ioctl", cause))?;
        devices.push(Arc::downgrade(&device));
        Ok(device)
    }

    fn open_anew(&self) -> Result<Device, Error> {
        let library = self.list.library.clone();
        let failed = |call, cause| Error::System { call, device: self.name.clone(), cause };
        // SAFETY: the list keeps the device valid.
        let context = non_null(|| unsafe { (library.ibv_open_device)(self.raw) })
            .map_err(|cause| failed("ibv_open_device", cause))?;
        // SAFETY: the context is open.
        let pd = non_null(|| unsafe { (library.ibv_alloc_pd)(context.as_ptr()) });
        let pd = pd.map_err(|cause| {
            // SAFETY: nothing was made from the context.
            unsafe { (library.ibv_close_device)(context.as_ptr()) };
            failed("ibv_alloc_pd", cause)
        })?;
        Ok(Device {
            name: self.name.clone(),
            context,
            pd,
            library,
            process: process::id(),
            registered: AtomicUsize::new(0),
            dead: AtomicBool::new(false),
            subscribers: Mutex::default(),
        })
    }
}

/// An open device and its protection domain.
pub struct Device {
    name: String,
    pub(super) context: NonNull<sys::ibv_context>,
    pub(super) pd: NonNull<sys::ibv_pd>,
    pub(super) library: Arc<Library>,
    /// The process that opened it. No other may make a verbs call on it.
    pub(super) process: u32,
    pub(super) registered: AtomicUsize,
    /// A device that has failed is opened afresh, since it may have been reset.
    dead: AtomicBool,
    subscribers: Mutex<Vec<Weak<Mailbox>>>,
}

// SAFETY: libibverbs lets any thread use a context and a protection domain.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// An event, and what it happened to.
#[derive(Clone, Copy, Debug)]
pub struct AsyncEvent {
    pub event: DeviceEvent,
    pub subject: Subject,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Device,
    Port(u8),
    /// The address of a queue pair or completion queue.
    Queue(usize),
}

/// What a send needs in order to reach one port.
pub struct AddressHandle(Owned<sys::ibv_ah>);

impl AddressHandle {
    pub fn as_ptr(&self) -> *mut sys::ibv_ah {
        self.0.as_ptr()
    }
}

impl Device {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Looks at the waiting events first, since a device that only memory keeps open has no reader.
    pub fn has_died(&self) -> bool {
        self.dispatch_events();
        self.dead.load(Relaxed)
    }

    pub fn failed(&self, call: &'static str, cause: io::Error) -> Error {
        Error::System { call, device: self.name.clone(), cause }
    }

    pub fn attributes(&self) -> Result<sys::ibv_device_attr, Error> {
        let mut attributes = sys::ibv_device_attr::default();
        // SAFETY: the context is open, and the call writes one such struct.
        status(unsafe { (self.library.ibv_query_device)(self.context.as_ptr(), &mut attributes) })
            .map_err(|cause| self.failed("ibv_query_device", cause))?;
        Ok(attributes)
    }

    pub fn port(&self, number: u8) -> Result<Port, Error> {
        let mut attributes = sys::ibv_port_attr::default();
        let out = (&raw mut attributes).cast();
        // SAFETY: the call fills an older struct, with which the present one begins.
        status(unsafe { (self.library.ibv_query_port)(self.context.as_ptr(), number, out) })
            .map_err(|cause| self.failed("ibv_query_port", cause))?;
        let gids = (0..attributes.gid_tbl_len.max(0).cast_unsigned())
            .filter_map(|index| self.gid(number, index).transpose())
            .collect::<Result<_, _>>()?;
        let pkeys = (0..attributes.pkey_tbl_len)
            .map(|index| self.pkey(number, index))
            .collect::<Result<_, _>>()?;
        Ok(Port::new(number, &attributes, gids, pkeys))
    }

    /// `None` is a hole in the table.
    fn gid(&self, port: u8, index: u32) -> Result<Option<Gid>, Error> {
        let mut entry = sys::ibv_gid_entry::default();
        let (context, size) = (self.context.as_ptr(), size_of_val(&entry));
        // SAFETY: the context is open, and the call writes at most `size` bytes.
        match status(unsafe {
            (self.library._ibv_query_gid_ex)(context, port.into(), index, &mut entry, 0, size)
        }) {
            Ok(()) => {}
            Err(cause) if cause.raw_os_error() == Some(libc::ENODATA) => return Ok(None),
            Err(cause) => return Err(self.failed("ibv_query_gid_ex", cause)),
        }
        // SAFETY: both members of the union are plain bytes.
        let address = Ipv6Addr::from(unsafe { entry.gid.raw });
        let kind = match entry.gid_type {
            sys::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
            sys::IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
            _ => GidKind::InfiniBand,
        };
        // An unused InfiniBand entry has the subnet's prefix and no interface id.
        let unused = match kind {
            GidKind::InfiniBand => address.to_bits() as u64 == 0,
            _ => address.is_unspecified(),
        };
        Ok((!unused).then_some(Gid { index, address, kind }))
    }

    fn pkey(&self, port: u8, index: u16) -> Result<Pkey, Error> {
        let (context, mut pkey) = (self.context.as_ptr(), 0);
        // SAFETY: the context is open, and the call writes one integer.
        status(unsafe { (self.library.ibv_query_pkey)(context, port, index.into(), &mut pkey) })
            .map_err(|cause| self.failed("ibv_query_pkey", cause))?;
        Ok(Pkey(u16::from_be(pkey)))
    }

    /// On RoCE this may block for a second, while the kernel looks for the neighbour.
    pub fn address_handle(
        self: &Arc<Self>,
        mut attributes: sys::ibv_ah_attr,
    ) -> io::Result<AddressHandle> {
        // SAFETY: the domain is live, and the attributes are only read.
        unsafe {
            let create = || (self.library.ibv_create_ah)(self.pd.as_ptr(), &mut attributes);
            Owned::new(create, self.library.ibv_destroy_ah, self).map(AddressHandle)
        }
    }

    /// Readable while [`dispatch_events`](Self::dispatch_events) has something to do.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.context.as_ptr()).async_fd) }
    }

    /// Has events from now on sent to `mailbox`, for as long as that exists.
    pub fn subscribe(&self, mailbox: &Arc<Mailbox>) {
        self.dispatch_events();
        let mut subscribers = self.subscribers.lock().unwrap_or_else(PoisonError::into_inner);
        subscribers.retain(|mailbox| mailbox.strong_count() > 0);
        subscribers.push(Arc::downgrade(mailbox));
    }

    /// Passes waiting events to every subscriber, since the device gives each to one reader only.
    pub fn dispatch_events(&self) {
        // Held while reading too, so that all see the events in the device's order.
        let subscribers = self.subscribers.lock().unwrap_or_else(PoisonError::into_inner);
        let mut raw = sys::ibv_async_event::default();
        // SAFETY: the context is open, its descriptor does not block, and one event is written.
        while unsafe { (self.library.ibv_get_async_event)(self.context.as_ptr(), &mut raw) } == 0 {
            if let Some(event) = translate(&raw) {
                self.dead.fetch_or(event.event == DeviceEvent::DeviceFatal, Relaxed);
                for mailbox in subscribers.iter().filter_map(Weak::upgrade) {
                    mailbox.post(Mail::Device(event));
                }
            }
            // Only now may the queue that it names be destroyed, and its address reused.
            // SAFETY: the event was just read, and is acknowledged once.
            unsafe { (self.library.ibv_ack_async_event)(&mut raw) };
        }
    }
}

fn translate(raw: &sys::ibv_async_event) -> Option<AsyncEvent> {
    // SAFETY: the union began zeroed, and any bits are an integer or an address.
    let (port, queue): (c_int, _) = unsafe { (raw.element.port_num, raw.element.qp.addr()) };
    let (port, queue) = (Subject::Port(port as u8), Subject::Queue(queue));
    let (event, subject) = match raw.event_type {
        sys::IBV_EVENT_PORT_ERR => (DeviceEvent::PortDown, port),
        sys::IBV_EVENT_PORT_ACTIVE => (DeviceEvent::PortUp, port),
        sys::IBV_EVENT_LID_CHANGE => (DeviceEvent::LidChanged, port),
        sys::IBV_EVENT_GID_CHANGE => (DeviceEvent::GidChanged, port),
        sys::IBV_EVENT_PKEY_CHANGE => (DeviceEvent::PkeyChanged, port),
        sys::IBV_EVENT_SM_CHANGE | sys::IBV_EVENT_CLIENT_REREGISTER => {
            (DeviceEvent::SubnetManagerChanged, port)
        }
        sys::IBV_EVENT_CQ_ERR => (DeviceEvent::CqError, queue),
        sys::IBV_EVENT_QP_FATAL | sys::IBV_EVENT_QP_REQ_ERR | sys::IBV_EVENT_QP_ACCESS_ERR => {
            (DeviceEvent::QpError, queue)
        }
        sys::IBV_EVENT_DEVICE_FATAL => (DeviceEvent::DeviceFatal, Subject::Device),
        _ => return None,
    };
    Some(AsyncEvent { event, subject })
}

impl Drop for Device {
    fn drop(&mut self) {
        if self.process != process::id() {
            // Unloading would run the library's destructors on the parent's state.
            mem::forget(self.library.clone());
            return;
        }
        // SAFETY: every object made from these holds the device, so none is left.
        unsafe {
            (self.library.ibv_dealloc_pd)(self.pd.as_ptr());
            (self.library.ibv_close_device)(self.context.as_ptr());
        }
    }
}
