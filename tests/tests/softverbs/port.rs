//! A plain verbs program: one queue pair, one completion queue and one registered buffer.

use std::ffi::{CStr, c_int};
use std::io;
use std::net::Ipv6Addr;
use std::ptr::null_mut;

use ud_tests::softverbs::Fabric;

use crate::sys::*;

pub const QKEY: u32 = 7;
pub const DEPTH: u32 = 4;
/// Where sends are taken from in the buffer. Receives land at its start.
pub const OUTBOX: usize = 4096;
const SIZE: usize = 8192;

/// Calls a function of the library.
macro_rules! call {
    ($port:expr, $name:ident($($argument:expr),*)) => {
        // SAFETY: the arguments are live locals or the device's own handles, which it checks.
        unsafe { ($port.verbs.$name)($($argument),*) }
    };
}
pub(crate) use call;

pub struct Port {
    pub verbs: Library,
    pub context: *mut ibv_context,
    pub pd: *mut ibv_pd,
    pub mr: *mut ibv_mr,
    pub channel: *mut ibv_comp_channel,
    pub cq: *mut ibv_cq,
    pub qp: *mut ibv_qp,
    pub ah: *mut ibv_ah,
    pub number: u32,
    pub lkey: u32,
    pub buffer: Vec<u8>,
    ops: ibv_context_ops,
}

fn made<T>(pointer: *mut T) -> io::Result<*mut T> {
    if pointer.is_null() { Err(io::Error::last_os_error()) } else { Ok(pointer) }
}

pub fn is_readable(fd: c_int) -> bool {
    // SAFETY: there is one entry.
    unsafe { libc::poll(&mut libc::pollfd { fd, events: libc::POLLIN, revents: 0 }, 1, 0) == 1 }
}

impl Port {
    pub fn open(fabric: &Fabric, name: &CStr) -> io::Result<Self> {
        let verbs = Library::load(fabric.library()).unwrap();
        let (context, pd, mr, channel, cq, qp, ah, ops) = Default::default();
        let buffer = vec![0; SIZE];
        let mut port =
            Self { verbs, context, pd, mr, channel, cq, qp, ah, number: 0, lkey: 0, buffer, ops };
        let v = &port.verbs;
        // SAFETY: each call is given what the earlier ones made, checked for null.
        unsafe {
            let mut count = 0;
            let list = made((v.ibv_get_device_list)(&mut count))?;
            let mut devices = std::slice::from_raw_parts(list, count as usize).iter();
            let device = devices.find(|d| CStr::from_ptr((v.ibv_get_device_name)(**d)) == name);
            let context = made((v.ibv_open_device)(*device.unwrap()));
            (v.ibv_free_device_list)(list);
            port.context = context?;
            port.pd = made((v.ibv_alloc_pd)(port.context))?;
            port.mr = made((v.ibv_reg_mr)(port.pd, port.buffer.as_mut_ptr().cast(), SIZE, 1))?;
            port.channel = made((v.ibv_create_comp_channel)(port.context))?;
            port.cq = made((v.ibv_create_cq)(port.context, 16, null_mut(), port.channel, 0))?;
            let (send_cq, recv_cq, qp_type) = (port.cq, port.cq, ibv_qp_type::IBV_QPT_UD);
            let mut init = ibv_qp_init_attr { send_cq, recv_cq, qp_type, ..Default::default() };
            (init.cap.max_send_wr, init.cap.max_recv_wr) = (DEPTH, DEPTH);
            (init.cap.max_send_sge, init.cap.max_recv_sge) = (1, 1);
            port.qp = made((v.ibv_create_qp)(port.pd, &mut init))?;
            (port.number, port.lkey, port.ops) =
                ((*port.qp).qp_num, (*port.mr).lkey, (*port.context).ops);
        }
        use ibv_qp_attr_mask as Mask;
        port.modify(
            ibv_qp_state::IBV_QPS_INIT,
            Mask::IBV_QP_PORT | Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_QKEY,
        )?;
        port.modify(ibv_qp_state::IBV_QPS_RTR, Mask(0))?;
        port.modify(ibv_qp_state::IBV_QPS_RTS, Mask::IBV_QP_SQ_PSN)?;
        Ok(port)
    }

