//! What the UDP link would find on this machine.

use std::net::Ipv4Addr;

use uct_core::Error;

use super::device::{self, UdpDevice};
use super::socket::{Socket, failed};
use crate::Settings;

/// The network interfaces and socket limits, as the UDP link sees them.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct UdpSurvey {
    /// Every address of every interface.
    pub devices: Vec<UdpDevice>,
    /// The one that an iface would use, if any.
    pub chosen: Option<UdpDevice>,
    /// Why that one, or why none.
    pub reason: String,
    /// The bytes that the system grants for a socket's receive buffer.
    pub receive_buffer: usize,
    /// The bytes that it grants for the send buffer.
    pub send_buffer: usize,
    /// Whether segmentation and receive offload would both be used.
    pub offload: bool,
    /// What would slow the link, each with its remedy.
    pub advice: Vec<String>,
}

/// Looks at this machine as the UDP link would with `settings`, binding and sending nothing.
pub fn udp_survey(settings: &Settings) -> Result<UdpSurvey, Error> {
    let devices = device::list()?;
    let (chosen, reason) = match device::choose(&devices, settings) {
        Ok((device, reason)) => (Some(device), reason.into()),
        Err(error) => (None, error.to_string()),
    };
    let like = (Ipv4Addr::LOCALHOST, 0).into();
    let socket = Socket::new(like).map_err(failed("socket", like))?;
    let wanted = settings.udp_buffer_size;
    let granted = socket.request_buffers(wanted).map_err(failed("setsockopt", like))?;
    let offload = settings.udp_offload && socket.can_segment() && socket.enable_joining();
    let mut advice: Vec<_> = buffer_advice(wanted, granted).collect();
    if settings.udp_offload && !offload {
        advice.push("this kernel lacks UDP offload: use Linux 5.0 or later".into());
    }
    let (receive_buffer, send_buffer) = granted;
    Ok(UdpSurvey { devices, chosen, reason, receive_buffer, send_buffer, offload, advice })
}

pub(super) fn buffer_advice(
    wanted: usize,
    (receive, send): (usize, usize),
) -> impl Iterator<Item = String> {
    let buffers = [("receive", receive, "rmem_max"), ("send", send, "wmem_max")].into_iter();
    buffers.filter(move |&(_, granted, _)| granted < wanted).map(move |(which, granted, limit)| {
        format!(
            "the socket's {which} buffer is {granted} bytes, which limits bandwidth: \
             run `sysctl -w net.core.{limit}={wanted}`"
        )
    })
}
