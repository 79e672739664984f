//! Finding the RDMA ports, and choosing one.

use std::sync::Arc;

use serde::Serialize;
use uct_core::Error;

use super::api::{Device, DeviceList};
use super::local::Local;
use super::port::{Port, PortState};
use super::sys::Library;
use crate::Settings;

/// An RDMA device and its limits.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RdmaDevice {
    /// Its name, such as `mlx5_0`.
    pub name: String,
    /// Its place in the system's list, by which it can also be named.
    pub index: usize,
    /// The most entries in a send or receive queue.
    pub max_queue_len: u32,
    /// The most scatter-gather entries in a send.
    pub max_sge: u32,
    /// The most address handles, of which each peer host takes one for each path.
    pub max_address_handles: u32,
    /// Its ports.
    pub ports: Vec<Port>,
}

/// An entry of `Settings::net_devices`: a name or an index, then perhaps a colon and a port.
#[derive(Clone, Copy)]
struct Selector<'a> {
    device: &'a str,
    port: Option<u8>,
}

impl<'a> Selector<'a> {
    fn parse(text: &'a str) -> Self {
        match text.rsplit_once(':').map(|(device, port)| (device, port.parse())) {
            Some((device, Ok(port))) => Self { device, port: Some(port) },
            _ => Self { device: text, port: None },
        }
    }

    fn names(self, name: &str, index: usize) -> bool {
        self.device == name || self.device.parse() == Ok(index)
    }

    /// Whether it cannot mean a network interface.
    fn looks_like_rdma(self) -> bool {
        self.port.is_some() || self.device.parse::<usize>().is_ok()
    }
}

/// The RDMA devices that were found, and what stood in the way.
#[derive(Default)]
pub struct Inventory {
    pub devices: Vec<(Arc<Device>, RdmaDevice)>,
    /// Why there is less here than one might expect. None of this is an error by itself.
    pub notes: Vec<String>,
    /// Faults that may hide an active port.
    pub errors: Vec<Error>,
    /// The names of all devices, opened or not.
    listed: Vec<String>,
}

/// The port that a link would open.
pub struct Selection {
    pub device: Arc<Device>,
    pub limits: RdmaDevice,
    pub local: Local,
    pub reason: String,
}

impl Inventory {
    /// Opens the devices that `wanted` names, or all if it is empty.
    pub fn take(settings: &Settings, wanted: &[String]) -> Self {
        let mut inventory = Self::default();
        let Some(list) = inventory.list(settings) else { return inventory };
        for (index, listed) in list.iter().enumerate() {
            let name = &listed.name;
            inventory.listed.push(name.clone());
            if !is_wanted(wanted, name, index, None) {
                continue;
            }
            if !listed.has_ud {
                inventory.notes.push(format!("{name} is neither InfiniBand nor RoCE"));
                continue;
            }
            match listed.open().and_then(|device| describe(device, index)) {
                Ok(device) => inventory.devices.push(device),
                Err(error) => inventory.errors.push(error),
            }
        }
        if inventory.listed.is_empty() {
            let remedy = "install ibverbs-providers, and give a container /dev/infiniband";
            inventory.notes.push(format!("there is no RDMA device: if there should be, {remedy}"));
        }
        inventory
    }

