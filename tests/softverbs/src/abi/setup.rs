//! Making and destroying the objects of an open device.

use std::ffi::{c_int, c_void};

use rustix::io::Errno;

use super::sys::ibv_qp_state::*;
use super::sys::*;
use super::{CHANGED, code, host, id, pointer};
use crate::control::Kind;
use crate::device::PORT;
use crate::fabric::Fabric;
use crate::memory::Region;
use crate::objects::{Id, Mr};
use crate::queues::{Change, Limits, State};
use crate::wire::Global;

const STATES: [(State, ibv_qp_state::Type); 6] = [
    (State::Reset, IBV_QPS_RESET),
    (State::Init, IBV_QPS_INIT),
    (State::ReadyToReceive, IBV_QPS_RTR),
    (State::ReadyToSend, IBV_QPS_RTS),
    (State::SendError, IBV_QPS_SQE),
    (State::Error, IBV_QPS_ERR),
];

macro_rules! destructors {
    ($($name:ident: $kind:ident,)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(object: *mut c_void) -> c_int {
            code(host().destroy(object, Kind::$kind))
        }
    )*};
}

destructors! {
    ibv_dealloc_pd: Pd,
    ibv_dereg_mr: Mr,
    ibv_destroy_ah: Ah,
    ibv_destroy_comp_channel: Channel,
    ibv_destroy_cq: Cq,
    ibv_destroy_qp: Qp,
}

fn context_of(fabric: &Fabric, object: Id) -> *mut ibv_context {
    pointer(fabric.objects.all[&object].context)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    host().create(|fabric, pd| {
        fabric.enter("ibv_alloc_pd", id(context), Kind::Context)?;
        fabric.adopt(pd, Kind::Pd, vec![id(context)])?;
        Ok(ibv_pd { context, ..Default::default() })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: c_int,
) -> *mut ibv_mr {
    // SAFETY: the contract asks this of whoever registers memory.
    let region = unsafe { Region::new(addr.cast(), length) };
    let writable = access as u32 & ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0 != 0;
    host().create(|fabric, mr| {
        let lkey = fabric.register(Mr { id: mr, pd: id(pd), region, writable })?;
        Ok(ibv_mr {
            context: context_of(fabric, mr),
            pd,
            addr,
            length,
            handle: 0,
            lkey,
            rkey: !lkey,
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> *mut ibv_ah {
    // SAFETY: by the contract, `attr` is readable; any bytes are a valid GID.
    let (attr, destination) = unsafe { (&*attr, (*attr).grh.dgid.raw.into()) };
    let (source_index, hop_limit) = (attr.grh.sgid_index.into(), attr.grh.hop_limit);
    let global = (attr.is_global != 0).then_some(Global { source_index, destination, hop_limit });

    let mut host = host();
    if let Ok(device) = host.fabric.device_of(id(pd), Kind::Pd) {
        host.fabric.report.blocked += 1;
        host =
            CHANGED.wait_while(host, |h| h.fabric.devices[device].faults.block_create_ah).unwrap();
        host.fabric.report.blocked -= 1;
    }
    host.create(|fabric, ah| {
        if attr.port_num != PORT {
            return Err(Errno::INVAL);
        }
        fabric.create_ah(ah, id(pd), attr.dlid, global)?;
        Ok(ibv_ah { context: context_of(fabric, ah), pd, handle: 0 })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
    host().create(|fabric, channel| {
        Ok(ibv_comp_channel {
            context,
            fd: fabric.create_channel(channel, id(context))?,
            refcnt: 0,
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    cqe: c_int,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> *mut ibv_cq {
    host().create(|fabric, cq| {
        if vector != 0 {
            return Err(Errno::INVAL);
        }
        fabric.create_cq(cq, id(context), (!channel.is_null()).then(|| id(channel)), cqe as u32)?;
        Ok(ibv_cq { context, channel, cq_context, cqe, ..Default::default() })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: by the contract, `attr` is readable.
    let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } =
        unsafe { attr.read() };
    let limits = Limits {
        sends: cap.max_send_wr,
        receives: cap.max_recv_wr,
        send_sges: cap.max_send_sge,
        receive_sges: cap.max_recv_sge,
        inline: cap.max_inline_data,
        signal_all: sq_sig_all != 0,
    };
    host().create(|fabric, qp| {
        if qp_type != ibv_qp_type::IBV_QPT_UD || !srq.is_null() {
            return Err(Errno::OPNOTSUPP);
        }
        let qp_num = fabric.create_qp(qp, id(pd), [id(send_cq), id(recv_cq)], limits)?;
        let context = context_of(fabric, qp);
        Ok(ibv_qp {
            context,
            qp_context,
            pd,
            send_cq,
            recv_cq,
            qp_num,
            qp_type,
            ..Default::default()
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int {
    // SAFETY: by the contract, `attr` is readable.
    let attr = unsafe { &*attr };
    let mut rest = mask as u32;
    let mut has = |bit: ibv_qp_attr_mask| {
        let before = rest;
        rest &= !bit.0;
        rest != before
    };
    let state = STATES.iter().find(|(_, raw)| *raw == attr.qp_state).map(|(state, _)| *state);
    let change = Change {
        state: state.filter(|_| has(ibv_qp_attr_mask::IBV_QP_STATE)),
        port: has(ibv_qp_attr_mask::IBV_QP_PORT).then_some(attr.port_num),
        pkey_index: has(ibv_qp_attr_mask::IBV_QP_PKEY_INDEX).then_some(attr.pkey_index),
        qkey: has(ibv_qp_attr_mask::IBV_QP_QKEY).then_some(attr.qkey),
        has_psn: has(ibv_qp_attr_mask::IBV_QP_SQ_PSN),
    };
    has(ibv_qp_attr_mask::IBV_QP_CUR_STATE);
    let fabric = &mut host().fabric;
    if rest != 0 {
        return code(Err(fabric
            .report
            .violation(format!("set unsupported QP attributes {rest:#x}"))));
    }
    // SAFETY: the fabric has just found the queue pair to be alive, and is still locked.
    code(fabric.modify_qp(id(qp), change).map(|state| unsafe { (*qp).state = raw_state(state) }))
}

fn raw_state(state: State) -> ibv_qp_state::Type {
    STATES.iter().find(|(known, _)| *known == state).expect("every state is listed").1
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    _mask: c_int,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    let fabric = &mut host().fabric;
    code(fabric.enter("ibv_query_qp", id(qp), Kind::Qp).map(|_| {
        let known = fabric.qp(id(qp));
        let cap = ibv_qp_cap {
            max_send_wr: known.limits.sends,
            max_recv_wr: known.limits.receives,
            max_send_sge: known.limits.send_sges,
            max_recv_sge: known.limits.receive_sges,
            max_inline_data: known.limits.inline,
        };
        let current = ibv_qp_attr {
            qp_state: raw_state(known.state),
            cur_qp_state: raw_state(known.state),
            qkey: known.qkey,
            pkey_index: known.pkey_index as u16,
            port_num: PORT,
            cap,
            ..Default::default()
        };
        let sq_sig_all = known.limits.signal_all.into();
        // SAFETY: the queue pair is alive, and by the contract both outputs are writable.
        unsafe {
            let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = *qp;
            attr.write(current);
            init.write(ibv_qp_init_attr {
                qp_context,
                send_cq,
                recv_cq,
                srq,
                cap,
                qp_type,
                sq_sig_all,
            });
        }
    }))
}
