//! The whole of the state, and the calls that set objects up.

use std::collections::VecDeque;

use rustix::io::{Errno, Result};

use crate::control::{Kind, Report, Request};
use crate::device::{Device, Fuse};
use crate::events::Events;
use crate::objects::{Context, Id, Mr, Objects};
use crate::queues::{Cq, Limits, Qp, State};

const FIRST_QP_NUMBER: u32 = 0x100;

/// Devices that can reach each other, and everything made on them.
pub struct Fabric {
    pub devices: Vec<Device>,
    pub objects: Objects,
    pub report: Report,
    pub random: fastrand::Rng,
    fail_call: (Fuse, Errno),
    serial: u32,
}

impl Fabric {
    pub fn new() -> Self {
        Self {
            devices: Vec::new(),
            objects: Objects::default(),
            report: Report::default(),
            random: fastrand::Rng::with_seed(1),
            fail_call: (Fuse(None), Errno::IO),
            serial: FIRST_QP_NUMBER,
        }
    }

    pub fn control(&mut self, request: Request) -> std::result::Result<Report, String> {
        let mut taken = Vec::new();
        match request {
            Request::Add(spec) => self.add_device(spec)?,
            Request::Inject(name, fault) => {
                // Earlier sends see the device as it was; those released have no poll to wait for.
                self.execute_all_sends();
                self.inject(self.find_device(&name)?, fault);
                self.execute_all_sends();
            }
            Request::Raise(name, event) => {
                self.execute_all_sends();
                self.raise(self.find_device(&name)?, event);
            }
            Request::FailCall { after, errno } => {
                self.fail_call = (Fuse(Some(after)), Errno::from_raw_os_error(errno));
                self.report.failed_call = None;
            }
            Request::TakeViolations => taken = std::mem::take(&mut self.report.violations),
            Request::Report => {}
        }
        let mut report = self.report.clone();
        report.violations.append(&mut taken);
        Ok(report)
    }

    /// A number that has not been given before.
    pub fn next_serial(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    /// Counts a set-up call, and fails it if its turn has come or its device is dead.
    pub fn admit(&mut self, call: &str, device: Option<usize>) -> Result<()> {
        if self.fail_call.0.fires() {
            self.report.failed_call = Some(call.to_owned());
            return Err(self.fail_call.1);
        }
        if device.is_some_and(|device| self.devices[device].dead) { Err(Errno::IO) } else { Ok(()) }
    }

    /// Admits a set-up call on an object, and gives the object's device.
    pub fn enter(&mut self, call: &str, id: Id, kind: Kind) -> Result<usize> {
        let device = self.device_of(id, kind)?;
        self.admit(call, Some(device))?;
        let is_orphan = self.objects.contexts[&self.objects.all[&id].context].is_orphan;
        if is_orphan { Err(Errno::IO) } else { Ok(device) }
    }

    /// Gives the descriptor for asynchronous events.
    pub fn open(&mut self, id: Id, device: usize) -> Result<i32> {
        self.admit("ibv_open_device", Some(device))?;
        let events = Events::new()?;
        let fd = events.fd();
        self.adopt(id, Kind::Context, Vec::new())?;
        self.objects.contexts.insert(id, Context { device, is_orphan: false, events });
        Ok(fd)
    }

    /// Gives the lkey.
    pub fn register(&mut self, mr: Mr) -> Result<u32> {
        let device = self.enter("ibv_reg_mr", mr.pd, Kind::Pd)?;
        let Objects { all, contexts, mrs, .. } = &self.objects;
        let pinned = mrs.values().filter(|mr| contexts[&all[&mr.id].context].device == device);
        let wanted = pinned.chain([&mr]).map(|mr| mr.region.len());
        if wanted.fold(0, usize::saturating_add) > self.devices[device].spec.memlock {
            return Err(Errno::NOMEM);
        }
        self.adopt(mr.id, Kind::Mr, vec![mr.pd])?;
        let lkey = self.next_serial();
        self.objects.mrs.insert(lkey, mr);
        Ok(lkey)
    }

    /// Gives the channel's descriptor.
    pub fn create_channel(&mut self, id: Id, context: Id) -> Result<i32> {
        let device = self.enter("ibv_create_comp_channel", context, Kind::Context)?;
        if !self.devices[device].spec.completion_channels {
            return Err(Errno::OPNOTSUPP);
        }
        let events = Events::new()?;
        let fd = events.fd();
        self.adopt(id, Kind::Channel, vec![context])?;
        self.objects.channels.insert(id, events);
        Ok(fd)
    }

    pub fn create_cq(&mut self, id: Id, context: Id, channel: Option<Id>, size: u32) -> Result<()> {
        let device = self.enter("ibv_create_cq", context, Kind::Context)?;
        channel.map(|channel| self.object(channel, Kind::Channel)).transpose()?;
        if !(1..=self.devices[device].spec.max_cqe).contains(&size) {
            return Err(Errno::INVAL);
        }
        self.adopt(id, Kind::Cq, [context].into_iter().chain(channel).collect())?;
        let (capacity, entries) = (size as usize, VecDeque::new());
        let cq = Cq { device, channel, capacity, entries, armed: None, broken: false };
        self.objects.cqs.insert(id, cq);
        Ok(())
    }

    /// Gives the queue pair's number.
    pub fn create_qp(&mut self, id: Id, pd: Id, cqs: [Id; 2], limits: Limits) -> Result<u32> {
        let device = self.enter("ibv_create_qp", pd, Kind::Pd)?;
        cqs.iter().try_for_each(|cq| self.object(*cq, Kind::Cq).map(drop))?;
        let fresh = self.next_serial();
        let spec = &self.devices[device].spec;
        if limits.sends.max(limits.receives) > spec.max_qp_wr
            || limits.send_sges.max(limits.receive_sges) > spec.max_sge
            || limits.sends > spec.max_sends
            || limits.send_sges > spec.max_ud_sge
            || limits.inline > spec.max_inline
        {
            return Err(Errno::INVAL);
        }
        let lowest = if spec.reuse_qp_numbers { FIRST_QP_NUMBER } else { fresh };
        let is_free = |number: &u32| self.find_qp(device, *number).is_none();
        let number = (lowest..1 << 24).find(is_free).ok_or(Errno::NOMEM)?;
        self.adopt(id, Kind::Qp, vec![pd, cqs[0], cqs[1]])?;
        let qp = Qp {
            device,
            number,
            pd,
            send_cq: cqs[0],
            receive_cq: cqs[1],
            limits,
            state: State::Reset,
            qkey: 0,
            pkey_index: 0,
            sends: VecDeque::new(),
            executed: 0,
            receives: VecDeque::new(),
        };
        self.objects.qps.insert(id, qp);
        Ok(number)
    }
}
