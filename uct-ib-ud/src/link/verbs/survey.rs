//! A report on this host's RDMA devices, for people.

use serde::Serialize;

use super::api::memlock_limit;
use super::port::Gid;
use super::rx;
use super::select::{Inventory, RdmaDevice, Selection};
use crate::Settings;

/// What [`survey`] found.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Survey {
    /// Every InfiniBand or RoCE device that could be opened, whatever the settings name.
    pub devices: Vec<RdmaDevice>,
    /// The port that the verbs link would use.
    pub chosen: Option<ChosenPort>,
    /// The bytes that this process may register, if there is a limit.
    pub memlock_limit: Option<usize>,
    /// What stands in the way, each with its remedy where one is known.
    pub problems: Vec<String>,
}

/// The port that the verbs link would use, and how.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ChosenPort {
    /// Such as `mlx5_0:1`.
    pub name: String,
    /// Why this port.
    pub reason: String,
    /// The GID that it would send from.
    pub gid: Gid,
    /// Why this GID.
    pub gid_reason: &'static str,
    /// The P_Key, with its membership bit.
    pub pkey: u16,
    /// About how many bytes an iface registers before it has much traffic.
    pub memlock_needed: usize,
}

/// Looks at this host's RDMA devices, and says which port `settings` would choose.
///
/// This sends nothing, and leaves nothing open.
pub fn survey(settings: &Settings) -> Survey {
    let mut inventory = Inventory::take(settings, &[]);
    let selected = inventory.select(settings);
    let mut problems = inventory.notes;
    problems
        .extend(inventory.errors.iter().chain(selected.as_ref().err()).map(ToString::to_string));
    let chosen = selected.ok().flatten().map(|selection| ChosenPort::new(selection, settings));
    let memlock_limit = memlock_limit();
    if let Some(ChosenPort { name, gid, memlock_needed: needed, .. }) = &chosen {
        if gid.is_link_local() {
            let remedy = "give its network interface an IP address";
            problems.push(format!("{name} would use {gid}, which is link-local: {remedy}"));
        }
        if let Some(allowed) = memlock_limit.filter(|allowed| allowed < needed) {
            problems.push(format!(
                "an iface locks about {needed} bytes, and memlock allows {allowed}: \
                 raise it with `ulimit -l`, or lower UCX_UD_RX_QUEUE_LEN"
            ));
        }
    }
    let devices = inventory.devices.into_iter().map(|(_, found)| found).collect();
    Survey { devices, chosen, memlock_limit, problems }
}

impl ChosenPort {
    fn new(Selection { local, limits, reason, .. }: Selection, settings: &Settings) -> Self {
        let receives = settings.rx_queue_len.min(limits.max_queue_len as usize);
        let buffers = receives.saturating_add(settings.tx_bufs_grow);
        Self {
            name: local.name,
            reason,
            gid: local.gid,
            gid_reason: match (settings.gid_index, local.port.is_roce) {
                (Some(_), _) => "named in the settings",
                (None, false) => "the port's first",
                (None, true) => "RoCE v2 comes first, then routable addresses, then IPv4",
            },
            pkey: local.pkey.0,
            memlock_needed: buffers.saturating_mul(rx::buffer_size(local.port.mtu) as usize),
        }
    }
}
