//! Posting, polling and completion events.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::{null_mut, with_exposed_provenance};
use std::slice;

use rustix::io::{Errno, Result};

use super::sys::*;
use super::{code, host, id, minus_one, pointer};
use crate::control::Kind;
use crate::events;
use crate::fabric::Fabric;
use crate::objects::Id;
use crate::queues::{Armed, Completion, Done, Failure, Receive, Send, Sge};

pub fn operations() -> ibv_context_ops {
    ibv_context_ops {
        post_send: Some(post_send),
        post_recv: Some(post_recv),
        poll_cq: Some(poll_cq),
        req_notify_cq: Some(req_notify_cq),
        ..Default::default()
    }
}

/// # Safety
///
/// `list` has `count` entries.
unsafe fn read_sges(list: *const ibv_sge, count: c_int) -> Vec<Sge> {
    // SAFETY: the index is below `count`.
    let sges = (0..count).map(|index| unsafe { *list.offset(index as isize) });
    sges.map(|sge| Sge { address: sge.addr as usize, len: sge.length as usize, lkey: sge.lkey })
        .collect()
}

/// # Safety
///
/// `wr` is a request that `ibv_post_send` may be given.
unsafe fn post_one_send(fabric: &mut Fabric, qp: Id, wr: &ibv_send_wr) -> Result<()> {
    if wr.opcode != ibv_wr_opcode::IBV_WR_SEND {
        return Err(fabric.report.violation("posted something other than a plain send"));
    }
    let has = |flag: ibv_send_flags| wr.send_flags & flag.0 != 0;
    let inline = has(ibv_send_flags::IBV_SEND_INLINE);
    // SAFETY: a request to a UD queue pair has its list and the `ud` member.
    let (sges, ud) = unsafe { (read_sges(wr.sg_list, wr.num_sge), wr.wr.ud) };
    if sges.iter().any(|sge| sge.len == 0) && !inline {
        return Err(fabric
            .report
            .violation("posted an empty entry, which some NICs take for 2 GiB"));
    }
    let mut payload = Vec::new();
    for sge in sges.iter().filter(|sge| inline && sge.len > 0) {
        // SAFETY: inline data is readable during the call.
        payload.extend(unsafe {
            slice::from_raw_parts(with_exposed_provenance::<u8>(sge.address), sge.len)
        });
    }
    let send = Send {
        wr_id: wr.wr_id,
        ah: id(ud.ah),
        remote_qp: ud.remote_qpn,
        qkey: ud.remote_qkey,
        signalled: has(ibv_send_flags::IBV_SEND_SIGNALED),
        solicited: has(ibv_send_flags::IBV_SEND_SOLICITED),
        sges,
        payload,
    };
    fabric.post_send(qp, send, inline)
}

unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    mut wr: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    let fabric = &mut host().fabric;
    let mut result = Ok(());
    while result.is_ok() && !wr.is_null() {
        // SAFETY: by the contract, `wr` is a list of valid requests and `bad` is writable.
        unsafe {
            result = post_one_send(fabric, id(qp), &*wr).inspect_err(|_| *bad = wr);
            wr = (*wr).next;
        }
    }
    if result.is_ok()
        && let Ok(device) = fabric.device_of(id(qp), Kind::Qp)
        && fabric.devices[device].faults.fail_doorbell.fires()
    {
        // SAFETY: by the contract, `bad` is writable.
        unsafe { bad.write(null_mut()) };
        return code(Err(Errno::ACCESS));
    }
    fabric.ring_doorbell(id(qp));
    code(result)
}

unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    mut wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    let fabric = &mut host().fabric;
    let mut result = Ok(());
    while result.is_ok() && !wr.is_null() {
        // SAFETY: by the contract, `wr` is a list of valid requests and `bad` is writable.
        unsafe {
            let receive =
                Receive { wr_id: (*wr).wr_id, sges: read_sges((*wr).sg_list, (*wr).num_sge) };
            result = fabric.post_receive(id(qp), receive).inspect_err(|_| *bad = wr);
            wr = (*wr).next;
        }
    }
    code(result)
}

fn work_completion(completion: Completion) -> ibv_wc {
    use ibv_wc_opcode::{IBV_WC_RECV, IBV_WC_SEND};
    use ibv_wc_status::*;
    let Completion { wr_id, qp_number: qp_num, is_send, done, .. } = completion;
    let base = ibv_wc { wr_id, qp_num, byte_len: u32::MAX, ..Default::default() };
    match done {
        Done::Sent => ibv_wc { opcode: IBV_WC_SEND, ..base },
        Done::Received(arrival) => ibv_wc {
            opcode: IBV_WC_RECV,
            byte_len: arrival.len as u32,
            src_qp: arrival.source_qp,
            slid: arrival.source_lid,
            sl: arrival.service_level,
            wc_flags: if arrival.has_grh { ibv_wc_flags::IBV_WC_GRH.0 } else { 0 },
            ..base
        },
        Done::Failed(failure) => ibv_wc {
            status: match failure {
                Failure::Length => IBV_WC_LOC_LEN_ERR,
                Failure::Protection => IBV_WC_LOC_PROT_ERR,
                Failure::Flushed => IBV_WC_WR_FLUSH_ERR,
                Failure::General => IBV_WC_GENERAL_ERR,
            },
            // The opcode of a failed completion is undefined, so it is the wrong one.
            opcode: if is_send { IBV_WC_RECV } else { IBV_WC_SEND },
            ..base
        },
    }
}

unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, most: c_int, out: *mut ibv_wc) -> c_int {
    let Ok(polled) = host().fabric.poll(id(cq), most.max(0) as usize) else { return -1 };
    let count = polled.len() as c_int;
    for (index, completion) in polled.into_iter().enumerate() {
        // SAFETY: by the contract, `out` has room for `most` entries.
        unsafe { out.add(index).write(work_completion(completion)) };
    }
    count
}

extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    code(host().fabric.arm(id(cq), if solicited_only == 0 { Armed::Any } else { Armed::Solicited }))
}

fn next_cq(channel: Id) -> Result<*mut ibv_cq> {
    loop {
        let counter = host().fabric.cq_events(channel)?.counter.clone();
        events::wait(&counter)?;
        let fabric = &mut host().fabric;
        if let Some(cq) = fabric.cq_events(channel)?.queue.pop_front() {
            fabric.await_acknowledgement(cq);
            return Ok(pointer(cq));
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    cq: *mut *mut ibv_cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    // SAFETY: by the contract, both outputs are writable, and a queue outlives its given events.
    minus_one(next_cq(id(channel)).map(|next| unsafe {
        cq.write(next);
        cq_context.write((*next).cq_context);
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(cq: *mut ibv_cq, events: c_uint) {
    code(host().fabric.acknowledge(id(cq), Kind::Cq, events));
}
