//! Routes, and the address handles that they share.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, ptr};

use hashbrown::HashMap;
use smallvec::SmallVec;
use uct_core::Error;

use super::api::{AddressHandle, Device};
use super::local::{Destination, Local};
use super::resolver::Resolver;
use super::sys::ibv_ah;
use crate::link::{LinkEvent, RouteId};
use crate::wire::address::Qpn;

/// A new route may be a restarted host, so it has an older RoCE handle resolved afresh.
const FRESH_FOR: Duration = Duration::from_secs(1);

/// What a send needs of its route.
#[derive(Clone, Copy)]
pub struct Target {
    /// Null unless the route is usable. [`Routes`] keeps it alive until `used_until` is reaped.
    pub handle: *mut ibv_ah,
    pub qpn: Qpn,
    /// How many sends had been posted after this route's last.
    pub used_until: u64,
}

const CLOSED: Target = Target { handle: ptr::null_mut(), qpn: Qpn(0), used_until: 0 };

// SAFETY: the pointer stands for an `AddressHandle`, which any thread may use.
#[allow(unsafe_code)]
unsafe impl Send for Target {}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Resolution {
    Idle,
    Running,
    /// The port changed meanwhile, so the answer may be stale already.
    RunAgain,
}

/// The routes to one destination, and their handle.
struct Group {
    handle: Option<Arc<AddressHandle>>,
    routes: SmallVec<[RouteId; 4]>,
    resolution: Resolution,
    resolved_at: Instant,
    /// The port has changed since the handle was made.
    is_stale: bool,
}

#[derive(Clone, Copy)]
struct Membership {
    destination: Destination,
    /// The route's place in [`Group::routes`].
    position: u32,
}

pub struct Routes {
    /// Indexed by route, as is `memberships`, which the data path does not need in its cache.
    pub targets: Vec<Target>,
    memberships: Vec<Option<Membership>>,
    groups: HashMap<Destination, Group>,
    /// Handles that posted sends may still need, each with its `used_until`.
    retired: Vec<(u64, Arc<AddressHandle>)>,
    /// How many sends the device is known to be done with.
    reaped: u64,
    device: Arc<Device>,
    resolver: Resolver,
}

impl Routes {
    pub fn new(device: Arc<Device>, resolver: Resolver) -> Self {
        Self {
            targets: Vec::new(),
            memberships: Vec::new(),
            groups: HashMap::new(),
            retired: Vec::new(),
            reaped: 0,
            device,
            resolver,
        }
    }

    /// Returns whether the route is usable at once.
    pub fn open(
        &mut self,
        id: RouteId,
        destination: Destination,
        qpn: Qpn,
        local: &Local,
    ) -> Result<bool, Error> {
        self.close(id);
        let is_roce = local.port.is_roce;
        let handle = if is_roce || self.groups.contains_key(&destination) {
            None
        } else {
            let made = local
                .handle_attributes(destination)
                .and_then(|attributes| self.device.address_handle(attributes));
            Some(Arc::new(made.map_err(|cause| local.unresolved(destination, &cause))?))
        };
        let group = self.groups.entry(destination).or_insert_with(|| Group {
            handle,
            routes: SmallVec::new(),
            resolution: Resolution::Idle,
            resolved_at: Instant::now(),
            is_stale: false,
        });
        let index = id.0 as usize;
        if index >= self.targets.len() {
            self.targets.resize(index + 1, CLOSED);
            self.memberships.resize(index + 1, None);
        }
        let handle = group.handle.as_deref().map_or(ptr::null_mut(), AddressHandle::as_ptr);
        self.targets[index] = Target { handle, qpn, used_until: 0 };
        self.memberships[index] =
            Some(Membership { destination, position: group.routes.len() as u32 });
        group.routes.push(id);
        if is_roce && (handle.is_null() || group.resolved_at.elapsed() > FRESH_FOR) {
            group.resolve(destination, local, &self.resolver);
        }
        Ok(!handle.is_null())
    }

