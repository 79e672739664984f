//! A device's port, its faults and its asynchronous events.

use std::net::Ipv6Addr;

use crate::control::{DeviceSpec, Event, Fault, Gid};
use crate::fabric::Fabric;
use crate::objects::Id;

/// The only port.
pub const PORT: u8 = 1;

/// An asynchronous event as the program sees it.
#[derive(Clone, Copy)]
pub enum Notice {
    PortDown,
    PortUp,
    Lid,
    Gid,
    Pkey,
    SubnetManager,
    Reregister,
    Cq(Id),
    Qp(Id),
    Fatal,
}

impl Notice {
    pub fn object(self) -> Option<Id> {
        match self {
            Self::Cq(id) | Self::Qp(id) => Some(id),
            _ => None,
        }
    }
}

/// Fires once, after a set number of occasions have passed.
#[derive(Default)]
pub struct Fuse(pub Option<u32>);

impl Fuse {
    pub fn fires(&mut self) -> bool {
        let left = self.0;
        self.0 = left.and_then(|left| left.checked_sub(1));
        left == Some(0)
    }
}

#[derive(Default)]
pub struct Faults {
    pub loss: f64,
    pub hold_sends: bool,
    pub block_create_ah: bool,
    pub fail_create_ah: Option<i32>,
    pub refuse_send: Fuse,
    pub fail_doorbell: Fuse,
    pub refuse_receive: Fuse,
    pub fail_send: Fuse,
    pub foreign_gid: Option<Ipv6Addr>,
}

pub struct Device {
    pub spec: DeviceSpec,
    pub faults: Faults,
    pub dead: bool,
    /// Stands for the MAC address: it differs between devices, and after each change.
    pub mac: u32,
    /// Counts changes of subnet manager.
    pub manager: u32,
}

impl Device {
    pub fn gid(&self, index: usize) -> Option<Gid> {
        *self.spec.gids.get(index)?
    }

    pub fn is_up(&self) -> bool {
        self.spec.active && !self.dead
    }
}

impl Fabric {
    pub fn add_device(&mut self, spec: DeviceSpec) -> Result<(), String> {
        if spec.name.len() > 63 || self.find_device(&spec.name).is_ok() {
            return Err(format!("the name {} is too long or taken", spec.name));
        }
        if ![256, 512, 1024, 2048, 4096].contains(&spec.mtu) {
            return Err(format!("{} is not a verbs MTU", spec.mtu));
        }
        let mac = self.next_serial();
        self.devices.push(Device { spec, faults: Faults::default(), dead: false, mac, manager: 0 });
        Ok(())
    }

    pub fn find_device(&self, name: &str) -> Result<usize, String> {
        let index = self.devices.iter().position(|device| device.spec.name == name);
        index.ok_or_else(|| format!("there is no device {name}"))
    }

    pub fn inject(&mut self, device: usize, fault: Fault) {
        let faults = &mut self.devices[device].faults;
        match fault {
            Fault::Loss(share) => faults.loss = share,
            Fault::HoldSends(hold) => faults.hold_sends = hold,
            Fault::BlockCreateAh(block) => faults.block_create_ah = block,
            Fault::FailCreateAh(errno) => faults.fail_create_ah = errno,
            Fault::RefuseSendAfter(count) => faults.refuse_send = Fuse(Some(count)),
            Fault::FailDoorbellAfter(count) => faults.fail_doorbell = Fuse(Some(count)),
            Fault::RefuseReceiveAfter(count) => faults.refuse_receive = Fuse(Some(count)),
            Fault::FailSendAfter(count) => faults.fail_send = Fuse(Some(count)),
            Fault::ForeignGid(gid) => faults.foreign_gid = gid,
            Fault::NewMac => self.devices[device].mac = self.next_serial(),
            Fault::Replug => {
                self.devices[device].dead = false;
                let contexts = self.objects.contexts.values_mut();
                contexts.filter(|it| it.device == device).for_each(|it| it.is_orphan = true);
            }
        }
    }

    pub fn raise(&mut self, index: usize, event: Event) {
        let device = &mut self.devices[index];
        let notice = match event {
            Event::PortDown => {
                device.spec.active = false;
                Notice::PortDown
            }
            Event::PortUp => {
                device.spec.active = true;
                Notice::PortUp
            }
            Event::Lid(lid) => {
                device.spec.lid = Some(lid);
                Notice::Lid
            }
            Event::Gids(gids) => {
                device.spec.gids = gids;
                Notice::Gid
            }
            Event::Pkeys(pkeys) => {
                device.spec.pkeys = pkeys;
                Notice::Pkey
            }
            Event::SubnetManager => {
                device.manager += 1;
                Notice::SubnetManager
            }
            Event::Reregister => {
                device.manager += 1;
                Notice::Reregister
            }
            Event::Fatal => {
                device.dead = true;
                Notice::Fatal
            }
            Event::CqError => {
                let cqs = self.objects.cqs.iter().filter(|(_, cq)| cq.device == index);
                let cqs: Vec<_> = cqs.map(|(id, _)| *id).collect();
                return cqs.into_iter().for_each(|cq| self.break_cq(cq));
            }
            Event::QpError => {
                let qps = self.qps_where(|qp| qp.device == index);
                return qps.into_iter().for_each(|qp| self.break_qp(qp));
            }
        };
        let contexts = self.objects.contexts.values_mut();
        contexts.filter(|context| context.device == index).for_each(|c| c.events.push(notice));
    }

    /// Tells the context that owns an object.
    pub fn notify(&mut self, object: Id, notice: Notice) {
        let context = self.objects.all[&object].context;
        self.objects.contexts.entry(context).and_modify(|context| context.events.push(notice));
    }
}
