//! The async iface: connecting, accepting and closing.

use std::fmt;
use std::task::Poll;

use super::Options;
use super::ep::AsyncEp;
use super::error::{AsyncError, Result};
use super::shared::Handle;
use super::sleepers::Topic;
use super::wait::{ready_if, wait};
use crate::{
    Buf, Capabilities, Counters, DeviceEvent, Ep, EpAddress, Error, Iface, IfaceAddress, PathIndex,
    Region, Server, ServiceId, Tx, Usage,
};

impl Iface {
    /// Hands the iface to [`async` code](crate::asynchronous). Do so before making endpoints.
    ///
    /// It fails if the iface has no background progress, since nothing could wake a task.
    pub fn into_async(self) -> std::result::Result<AsyncIface, Error> {
        self.into_async_with(Options::default())
    }

    /// Like [`into_async`](Self::into_async), with a choice of options.
    pub fn into_async_with(mut self, options: Options) -> std::result::Result<AsyncIface, Error> {
        if !self.stand_in().has_driver() {
            return Err(Error::Usage(
                "an async iface needs background progress to wake its tasks: \
                 open it with ThreadProgress or TokioProgress, not ManualProgress",
            ));
        }
        self.enable_progress();
        Ok(AsyncIface { handle: Handle::new(self, options) })
    }
}

/// A cloneable handle on an iface, from [`Iface::into_async`].
#[derive(Clone)]
pub struct AsyncIface {
    pub(super) handle: Handle,
}

impl AsyncIface {
    /// What peers connect to.
    pub fn address(&self) -> IfaceAddress {
        self.handle.address
    }

    /// The link that was chosen, its limits and its speed.
    pub fn capabilities(&self) -> &Capabilities {
        &self.handle.capabilities
    }

    /// Connects to an iface, as [`Tx::connect`] does. Dropping the future cancels the connection.
    pub async fn connect(&self, address: &IfaceAddress) -> Result<AsyncEp> {
        self.connect_via(address, PathIndex::default()).await
    }

    /// Like [`connect`](Self::connect), over a chosen network path.
    pub async fn connect_via(&self, address: &IfaceAddress, path: PathIndex) -> Result<AsyncEp> {
        let ep = self.make_ep(|tx| tx.connect_via(address, path))?;
        ep.connected().await.map(|_| ep)
    }

    /// Connects to a listener, by its iface's address or by its `host:port`. Also returns the
    /// data that the listener accepted with.
    pub async fn connect_service(
        &self,
        server: impl Into<Server>,
        service: ServiceId,
        data: &[u8],
    ) -> Result<(AsyncEp, Buf)> {
        let ep = self.make_ep(|tx| tx.connect_service(server, service, data))?;
        ep.connected().await.map(|data| (ep, data))
    }

    /// Makes an endpoint that connects without a handshake, once addresses are exchanged.
    pub fn create_ep(&self) -> Result<UnconnectedEp> {
        self.unconnected(self.make_ep(|tx| tx.create_ep())?)
    }

    /// Like [`create_ep`](Self::create_ep), for one whose address will travel in UCX's form.
    pub fn create_stock_ep(&self) -> Result<UnconnectedEp> {
        self.unconnected(self.make_ep(|tx| tx.create_stock_ep())?)
    }

    fn unconnected(&self, ep: AsyncEp) -> Result<UnconnectedEp> {
        let address = self.handle.with(|tx, _| Ok(tx.ep_address(ep.id())?))?;
        Ok(UnconnectedEp { ep, address })
    }

    fn make_ep(
        &self,
        make: impl FnOnce(&mut Tx<'_>) -> std::result::Result<Ep, Error>,
    ) -> Result<AsyncEp> {
        self.handle.with(|tx, state| {
            let ep = make(tx)?;
            Ok(AsyncEp::new(&self.handle, state.own(ep, None), ep))
        })
    }

    /// The next endpoint that a peer made with a plain [`connect`](Self::connect). It shows up
    /// with its first message, which it still holds.
    pub async fn accept(&self) -> Result<AsyncEp> {
        wait(&self.handle, Topic::Unclaimed, |_, state| {
            ready_if(state.claim().map(|key| AsyncEp::new(&self.handle, key, state.eps[key].ep)))
        })
        .await
    }

    /// The next thing that happened to the device. Each goes to one caller, and only the latest
    /// 256 wait for one.
    pub async fn device_event(&self) -> Result<DeviceEvent> {
        wait(&self.handle, Topic::Device, |_, state| ready_if(state.device_events.pop_front()))
            .await
    }

    /// Zeroed memory that the device can send from without a copy, as from [`Tx::alloc`].
    pub fn alloc(&self, len: usize) -> Result<Region> {
        self.handle.with(|tx, _| Ok(tx.alloc(len)?))
    }

    /// What the iface has done since it opened.
    pub fn counters(&self) -> Result<Counters> {
        self.handle.with(|tx, _| Ok(tx.counters()))
    }

    /// What the iface holds now.
    pub fn usage(&self) -> Result<Usage> {
        self.handle.with(|tx, _| Ok(tx.usage()))
    }

    /// Closes every endpoint and listener, and then releases the device.
    ///
    /// From its first poll, every other call and wait on the iface ends with
    /// [`AsyncError::IfaceClosed`], and unread messages are dropped. It ends within
    /// [`Options::close_deadline`], and fails if a peer that had not closed did not confirm delivery.
    pub async fn close(&self) -> Result<()> {
        // The only error is that the iface is gone already.
        let _: Result<()> = wait(&self.handle, Topic::AllClosed, |tx, state| {
            state.close_all(tx);
            if state.closes == 0 { Poll::Ready(Ok(())) } else { Poll::Pending }
        })
        .await;
        let core = self.handle.lock();
        let error: Option<AsyncError> = core.state.close_error.clone();
        self.handle.shut(core);
        error.map_or(Ok(()), Err)
    }
}

impl fmt::Debug for AsyncIface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AsyncIface({}, {:?})", self.capabilities().device, self.address())
    }
}

/// An endpoint with no peer yet, from [`AsyncIface::create_ep`].
#[derive(Debug)]
pub struct UnconnectedEp {
    ep: AsyncEp,
    address: EpAddress,
}

impl UnconnectedEp {
    /// What the other side needs for its own [`connect`](Self::connect).
    pub fn address(&self) -> EpAddress {
        self.address
    }

    /// Connects at once, as [`Tx::connect_to_ep`] does. The other side does the same.
    pub fn connect(self, address: &EpAddress) -> Result<AsyncEp> {
        self.ep.handle().with(|tx, state| {
            tx.connect_to_ep(self.ep.id(), address)?;
            state.eps[self.ep.key()].greeting = Some(Buf::default());
            Ok(())
        })?;
        Ok(self.ep)
    }
}
