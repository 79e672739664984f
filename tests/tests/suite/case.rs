//! A link and a dialect, and the macros that run scenarios over them.

use std::time::Duration;

use uct_ib_ud::{Dialect, Ep, SendError, Settings};
use ud_tests::world::{ID, Link, World};

pub const MS: Duration = Duration::from_millis(1);
pub const MINUTE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub link: Link,
    pub dialect: Dialect,
}

impl Case {
    pub fn is_stock(self) -> bool {
        self.dialect == Dialect::Stock
    }

    pub fn world(self, nodes: usize) -> World {
        self.world_with(nodes, |_| ())
    }

    pub fn world_with(self, nodes: usize, configure: impl Fn(&mut Settings)) -> World {
        World::with(self.link, nodes, |settings| {
            settings.dialect = self.dialect;
            configure(settings);
        })
    }

    /// Two nodes, and their ends of a settled connection.
    pub fn pair(self) -> (World, Ep, Ep) {
        self.pair_with(|_| ())
    }

    pub fn pair_with(self, configure: impl Fn(&mut Settings)) -> (World, Ep, Ep) {
        let mut world = self.world_with(2, configure);
        let (a, b) = world.connect_both(0, 1);
        world.flush(0, a);
        world.flush(1, b);
        (world, a, b)
    }
}

/// Sends the numbers below `count`.
pub fn send_numbers(world: &mut World, node: usize, ep: Ep, count: usize) {
    (0..count).for_each(|number| world.send(node, ep, &number.to_le_bytes()));
}

/// Waits for those numbers, and nothing else.
#[track_caller]
pub fn expect_numbers(world: &mut World, node: usize, count: usize) {
    for (number, message) in world.receive(node, count).iter().enumerate() {
        assert_eq!(message.data, number.to_le_bytes());
    }
    assert_eq!(world[node].log.messages, []);
}

/// Sends numbers from node 0, with no progress call, until one is refused. Returns how many went.
pub fn fill(world: &mut World, ep: Ep) -> usize {
    let mut send = |number: &usize| world[0].tx().am_short(ep, ID, &number.to_le_bytes());
    (0..100_000).find(|number| send(number) == Err(SendError::NoResource)).expect("a limit")
}

/// Checks that a connection carries a message each way.
#[track_caller]
pub fn expect_joined(world: &mut World, a: Ep, b: Ep) {
    for (from, ep, far_end) in [(0, a, b), (1, b, a)] {
        world.send(from, ep, b"joined");
        assert_eq!(world.receive(1 - from, 1)[0].ep, far_end);
        world.flush(from, ep);
    }
}

macro_rules! tests {
    ($scenario:ident, $dialect:ident: $($(#[$only:meta])? $name:ident $link:ident),*) => {$(
        $(#[$only])?
        #[test]
        fn $name() {
            let (link, dialect) = (ud_tests::world::Link::$link, uct_ib_ud::Dialect::$dialect);
            super::$scenario(crate::case::Case { link, dialect });
        }
    )*};
}

macro_rules! tests_on {
    (sim stock $scenario:ident) => { tests!($scenario, Stock: sim_stock Sim); };
    (sim extended $scenario:ident) => { tests!($scenario, Extended: sim_extended Sim); };
    (real stock $scenario:ident) => {
        tests!($scenario, Stock: udp4_stock Udp4, udp6_stock Udp6, ib_stock SoftInfiniBand,
            roce_stock SoftRoce, #[cfg(feature = "rigs")] named_stock Named);
    };
    (real extended $scenario:ident) => {
        tests!($scenario, Extended: udp4_extended Udp4, udp6_extended Udp6,
            ib_extended SoftInfiniBand, roce_extended SoftRoce,
            #[cfg(feature = "rigs")] named_extended Named);
    };
    (all $dialect:ident $scenario:ident) => {
        tests_on!(sim $dialect $scenario);
        tests_on!(real $dialect $scenario);
    };
    ($links:ident both $scenario:ident) => {
        tests_on!($links stock $scenario);
        tests_on!($links extended $scenario);
    };
}

/// Runs scenarios on `sim`, `real` or `all` links, in the `stock`, `extended` or `both` dialects.
macro_rules! scenarios {
    ($links:ident, $dialects:ident: $($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            tests_on!($links $dialects $scenario);
        }
    )*};
}