    fn list(&mut self, settings: &Settings) -> Option<DeviceList> {
        let path = settings.verbs_library.as_deref();
        let library = path.map_or_else(Library::system, Library::load).map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            match path {
                Some(_) => self.errors.push(Error::Device(format!("cannot load {cause}"))),
                None => {
                    self.notes.push(format!("cannot load {cause}: install rdma-core 32 or later"))
                }
            }
        });
        let list = DeviceList::new(library.ok()?).map_err(|cause| {
            if cause.raw_os_error() == Some(libc::ENOSYS) {
                self.notes.push("the kernel offers no RDMA: load ib_uverbs and a driver".into());
            } else {
                let (call, device) = ("ibv_get_device_list", "this host".into());
                self.errors.push(Error::System { call, device, cause });
            }
        });
        list.ok()
    }

    /// The best active port that the settings allow: one that can be used, then one that is not
    /// merely link-local, then the fastest, then InfiniBand, then the first.
    ///
    /// `None` means that RDMA is absent rather than broken, and was not asked for.
    pub fn select(&mut self, settings: &Settings) -> Result<Option<Selection>, Error> {
        let wanted = &settings.net_devices;
        let mut active = Vec::new();
        for (device, found) in &self.devices {
            let allowed =
                |port: &&Port| is_wanted(wanted, &found.name, found.index, Some(port.number));
            for port in found.ports.iter().filter(allowed) {
                let remedy = match port.state {
                    PortState::Active => {
                        active.push((
                            device,
                            found,
                            Local::new(&found.name, port.clone(), settings),
                        ));
                        continue;
                    }
                    PortState::Down => "check its cable, and that its interface is up",
                    PortState::Initializing => "start a subnet manager, such as opensm",
                };
                self.notes
                    .push(format!("{}:{} is {}: {remedy}", found.name, port.number, port.state));
            }
        }
        let reason = match active.len() {
            1 if wanted.is_empty() => "the only active port".into(),
            1 => "named in the settings".into(),
            count => format!("the best of {count} active ports"),
        };
        let best =
            active.into_iter().rev().max_by_key(|(_, _, local)| local.as_ref().ok().map(merit));
        if let Some((device, found, local)) = best {
            let (device, limits) = (device.clone(), found.clone());
            return Ok(Some(Selection { device, limits, local: local?, reason }));
        }
        if !self.errors.is_empty() {
            return Err(self.errors.remove(0));
        }
        let names_rdma = wanted.iter().map(|text| Selector::parse(text)).any(|selector| {
            selector.looks_like_rdma() || self.listed.iter().any(|name| name == selector.device)
        });
        if names_rdma { Err(self.absence(settings)) } else { Ok(None) }
    }

    /// The error for a caller who needs the port that [`select`](Self::select) did not find.
    pub fn absence(&self, settings: &Settings) -> Error {
        let mut parts = vec![match settings.net_devices.as_slice() {
            [] => "no RDMA port is active".into(),
            wanted => format!("no active RDMA port matches {}", wanted.join(",")),
        }];
        if !self.listed.is_empty() {
            parts.push(format!("the devices are {}", self.listed.join(", ")));
        }
        parts.extend(self.notes.iter().cloned());
        Error::Device(parts.join("; "))
    }
}

fn merit(local: &Local) -> impl Ord + use<> {
    (!local.gid.is_link_local(), local.port.gigabits as u32, !local.port.is_roce)
}

/// With no `port`, whether any port of the device might be.
fn is_wanted(wanted: &[String], name: &str, index: usize, port: Option<u8>) -> bool {
    wanted.is_empty()
        || wanted.iter().map(|text| Selector::parse(text)).any(|selector| {
            selector.names(name, index) && selector.port.zip(port).is_none_or(|(a, b)| a == b)
        })
}

fn describe(device: Arc<Device>, index: usize) -> Result<(Arc<Device>, RdmaDevice), Error> {
    let limits = device.attributes()?;
    let at_least_one = |limit: i32| limit.max(1).cast_unsigned();
    let found = RdmaDevice {
        name: device.name().into(),
        index,
        max_queue_len: at_least_one(limits.max_qp_wr.min(limits.max_cqe)),
        max_sge: at_least_one(limits.max_sge),
        max_address_handles: at_least_one(limits.max_ah),
        ports: (1..=limits.phys_port_cnt)
            .map(|port| device.port(port))
            .collect::<Result<_, _>>()?,
    };
    Ok((device, found))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_are_named_by_device_or_index() {
        let picks = |text: &str| is_wanted(&["eth0".into(), text.into()], "mlx5_1", 3, Some(2));
        assert!(["mlx5_1", "mlx5_1:2", "3", "3:2"].into_iter().all(picks));
        assert!(
            !["mlx5_1:1", "mlx5_10", "mlx5", "2", "3:1", "mlx5_1:x", ""].into_iter().any(picks)
        );
    }

    #[test]
    fn a_missing_rdma_device_is_an_error_but_an_interface_is_not() {
        let select = |name: &str| {
            let settings = Settings { net_devices: vec![name.into()], ..Settings::default() };
            Inventory { listed: vec!["rxe0".into()], ..Inventory::default() }.select(&settings)
        };
        assert!(matches!(select("eth0"), Ok(None)));
        for name in ["mlx5_9:1", "7", "rxe0"] {
            let error = select(name).err().unwrap().to_string();
            assert!(error.contains(name) && error.contains("the devices are rxe0"), "{error}");
        }
    }
}
