//! The table of live objects, and who depends on whom.

use std::collections::BTreeMap;

use rustix::io::{Errno, Result};

use crate::control::{Kind, Report};
use crate::device::Notice;
use crate::events::Events;
use crate::fabric::Fabric;
use crate::memory::Region;
use crate::queues::{Cq, Qp};
use crate::wire::Route;

/// The address of the C structure that the program holds. Looking it up, rather than following it,
/// turns a use after free into a violation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id(pub usize);

/// What every object has.
pub struct Object {
    pub kind: Kind,
    /// The context that it belongs to; itself, if it has no parent.
    pub context: Id,
    /// Objects that must outlive it. The first is the one that it was made on.
    pub parents: Vec<Id>,
    children: u32,
    unacknowledged_events: u32,
}

pub struct Context {
    pub device: usize,
    /// It was opened before its device last died.
    pub is_orphan: bool,
    pub events: Events<Notice>,
}

pub struct Mr {
    pub id: Id,
    pub pd: Id,
    pub region: Region,
    pub writable: bool,
}

/// Every object, and beside it the state that is particular to its kind.
#[derive(Default)]
pub struct Objects {
    pub all: BTreeMap<Id, Object>,
    pub contexts: BTreeMap<Id, Context>,
    /// By lkey.
    pub mrs: BTreeMap<u32, Mr>,
    pub channels: BTreeMap<Id, Events<Id>>,
    pub cqs: BTreeMap<Id, Cq>,
    pub qps: BTreeMap<Id, Qp>,
    pub ahs: BTreeMap<Id, Route>,
}

impl Report {
    /// Records a misuse, and gives the error for the call to return.
    pub fn violation(&mut self, what: impl Into<String>) -> Errno {
        // A program that errs in a loop must not exhaust memory.
        if self.violations.len() < 100 {
            self.violations.push(what.into());
        }
        Errno::INVAL
    }
}

impl Fabric {
    pub fn object(&mut self, id: Id, kind: Kind) -> Result<&mut Object> {
        let object = self.objects.all.get_mut(&id).filter(|object| object.kind == kind);
        object.ok_or_else(|| self.report.violation(format!("used {kind:?} that does not exist")))
    }

    /// The index of the device that an object belongs to.
    pub fn device_of(&mut self, id: Id, kind: Kind) -> Result<usize> {
        let context = self.object(id, kind)?.context;
        Ok(self.objects.contexts[&context].device)
    }

    pub fn adopt(&mut self, id: Id, kind: Kind, parents: Vec<Id>) -> Result<()> {
        let all = &mut self.objects.all;
        let context = parents.first().map_or(id, |parent| all[parent].context);
        if parents.iter().any(|parent| all[parent].context != context) {
            return Err(self.report.violation(format!("made {kind:?} across two contexts")));
        }
        for parent in &parents {
            all.entry(*parent).and_modify(|parent| parent.children += 1);
        }
        all.insert(id, Object { kind, context, parents, children: 0, unacknowledged_events: 0 });
        *self.report.live.entry(kind).or_default() += 1;
        *self.report.created.entry(kind).or_default() += 1;
        Ok(())
    }

    pub fn destroy(&mut self, id: Id, kind: Kind) -> Result<()> {
        let &mut Object { children, unacknowledged_events, context, .. } = self.object(id, kind)?;
        if children > 0 {
            self.report.violation(format!("destroyed {kind:?} before the objects that use it"));
            return Err(Errno::BUSY);
        }
        if unacknowledged_events > 0 {
            // libibverbs would wait for ever.
            self.report.violation(format!("destroyed {kind:?} with unacknowledged events"));
        }
        if self.is_posted(id) {
            self.report.violation(format!("destroyed {kind:?} that a posted request needs"));
        }
        if kind == Kind::Qp {
            // The last moment at which a device may read the buffers.
            self.execute_sends(id);
        }
        self.objects.remove(id, context);
        self.report.live.entry(kind).and_modify(|live| *live -= 1);
        self.report.live.retain(|_, live| *live > 0);
        Ok(())
    }

    fn is_posted(&self, id: Id) -> bool {
        let lkey = self.objects.mrs.iter().find(|(_, mr)| mr.id == id).map(|(lkey, _)| *lkey);
        let mut qps = self.objects.qps.values();
        qps.any(|qp| !self.devices[qp.device].dead && qp.needs(id, lkey))
    }

    pub fn notices(&mut self, context: Id) -> Result<&mut Events<Notice>> {
        let events = self.objects.contexts.get_mut(&context).map(|context| &mut context.events);
        events.ok_or_else(|| self.report.violation("read events of a closed device"))
    }

    pub fn cq_events(&mut self, channel: Id) -> Result<&mut Events<Id>> {
        let events = self.objects.channels.get_mut(&channel);
        events.ok_or_else(|| self.report.violation("read events of a destroyed channel"))
    }

    /// Puts an event that the program is being given on an object's account.
    pub fn await_acknowledgement(&mut self, id: Id) {
        self.objects.all.entry(id).and_modify(|object| object.unacknowledged_events += 1);
    }

    /// Takes events that the program was given off an object's account.
    pub fn acknowledge(&mut self, id: Id, kind: Kind, events: u32) -> Result<()> {
        let owed = &mut self.object(id, kind)?.unacknowledged_events;
        match owed.checked_sub(events) {
            Some(left) => *owed = left,
            None => return Err(self.report.violation("acknowledged an event that was not given")),
        }
        Ok(())
    }
}

impl Objects {
    pub fn discard_completions(&mut self, qp: Id) {
        self.cqs.values_mut().for_each(|cq| cq.entries.retain(|entry| entry.qp != qp));
    }

    fn remove(&mut self, id: Id, context: Id) {
        for parent in self.all.remove(&id).into_iter().flat_map(|object| object.parents) {
            self.all.entry(parent).and_modify(|parent| parent.children -= 1);
        }
        self.contexts.remove(&id);
        self.mrs.retain(|_, mr| mr.id != id);
        self.channels.remove(&id);
        if self.qps.remove(&id).is_some() {
            self.discard_completions(id);
        }
        self.ahs.remove(&id);
        // Events that were never read go with their object, as in the kernel.
        if let Some(Cq { channel: Some(channel), .. }) = self.cqs.remove(&id) {
            self.channels.entry(channel).and_modify(|events| events.queue.retain(|cq| *cq != id));
        }
        if let Some(context) = self.contexts.get_mut(&context) {
            context.events.queue.retain(|notice| notice.object() != Some(id));
        }
    }
}
