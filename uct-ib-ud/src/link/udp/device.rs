//! Finds the network interfaces, and chooses one.

use std::cmp::Reverse;
use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use uct_core::Error;

use super::socket::Socket;
use crate::Settings;

/// One address of a network interface.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct UdpDevice {
    /// The interface, as `UCX_NET_DEVICES` would name it.
    pub name: String,
    /// The system's number for the interface.
    pub index: u32,
    /// The address.
    pub ip: IpAddr,
    /// Whether the interface is up and has a carrier.
    pub up: bool,
    /// Whether there is hardware behind it, unlike a bridge or a tunnel.
    pub physical: bool,
    /// The longest IP packet.
    pub mtu: usize,
    /// Its speed in Mb/s, if the driver tells.
    pub megabits: Option<u32>,
}

impl UdpDevice {
    /// Lower is better.
    fn rank(&self) -> impl Ord + use<> {
        let link_local = match self.ip {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        };
        let speed = Reverse(self.megabits);
        (self.ip.is_loopback(), link_local, !self.physical, speed, self.ip.is_ipv6(), self.index)
    }

    /// Whether a socket bound to `ip` is reached through this device.
    fn serves(&self, ip: IpAddr) -> bool {
        match ip {
            _ if ip.is_unspecified() => ip.is_ipv6() || self.ip.is_ipv4(),
            IpAddr::V4(ip) if ip.is_loopback() => self.ip == Ipv4Addr::LOCALHOST,
            _ => self.ip == ip,
        }
    }
}

/// Every address of every interface.
pub(super) fn list() -> Result<Vec<UdpDevice>, Error> {
    let failed = |call| move |cause| Error::System { call, device: "the network".into(), cause };
    let socket = Socket::new((Ipv4Addr::LOCALHOST, 0).into()).map_err(failed("socket"))?;
    let interfaces = if_addrs::get_if_addrs().map_err(failed("getifaddrs"))?;
    let describe = |interface: if_addrs::Interface| {
        let sysfs = Path::new("/sys/class/net").join(&interface.name);
        let speed = fs::read_to_string(sysfs.join("speed")).unwrap_or_default();
        Some(UdpDevice {
            // This fails only if the interface has just gone.
            mtu: socket.interface_mtu(&interface.name).ok()?,
            index: interface.index.unwrap_or(0),
            ip: interface.ip(),
            up: interface.is_oper_up(),
            physical: sysfs.join("device").exists() || sysfs.join("bonding").exists(),
            megabits: speed.trim().parse().ok().filter(|&megabits| megabits > 0),
            name: interface.name,
        })
    };
    Ok(interfaces.into_iter().filter_map(describe).collect())
}

/// The device that `settings` lead to, with the address to publish, and why.
pub(super) fn choose(
    devices: &[UdpDevice],
    settings: &Settings,
) -> Result<(UdpDevice, &'static str), Error> {
    let names = &settings.net_devices;
    let wanted = settings.udp_address.map(|ip| ip.to_canonical());
    let specific = wanted.filter(|ip| !ip.is_unspecified());
    let fitting = devices
        .iter()
        .filter(|device| names.is_empty() || names.contains(&device.name))
        .filter(|device| wanted.is_none_or(|ip| device.serves(ip)));
    let Some(best) = fitting.min_by_key(|device| (!device.up, device.rank())) else {
        let named =
            if names.is_empty() { "".into() } else { format!(" named {}", names.join(" or ")) };
        let address = specific.map_or("a usable address".into(), |ip| format!("the address {ip}"));
        let all: Vec<_> = devices.iter().map(|one| format!("{} ({})", one.name, one.ip)).collect();
        let all = if all.is_empty() { "none".into() } else { all.join(", ") };
        return Err(Error::Device(format!(
            "no network interface{named} has {address}; found {all}"
        )));
    };
    if !best.up {
        return Err(Error::Device(format!("the network interface {} is down", best.name)));
    }
    let reason = match (specific, names.len()) {
        (Some(_), _) => "it has the configured address",
        (None, 0) if best.ip.is_loopback() => "no other interface is up",
        (None, 0) => "the best interface that is up",
        (None, 1) => "it was named",
        (None, _) => "the best of those named",
    };
    Ok((UdpDevice { ip: specific.unwrap_or(best.ip), ..best.clone() }, reason))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(names: &[&str], address: Option<&str>) -> Result<String, String> {
        let devices = [
            ("lo", "127.0.0.1", true, false, None),
            ("bridge", "198.51.100.1", true, false, Some(400_000)),
            ("slow", "198.51.100.2", true, true, Some(1000)),
            ("fast", "fe80::3", true, true, Some(100_000)),
            ("fast", "2001:db8::3", true, true, Some(100_000)),
            ("unplugged", "198.51.100.4", false, true, Some(200_000)),
        ]
        .map(|(name, ip, up, physical, megabits)| {
            let (name, ip) = (name.into(), ip.parse().unwrap());
            UdpDevice { name, index: 1, ip, up, physical, mtu: 1500, megabits }
        });
        let settings = Settings {
            net_devices: names.iter().map(|&name| name.into()).collect(),
            udp_address: address.map(|ip| ip.parse().unwrap()),
            ..Settings::default()
        };
        let (device, _) = choose(&devices, &settings).map_err(|error| error.to_string())?;
        Ok(device.ip.to_string())
    }

    #[test]
    fn the_fastest_hardware_that_fits_the_settings_wins() {
        assert_eq!(chosen(&[], None).unwrap(), "2001:db8::3");
        assert_eq!(chosen(&[], Some("0.0.0.0")).unwrap(), "198.51.100.2");
        assert_eq!(chosen(&[], Some("127.0.0.9")).unwrap(), "127.0.0.9");
        assert_eq!(chosen(&["lo", "bridge", "unplugged"], None).unwrap(), "198.51.100.1");
    }

    #[test]
    fn what_was_named_is_never_replaced() {
        assert!(chosen(&["unplugged"], None).unwrap_err().contains("unplugged is down"));
        assert!(chosen(&["absent"], None).unwrap_err().contains("named absent"));
        assert!(chosen(&["lo"], Some("198.51.100.2")).unwrap_err().contains("named lo has the"));
    }
}
