//! Which endpoint each of a peer's connection numbers stands for.

use std::hash::RandomState;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use super::peer::PeerId;
use crate::wire::number::{ConnSn, EpId};

pub(super) type Number = (PeerId, ConnSn);

/// Randomly keyed, since peers choose the numbers.
#[derive(Default)]
pub(super) struct Connections {
    holders: HashMap<Number, EpId, RandomState>,
    /// Half-open endpoints whose number is held. Their requests may be replays, so they take it
    /// only once they are confirmed, or its holder has ended.
    heirs: HashMap<Number, EpId, RandomState>,
}

impl Connections {
    pub fn holder(&self, number: Number) -> Option<EpId> {
        self.holders.get(&number).copied()
    }

    pub fn heir(&self, number: Number) -> Option<EpId> {
        self.heirs.get(&number).copied()
    }

    pub fn assign(&mut self, number: Number, id: EpId) {
        self.holders.insert(number, id);
    }

    pub fn name_heir(&mut self, number: Number, id: EpId) {
        self.heirs.insert(number, id);
    }

    pub fn on_confirmed(&mut self, number: Number, id: EpId) {
        if self.heir(number) == Some(id) {
            self.heirs.remove(&number);
            self.assign(number, id);
        }
    }

    /// An ended endpoint holds on, to know the repeats of its request, unless it has an heir.
    pub fn on_ended(&mut self, number: Number, id: EpId) {
        let Some(heir) = self.heir(number) else { return };
        if heir == id {
            self.heirs.remove(&number);
        } else if self.holder(number) == Some(id) {
            self.on_confirmed(number, heir);
        }
    }

    pub fn on_freed(&mut self, number: Number, id: EpId) {
        if let Entry::Occupied(holder) = self.holders.entry(number)
            && *holder.get() == id
        {
            holder.remove();
        }
    }

    pub fn shrink_to_fit(&mut self) {
        self.holders.shrink_to_fit();
        self.heirs.shrink_to_fit();
    }
}
