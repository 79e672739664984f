//! From a posted send to a receive buffer: routing, the checks on the way, and the GRH.

use std::net::Ipv6Addr;

use rustix::io::Errno;

use crate::control::{Dropped, Gid, GidKind, Kind};
use crate::device::Device;
use crate::fabric::Fabric;
use crate::memory::Region;
use crate::objects::Id;
use crate::queues::{CONTROLLED_QKEY, Done, Failure, Sge, State};

const GRH_LEN: usize = 40;
const FULL_MEMBER: u16 = 0x8000;

/// The global part of an address.
#[derive(Clone, Copy)]
pub struct Global {
    pub source_index: usize,
    pub destination: Ipv6Addr,
    pub hop_limit: u8,
}

/// An address handle: what was asked for, and what was true when it was made.
#[derive(Clone, Copy)]
pub struct Route {
    lid: u16,
    global: Option<(Gid, Global)>,
    manager: u32,
    /// The destination's, on RoCE.
    mac: Option<u32>,
}

/// What a receive completion says.
pub struct Arrival {
    pub len: usize,
    pub source_qp: u32,
    pub source_lid: u16,
    pub service_level: u8,
    pub has_grh: bool,
    pub solicited: bool,
}

impl Route {
    fn reaches(&self, from: &Device, to: &Device) -> bool {
        let same_subnet = from.spec.subnet == to.spec.subnet;
        let by_lid = same_subnet && to.spec.lid == Some(self.lid);
        let Some((source, Global { destination, hop_limit, .. })) = self.global else {
            return by_lid;
        };
        let is_routable = source.kind != GidKind::RoceV1
            && hop_limit > 1
            && !source.address.is_unicast_link_local()
            && !destination.is_unicast_link_local();
        to.spec.gids.contains(&Some(Gid { address: destination, ..source }))
            && if same_subnet { by_lid || source.kind != GidKind::InfiniBand } else { is_routable }
    }
}

impl Fabric {
    pub fn create_ah(
        &mut self,
        id: Id,
        pd: Id,
        lid: u16,
        global: Option<Global>,
    ) -> Result<(), Errno> {
        let device = self.enter("ibv_create_ah", pd, Kind::Pd)?;
        let from = &self.devices[device];
        if let Some(errno) = from.faults.fail_create_ah {
            return Err(Errno::from_raw_os_error(errno));
        }
        let global = match global {
            Some(global) => Some((from.gid(global.source_index).ok_or(Errno::INVAL)?, global)),
            None => None,
        };
        let mut route = Route { lid, global, manager: from.manager, mac: None };
        if from.spec.lid.is_none() {
            let (source, global) = global.ok_or(Errno::INVAL)?;
            let is_ipv4 = |address: Ipv6Addr| address.to_ipv4_mapped().is_some();
            if is_ipv4(source.address) != is_ipv4(global.destination) {
                return Err(Errno::INVAL);
            }
            // Nobody answers the neighbour request.
            let to = self.devices.iter().find(|to| route.reaches(from, to));
            route.mac =
                Some(to.filter(|to| from.is_up() && to.is_up()).ok_or(Errno::TIMEDOUT)?.mac);
        }
        self.adopt(id, Kind::Ah, vec![pd])?;
        self.objects.ahs.insert(id, route);
        Ok(())
    }

    /// Sends wait for the next poll of any queue, unless a program may be asleep until they end.
    pub fn ring_doorbell(&mut self, id: Id) {
        let Some(qp) = self.objects.qps.get(&id) else { return };
        let is_armed = |cq| self.objects.cqs[cq].armed.is_some();
        let is_awaited = qp.sends.range(qp.executed..).any(|send| {
            let mut peers = self.objects.qps.values().filter(|peer| peer.number == send.remote_qp);
            send.signalled && is_armed(&qp.send_cq) || peers.any(|peer| is_armed(&peer.receive_cq))
        });
        if is_awaited || qp.state != State::ReadyToSend {
            self.execute_sends(id);
        }
    }

    pub fn execute_all_sends(&mut self) {
        for id in self.qps_where(|qp| qp.executed < qp.sends.len()) {
            self.execute_sends(id);
        }
    }

