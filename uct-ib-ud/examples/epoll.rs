//! An epoll loop with no background thread: two ifaces pass a number to and fro, over a
//! loopback that loses a fifth of its packets.

use std::error::Error;
use std::mem::MaybeUninit;

use rustix::event::epoll;
use rustix::io::retry_on_intr;
use uct_ib_ud::progress::ManualProgress;
use uct_ib_ud::{AmId, Iface, Interest, Message, SendError, Settings, Tx};

const BALL: AmId = AmId::new(0);
const LAST: u8 = 100;

fn main() -> Result<(), Box<dyn Error>> {
    let mut settings = Settings::default();
    (settings.net_devices, settings.fault_loss) = (vec!["lo".into()], 0.2);
    let open = || Iface::open_with(&settings, &ManualProgress);
    let mut ifaces = [open()?, open()?];
    let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    for iface in &ifaces {
        epoll::add(&poller, iface, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
    }

    // What each iface has yet to send, and where.
    let second = ifaces[1].address();
    let mut unsent = [Some((ifaces[0].tx().connect(&second)?, 0)), None];
    loop {
        for (iface, unsent) in ifaces.iter_mut().zip(&mut unsent) {
            // Sleeping is safe only once arming has succeeded.
            loop {
                iface.progress(&mut |_: &mut Tx<'_>, message: Message<'_>| {
                    *unsent = Some((message.ep(), message.data()[0] + 1));
                });
                match *unsent {
                    Some((_, LAST)) => {
                        println!("the ball was passed {LAST} times");
                        return Ok(());
                    }
                    Some((ep, ball)) => match iface.tx().am_short(ep, BALL, &[ball]) {
                        Ok(()) => *unsent = None,
                        Err(SendError::NoResource) => {}
                        Err(error) => return Err(error.into()),
                    },
                    None => {}
                }
                if iface.arm(Interest::Both).is_ok() {
                    break;
                }
            }
        }
        // No timeout is needed: the descriptors stand for the resend timers too.
        let mut events = [MaybeUninit::uninit(); 2];
        retry_on_intr(|| epoll::wait(&poller, &mut events, None).map(drop))?;
    }
}
