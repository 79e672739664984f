//! Finding, opening and querying devices, and their asynchronous events.

use std::ffi::{c_char, c_int};
use std::mem::offset_of;
use std::ptr::null_mut;

use rustix::io::{Errno, Result};

use super::sys::*;
use super::{Host, Lent, code, data, host, id, minus_one, pointer, set_errno};
use crate::control::{DeviceSpec, GidKind, Kind};
use crate::device::{Notice, PORT};
use crate::events;

fn describe(spec: &DeviceSpec) -> Lent {
    let mut device = ibv_device { node_type: IBV_NODE_CA, ..Default::default() };
    device.name.iter_mut().zip(spec.name.bytes()).for_each(|(to, from)| *to = from as c_char);
    Lent::new(device).0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
    let Host { fabric, devices, lent, .. } = &mut *host();
    devices.extend(fabric.devices[devices.len()..].iter().map(|device| describe(&device.spec)));
    let mut list: Vec<_> =
        devices.iter().map(|device| device.0.cast()).chain([null_mut()]).collect();
    let first = list.as_mut_ptr();
    let admitted = fabric.admit("ibv_get_device_list", None);
    if let Err(errno) = admitted.and_then(|()| fabric.adopt(id(first), Kind::DeviceList, vec![])) {
        set_errno(errno);
        return null_mut();
    }
    lent.insert(id(first), Lent::new(list).0);
    // SAFETY: by the contract, `count` is null or writable.
    if let Some(count) = unsafe { count.as_mut() } {
        *count = devices.len() as c_int;
    }
    first
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_device_list(list: *mut *mut ibv_device) {
    code(host().destroy(list, Kind::DeviceList));
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char {
    device.wrapping_byte_add(offset_of!(ibv_device, name)).cast()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    let mut host = host();
    let index = host.devices.iter().position(|known| known.0.cast() == device);
    host.create(|fabric, context| {
        if !fabric.report.live.contains_key(&Kind::DeviceList) {
            return Err(fabric.report.violation("opened a device after freeing the list"));
        }
        let async_fd = fabric.open(context, index.ok_or(Errno::NODEV)?)?;
        let ops = data::operations();
        Ok(ibv_context {
            device,
            ops,
            cmd_fd: -1,
            async_fd,
            num_comp_vectors: 1,
            ..Default::default()
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    minus_one(host().destroy(context, Kind::Context))
}

fn query(call: &str, context: *mut ibv_context, port: u32) -> Result<DeviceSpec> {
    let fabric = &mut host().fabric;
    let device = fabric.enter(call, id(context), Kind::Context)?;
    (port == u32::from(PORT)).then(|| fabric.devices[device].spec.clone()).ok_or(Errno::INVAL)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_device(
    context: *mut ibv_context,
    out: *mut ibv_device_attr,
) -> c_int {
    code(query("ibv_query_device", context, PORT.into()).map(|spec| {
        let attr = ibv_device_attr {
            max_mr_size: u64::MAX,
            max_qp: c_int::MAX,
            max_cq: c_int::MAX,
            max_mr: c_int::MAX,
            max_pd: c_int::MAX,
            max_ah: c_int::MAX,
            max_qp_wr: spec.max_qp_wr as c_int,
            max_sge: spec.max_sge as c_int,
            max_cqe: spec.max_cqe as c_int,
            max_pkeys: spec.pkeys.len() as u16,
            phys_port_cnt: PORT,
            ..Default::default()
        };
        // SAFETY: by the contract, `out` is writable.
        unsafe { out.write(attr) };
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_port(context: *mut ibv_context, port: u8, out: *mut u8) -> c_int {
    use ibv_port_state::{IBV_PORT_ACTIVE, IBV_PORT_DOWN};
    code(query("ibv_query_port", context, port.into()).map(|spec| {
        let layer = spec.lid.map_or(IBV_LINK_LAYER_ETHERNET, |_| IBV_LINK_LAYER_INFINIBAND);
        let attr = ibv_port_attr {
            state: if spec.active { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
            max_mtu: IBV_MTU_4096,
            active_mtu: IBV_MTU_256 + (spec.mtu / 256).ilog2(),
            gid_tbl_len: spec.gids.len() as c_int,
            pkey_tbl_len: spec.pkeys.len() as u16,
            lid: spec.lid.unwrap_or(0),
            link_layer: layer as u8,
            // Four lanes of 25 Gbit/s.
            active_width: 2,
            active_speed: 32,
            ..Default::default()
        };
        let old_part = offset_of!(ibv_port_attr, port_cap_flags2);
        // SAFETY: by the contract, `out` has room for the old part of the structure.
        unsafe { out.copy_from_nonoverlapping((&raw const attr).cast(), old_part) };
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_ex(
    context: *mut ibv_context,
    port_num: u32,
    gid_index: u32,
    out: *mut ibv_gid_entry,
    flags: u32,
    size: usize,
) -> c_int {
    code(query("ibv_query_gid_ex", context, port_num).and_then(|spec| {
        let slot = spec.gids.get(gid_index as usize);
        let slot = slot.filter(|_| flags == 0 && size >= size_of::<ibv_gid_entry>());
        let entry = slot.ok_or(Errno::INVAL)?.ok_or(Errno::NODATA)?;
        let gid_type = match entry.kind {
            GidKind::InfiniBand => IBV_GID_TYPE_IB,
            GidKind::RoceV1 => IBV_GID_TYPE_ROCE_V1,
            GidKind::RoceV2 => IBV_GID_TYPE_ROCE_V2,
        };
        let gid = ibv_gid { raw: entry.address.octets() };
        // SAFETY: by the contract, `out` has room for `size` bytes.
        unsafe { out.write(ibv_gid_entry { gid, gid_index, port_num, gid_type, ndev_ifindex: 0 }) };
        Ok(())
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_pkey(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    out: *mut u16,
) -> c_int {
    minus_one(query("ibv_query_pkey", context, port.into()).and_then(|spec| {
        let pkey = spec.pkeys.get(index as usize).ok_or(Errno::INVAL)?;
        // SAFETY: by the contract, `out` is writable.
        unsafe { out.write(pkey.to_be()) };
        Ok(())
    }))
}

fn next_notice(context: *mut ibv_context) -> Result<Notice> {
    loop {
        let counter = host().fabric.notices(id(context))?.counter.clone();
        events::wait(&counter)?;
        let fabric = &mut host().fabric;
        if let Some(notice) = fabric.notices(id(context))?.queue.pop_front() {
            // libibverbs keeps count only of the events that name an object.
            notice.object().inspect(|object| fabric.await_acknowledgement(*object));
            return Ok(notice);
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_async_event(
    context: *mut ibv_context,
    out: *mut ibv_async_event,
) -> c_int {
    minus_one(next_notice(context).map(|notice| {
        let event_type = match notice {
            Notice::PortDown => IBV_EVENT_PORT_ERR,
            Notice::PortUp => IBV_EVENT_PORT_ACTIVE,
            Notice::Lid => IBV_EVENT_LID_CHANGE,
            Notice::Gid => IBV_EVENT_GID_CHANGE,
            Notice::Pkey => IBV_EVENT_PKEY_CHANGE,
            Notice::SubnetManager => IBV_EVENT_SM_CHANGE,
            Notice::Reregister => IBV_EVENT_CLIENT_REREGISTER,
            Notice::Cq(_) => IBV_EVENT_CQ_ERR,
            Notice::Qp(_) => IBV_EVENT_QP_FATAL,
            Notice::Fatal => IBV_EVENT_DEVICE_FATAL,
        };
        let mut event = ibv_async_event { event_type, ..Default::default() };
        match notice {
            Notice::Cq(cq) => event.element.cq = pointer(cq),
            Notice::Qp(qp) => event.element.qp = pointer(qp),
            Notice::Fatal => {}
            _ => event.element.port_num = PORT.into(),
        }
        // SAFETY: by the contract, `out` is writable.
        unsafe { out.write(event) };
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_async_event(event: *mut ibv_async_event) {
    // SAFETY: by the contract, this is an event that we wrote, whose type says which member is set.
    let (object, kind) = unsafe {
        match (*event).event_type {
            IBV_EVENT_CQ_ERR => (id((*event).element.cq), Kind::Cq),
            IBV_EVENT_QP_FATAL => (id((*event).element.qp), Kind::Qp),
            _ => return,
        }
    };
    code(host().fabric.acknowledge(object, kind, 1));
}
