//! Which link an iface gets.

use uct_core::Error;

use super::udp::UdpLink;
use super::{Link, faults, verbs};
use crate::{LinkChoice, Settings};

/// Opens the best active verbs port that the settings allow, or else a UDP socket. An RDMA port
/// that was named, or is active, never gives way to UDP: its failure is the result.
pub(crate) fn open(settings: &Settings) -> Result<Box<dyn Link>, Error> {
    let verbs = match settings.link {
        LinkChoice::Auto | LinkChoice::Verbs => verbs::open(settings)?,
        LinkChoice::Udp => None,
    };
    let link: Box<dyn Link> = match verbs {
        Some(link) => Box::new(link),
        None => Box::new(UdpLink::open(settings)?),
    };
    let info = link.info();
    tracing::info!(kind = ?info.kind, device = info.device, about = info.description, "opened a link");
    Ok(faults::wrap(link, settings))
}
