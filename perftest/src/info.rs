//! The `info` and `config` commands.

use serde_json::{Value, json};
use uct_ib_ud::config::Report;
use uct_ib_ud::{
    Capabilities, Iface, LinkChoice, Port, Settings, Survey, UdpSurvey, survey, udp_survey,
};

use crate::error::{Error, Result, printable};
use crate::output::print;
use crate::units::size_label;

pub fn config(report: &Report, as_json: bool) -> Result<()> {
    if !as_json {
        return print(report.to_string().trim_end());
    }
    let entries = report.entries.iter().map(|entry| {
        json!({
            "name": entry.name,
            "value": entry.value,
            "origin": entry.origin.to_string(),
            "default": entry.default,
            "allowed": entry.allowed,
            "meaning": entry.meaning,
        })
    });
    print(entries.collect::<Value>())
}

/// Describes this machine. Fails, after that, if an iface cannot be opened on it.
pub fn info(settings: &Settings, as_json: bool) -> Result<()> {
    let (rdma, udp) = (survey(settings), udp_survey(settings)?);
    let opened = Iface::open(settings).map(|iface| iface.capabilities().clone());
    if as_json {
        print(json!({ "rdma": rdma, "udp": udp, "chosen": opened.as_ref().ok() }))?;
    } else {
        let chosen = opened.as_ref().map(|link| choice(link, settings, &rdma));
        section("RDMA", rdma_devices(&rdma))?;
        section("UDP", udp_devices(&udp))?;
        section("Chosen link", chosen.unwrap_or_default())?;
        section("To mend", rdma.problems.into_iter().chain(udp.advice).collect())?;
    }
    opened.map(drop).map_err(Error::from)
}

fn section(title: &str, lines: Vec<String>) -> Result<()> {
    print(title)?;
    if lines.is_empty() {
        return print("  nothing");
    }
    lines.iter().try_for_each(|line| print(format_args!("  {}", printable(line))))
}

fn rdma_devices(survey: &Survey) -> Vec<String> {
    let mut lines = Vec::new();
    for device in &survey.devices {
        lines.push(format!(
            "{}: queues of {} entries, {} SGEs, {} address handles",
            device.name, device.max_queue_len, device.max_sge, device.max_address_handles
        ));
        for port in &device.ports {
            lines.push(format!("  {}:{} {}", device.name, port.number, describe(port)));
            let gids = port.gids.iter();
            lines.extend(
                gids.map(|gid| format!("    GID {}: {} ({:?})", gid.index, gid.address, gid.kind)),
            );
        }
    }
    if !lines.is_empty() {
        lines.push(format!(
            "memlock: {}",
            survey.memlock_limit.map_or("unlimited".into(), size_label)
        ));
    }
    lines
}

fn describe(port: &Port) -> String {
    let state = format!("{:?}", port.state).to_lowercase();
    let fabric = if port.is_roce { "RoCE".into() } else { format!("InfiniBand, LID {}", port.lid) };
    let pkeys = port.pkeys.iter().filter(|&&pkey| pkey != 0).map(|pkey| format!("{pkey:#06x}"));
    let pkeys = pkeys.collect::<Vec<_>>().join(" ");
    format!("{state}, {fabric}, {} Gb/s, MTU {}, P_Keys {pkeys}", port.gigabits, port.mtu)
}

fn udp_devices(survey: &UdpSurvey) -> Vec<String> {
    let devices = survey.devices.iter().map(|device| {
        let state = if device.up { "up" } else { "down" };
        let speed = device.megabits.map(|speed| format!(", {speed} Mb/s")).unwrap_or_default();
        format!("{}: {}, {state}, MTU {}{speed}", device.name, device.ip, device.mtu)
    });
    let sockets = format!(
        "socket buffers: {} to receive, {} to send; offload {}",
        size_label(survey.receive_buffer),
        size_label(survey.send_buffer),
        if survey.offload { "on" } else { "off" }
    );
    devices.chain([sockets]).collect()
}

fn choice(link: &Capabilities, settings: &Settings, rdma: &Survey) -> Vec<String> {
    let why = match &rdma.chosen {
        _ if settings.link == LinkChoice::Udp => "UDP, as was asked".into(),
        None => "UDP, since the settings allow no active RDMA port".into(),
        Some(port) => format!("verbs, from GID {}: {}", port.gid.index, port.gid_reason),
    };
    vec![
        why,
        format!("{}: {}", link.device, link.description),
        format!("datagrams of {} bytes, messages of {} inline", link.mtu, link.max_inline),
        format!(
            "messages up to {}, or {} to stock UCX; up to {} endpoints",
            size_label(link.max_message),
            link.max_stock_message,
            link.max_eps
        ),
    ]
}