    pub fn execute_sends(&mut self, id: Id) {
        while let qp = &self.objects.qps[&id]
            && let device = &self.devices[qp.device]
            && !(device.dead || device.faults.hold_sends)
            && qp.state == State::ReadyToSend
            && qp.executed < qp.sends.len()
        {
            match self.read_payload(id) {
                Ok(payload) => {
                    match self.transmit(id, &payload) {
                        Ok(()) => self.report.delivered += 1,
                        Err(why) => *self.report.dropped.entry(why).or_default() += 1,
                    }
                    // A datagram to itself can break the queue pair, which flushes this send.
                    if self.qp(id).state == State::ReadyToSend {
                        self.complete_send(id, Done::Sent);
                    }
                }
                Err(failure) => {
                    self.qp(id).state = State::SendError;
                    self.complete_send(id, Done::Failed(failure));
                }
            }
        }
        self.flush(id);
    }

    fn region(&self, pd: Id, sge: &Sge, to_write: bool) -> Option<&Region> {
        let mr = self.objects.mrs.get(&sge.lkey)?;
        let is_allowed = mr.pd == pd && (mr.writable || !to_write);
        (is_allowed && mr.region.contains(sge.address, sge.len)).then_some(&mr.region)
    }

    pub fn gather(&self, pd: Id, sges: &[Sge]) -> Option<Vec<u8>> {
        let mut payload = Vec::new();
        for sge in sges {
            self.region(pd, sge, false)?.read(sge.address, sge.len, &mut payload);
        }
        Some(payload)
    }

    fn read_payload(&mut self, id: Id) -> Result<Vec<u8>, Failure> {
        let qp = &self.objects.qps[&id];
        let send = &qp.sends[qp.executed];
        let payload = match send.sges.as_slice() {
            [] => Some(send.payload.clone()),
            sges => self.gather(qp.pd, sges),
        };
        let Some(payload) = payload else {
            self.report.violation("sent from memory that its lkey does not cover");
            return Err(Failure::Protection);
        };
        if payload != send.payload {
            self.report.violation("changed a send buffer while it was posted");
        }
        let device = &mut self.devices[qp.device];
        if payload.len() > device.spec.mtu as usize {
            self.report.violation("sent more than the MTU");
            return Err(Failure::Length);
        }
        if device.faults.fail_send.fires() { Err(Failure::General) } else { Ok(payload) }
    }

    fn transmit(&mut self, id: Id, payload: &[u8]) -> Result<(), Dropped> {
        let (route, peer) = self.find_receiver(id, payload.len())?;
        let qp = &self.objects.qps[&id];
        let from = &self.devices[qp.device];
        if self.random.f64() < from.faults.loss {
            return Err(Dropped::Loss);
        }
        // What the specification leaves undefined is random.
        let mut bytes = vec![0; GRH_LEN];
        self.random.fill(&mut bytes);
        if let Some((source, global)) = route.global {
            let foreign = self.devices[self.objects.qps[&peer].device].faults.foreign_gid;
            let destination = foreign.unwrap_or(global.destination);
            write_grh(&mut bytes, source, Global { destination, ..global }, payload.len());
        }
        bytes.extend_from_slice(payload);
        let arrival = Arrival {
            len: bytes.len(),
            source_qp: qp.number,
            source_lid: from.spec.lid.unwrap_or_else(|| self.random.u16(..)),
            service_level: self.random.u8(..16),
            has_grh: route.global.is_some(),
            solicited: qp.sends[qp.executed].solicited,
        };
        self.receive(peer, &bytes, arrival)
    }