    pub fn close(&mut self, id: RouteId) {
        let index = id.0 as usize;
        let Some(member) = self.memberships.get_mut(index).and_then(Option::take) else { return };
        let used_until = std::mem::replace(&mut self.targets[index], CLOSED).used_until;
        let Some(group) = self.groups.get_mut(&member.destination) else { return };
        if used_until > self.reaped {
            self.retired.extend(group.handle.clone().map(|handle| (used_until, handle)));
        }
        group.routes.swap_remove(member.position as usize);
        if let Some(moved) = group.routes.get(member.position as usize) {
            self.memberships[moved.0 as usize] = Some(member);
        } else if group.routes.is_empty() {
            self.groups.remove(&member.destination);
        }
    }

    /// Only a RoCE handle holds something that can go stale unannounced: the next hop's MAC.
    pub fn renew(&mut self, id: RouteId, local: &Local) {
        if local.port.is_roce
            && let Some(&Some(Membership { destination, .. })) = self.memberships.get(id.0 as usize)
            && let Some(group) = self.groups.get_mut(&destination)
        {
            group.resolve(destination, local, &self.resolver);
        }
    }

    pub fn renew_all(&mut self, local: &Local) {
        for (&destination, group) in &mut self.groups {
            group.is_stale = true;
            match group.resolution {
                Resolution::Idle => group.resolve(destination, local, &self.resolver),
                _ => group.resolution = Resolution::RunAgain,
            }
        }
    }

    /// Tries again where [`renew_all`](Self::renew_all) has not succeeded, and says if anywhere.
    pub fn renew_stale(&mut self, local: &Local) -> bool {
        let mut any = false;
        for (&destination, group) in self.groups.iter_mut().filter(|(_, group)| group.is_stale) {
            group.resolve(destination, local, &self.resolver);
            any = true;
        }
        any
    }

    /// Takes the resolver's answer. A route that had a handle keeps it if there is no new one.
    pub fn resolved(
        &mut self,
        destination: Destination,
        result: io::Result<AddressHandle>,
        local: &Local,
        events: &mut Vec<LinkEvent>,
    ) {
        let Some(group) = self.groups.get_mut(&destination) else { return };
        let again = group.resolution == Resolution::RunAgain;
        (group.resolution, group.resolved_at) = (Resolution::Idle, Instant::now());
        match result {
            Ok(handle) => {
                group.is_stale = again;
                let mut used_until = 0;
                for id in &group.routes {
                    let target = &mut self.targets[id.0 as usize];
                    target.handle = handle.as_ptr();
                    used_until = used_until.max(target.used_until);
                }
                match group.handle.replace(Arc::new(handle)) {
                    Some(old) if used_until > self.reaped => self.retired.push((used_until, old)),
                    Some(_) => {}
                    None => events.extend(group.routes.iter().copied().map(LinkEvent::RouteReady)),
                }
            }
            Err(cause) if again || group.handle.is_some() => {
                tracing::debug!(error = %local.unresolved(destination, &cause), "not renewed");
            }
            Err(cause) => {
                let failed =
                    |&id| LinkEvent::RouteFailed(id, local.unresolved(destination, &cause));
                events.extend(group.routes.iter().map(failed));
            }
        }
        if again {
            group.resolve(destination, local, &self.resolver);
        }
    }

    /// Destroys the handles that only the first `reaped` sends needed.
    pub fn release(&mut self, reaped: u64) {
        if reaped > self.reaped {
            self.reaped = reaped;
            self.retired.retain(|&(used_until, _)| used_until > reaped);
        }
    }
}

impl Group {
    fn resolve(&mut self, destination: Destination, local: &Local, resolver: &Resolver) {
        if self.resolution == Resolution::Idle {
            self.resolution = Resolution::Running;
            resolver.request(destination, local.handle_attributes(destination));
        }
    }
}