    pub fn modify(&self, qp_state: ibv_qp_state::Type, mask: ibv_qp_attr_mask) -> io::Result<()> {
        let mut attr = ibv_qp_attr { qp_state, qkey: QKEY, port_num: 1, ..Default::default() };
        let mask = (mask | ibv_qp_attr_mask::IBV_QP_STATE).0 as c_int;
        match call!(self, ibv_modify_qp(self.qp, &mut attr, mask)) {
            0 => Ok(()),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }

    /// Replaces the address handle.
    pub fn aim(&mut self, dlid: u16, gid: Option<Ipv6Addr>) -> io::Result<()> {
        let mut attr = ibv_ah_attr {
            dlid,
            port_num: 1,
            is_global: gid.is_some().into(),
            ..Default::default()
        };
        attr.grh.dgid.raw = gid.map_or([0; 16], |gid| gid.octets());
        attr.grh.hop_limit = 64;
        let ah = made(call!(self, ibv_create_ah(self.pd, &mut attr)))?;
        if !self.ah.is_null() {
            call!(self, ibv_destroy_ah(self.ah));
        }
        self.ah = ah;
        Ok(())
    }

    fn sge(&mut self, at: usize, length: u32) -> ibv_sge {
        ibv_sge { addr: self.buffer.as_mut_ptr() as u64 + at as u64, length, lkey: self.lkey }
    }

    /// Posts a chain of sends, of which the last is signalled, and says how many were accepted.
    pub fn send(&mut self, remote_qpn: u32, count: usize, len: u32) -> usize {
        let mut sge = self.sge(OUTBOX, len);
        let opcode = ibv_wr_opcode::IBV_WR_SEND;
        let mut wr = ibv_send_wr { sg_list: &mut sge, num_sge: 1, opcode, ..Default::default() };
        (wr.wr.ud.ah, wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey) = (self.ah, remote_qpn, QKEY);
        let mut chain = vec![wr; count];
        chain[count - 1].send_flags = ibv_send_flags::IBV_SEND_SIGNALED.0;
        let first = chain.as_mut_ptr();
        let mut bad = first.wrapping_add(count);
        // SAFETY: every pointer is into `chain`, which outlives the call.
        unsafe {
            (1..count).for_each(|index| (*first.add(index - 1)).next = first.add(index));
            self.ops.post_send.unwrap()(self.qp, first, &mut bad);
            bad.offset_from_unsigned(first)
        }
    }

    pub fn expect(&mut self) {
        let mut sge = self.sge(0, OUTBOX as u32);
        let mut wr = ibv_recv_wr { sg_list: &mut sge, num_sge: 1, ..Default::default() };
        // SAFETY: the request outlives the call, and the buffer the queue pair.
        assert_eq!(unsafe { self.ops.post_recv.unwrap()(self.qp, &mut wr, &mut null_mut()) }, 0);
    }

    pub fn poll(&mut self) -> Option<ibv_wc> {
        let mut wc = ibv_wc::default();
        // SAFETY: there is room for one completion.
        (unsafe { self.ops.poll_cq.unwrap()(self.cq, 1, &mut wc) } == 1).then_some(wc)
    }

    /// Arms the completion queue, and gives the descriptor to sleep on.
    pub fn arm(&self) -> c_int {
        // SAFETY: the queue and its channel are alive.
        unsafe {
            assert_eq!(self.ops.req_notify_cq.unwrap()(self.cq, 0), 0);
            (*self.channel).fd
        }
    }

    pub fn events(&self) -> Vec<ibv_event_type> {
        // SAFETY: the context is alive.
        let fd = unsafe { (*self.context).async_fd };
        let mut events = Vec::new();
        while is_readable(fd) {
            let mut event = ibv_async_event::default();
            assert_eq!(call!(self, ibv_get_async_event(self.context, &mut event)), 0);
            call!(self, ibv_ack_async_event(&mut event));
            events.push(event.event_type);
        }
        events
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        macro_rules! destroy {
            ($($name:ident($field:ident)),*) => {$(
                if !self.$field.is_null() {
                    call!(self, $name(self.$field));
                }
            )*};
        }
        destroy!(ibv_destroy_qp(qp), ibv_destroy_ah(ah), ibv_destroy_cq(cq));
        destroy!(ibv_destroy_comp_channel(channel), ibv_dereg_mr(mr), ibv_dealloc_pd(pd));
        destroy!(ibv_close_device(context));
    }
}