    fn find_receiver(&self, id: Id, len: usize) -> Result<(Route, Id), Dropped> {
        let require = |holds: bool, otherwise| if holds { Ok(()) } else { Err(otherwise) };
        let qp = &self.objects.qps[&id];
        let (send, from) = (&qp.sends[qp.executed], &self.devices[qp.device]);
        let route = *self.objects.ahs.get(&send.ah).ok_or(Dropped::StaleHandle)?;
        let source_stands =
            route.global.is_none_or(|(gid, g)| from.gid(g.source_index) == Some(gid));
        require(source_stands && route.manager == from.manager, Dropped::StaleHandle)?;

        let device = self.devices.iter().position(|to| route.reaches(from, to));
        let device = device.ok_or(Dropped::NoRoute)?;
        let to = &self.devices[device];
        require(route.mac.is_none_or(|mac| mac == to.mac), Dropped::StaleHandle)?;
        require(from.is_up() && to.is_up(), Dropped::PortDown)?;
        require(len <= to.spec.mtu as usize, Dropped::Mtu)?;

        let peer_id = self.find_qp(device, send.remote_qp).ok_or(Dropped::NoQp)?;
        let peer = &self.objects.qps[&peer_id];
        require(!matches!(peer.state, State::Reset | State::Init | State::Error), Dropped::NoQp)?;
        let pkey = |device: &Device, index| device.spec.pkeys.get(index).copied().unwrap_or(0);
        require(pkeys_match(pkey(from, qp.pkey_index), pkey(to, peer.pkey_index)), Dropped::Pkey)?;
        let qkey = if send.qkey & CONTROLLED_QKEY == 0 { send.qkey } else { qp.qkey };
        require(qkey == peer.qkey, Dropped::Qkey)?;
        Ok((route, peer_id))
    }

    fn receive(&mut self, id: Id, bytes: &[u8], arrival: Arrival) -> Result<(), Dropped> {
        let receive = self.qp(id).receives.pop_front().ok_or(Dropped::NoReceive)?;
        if let Err(failure) = self.scatter(self.objects.qps[&id].pd, &receive.sges, bytes) {
            self.report.violation(format!("posted an unusable receive buffer: {failure:?}"));
            self.complete(id, receive.wr_id, false, Done::Failed(failure));
            self.break_qp(id);
            return Err(Dropped::NoReceive);
        }
        self.complete(id, receive.wr_id, false, Done::Received(arrival));
        Ok(())
    }

    fn scatter(&self, pd: Id, sges: &[Sge], mut bytes: &[u8]) -> Result<(), Failure> {
        for sge in sges {
            let (part, rest) = bytes.split_at(sge.len.min(bytes.len()));
            self.region(pd, sge, true).ok_or(Failure::Protection)?.write(sge.address, part);
            bytes = rest;
        }
        if bytes.is_empty() { Ok(()) } else { Err(Failure::Length) }
    }
}

/// Two limited members of a partition cannot talk to each other.
fn pkeys_match(a: u16, b: u16) -> bool {
    let partition = a & !FULL_MEMBER;
    partition != 0 && partition == b & !FULL_MEMBER && (a | b) & FULL_MEMBER != 0
}

/// Writes the IPv6-style header; or, for RoCE v2 over IPv4, that header in the last 20 bytes.
fn write_grh(grh: &mut [u8], source: Gid, global: Global, payload: usize) {
    const UDP: u8 = 17;
    const BASE_TRANSPORT_HEADER: u8 = 0x1b;
    let is_udp = source.kind == GidKind::RoceV2;
    // The UDP header, the base and datagram transport headers, the padded payload and the CRC.
    let len = (if is_udp { 8 } else { 0 } + 12 + 8 + payload.next_multiple_of(4) + 4) as u16;
    if is_udp && let Some(from) = source.address.to_ipv4_mapped() {
        let [high, low] = (len + 20).to_be_bytes();
        let ip = &mut grh[20..];
        ip[..12].copy_from_slice(&[0x45, 0, high, low, 0, 0, 0x40, 0, global.hop_limit, UDP, 0, 0]);
        ip[12..16].copy_from_slice(&from.octets());
        ip[16..].copy_from_slice(&global.destination.octets()[12..]);
        let sum: u32 = ip.chunks(2).map(|word| u32::from(word[0]) << 8 | u32::from(word[1])).sum();
        let folded = ((sum - 1) % 0xffff + 1) as u16;
        ip[10..12].copy_from_slice(&(!folded).to_be_bytes());
    } else {
        let [high, low] = len.to_be_bytes();
        let next = if is_udp { UDP } else { BASE_TRANSPORT_HEADER };
        grh[..8].copy_from_slice(&[0x60, 0, 0, 0, high, low, next, global.hop_limit]);
        grh[8..24].copy_from_slice(&source.address.octets());
        grh[24..].copy_from_slice(&global.destination.octets());
    }
}
