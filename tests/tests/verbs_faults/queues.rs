//! Devices that can do little, and work requests that fail.

use ud_tests::softverbs::{DeviceSpec, Fault};
use ud_tests::station::eventually;
use ud_tests::world::pattern;

use crate::{Pair, infiniband_pair};

#[test]
fn a_device_with_few_capabilities_works() {
    let cuts: [fn(&mut DeviceSpec); 5] = [
        |device| device.max_inline = 0,
        |device| device.max_inline = 32,
        |device| device.max_sge = 1,
        |device| device.completion_channels = false,
        |device| (device.max_qp_wr, device.max_cqe) = (16, 8),
    ];
    for chosen in cuts.chunks(1).chain([&[cuts[0], cuts[2], cuts[3], cuts[4]][..]]) {
        let mut devices = infiniband_pair();
        chosen.iter().for_each(|cut| devices.iter_mut().for_each(cut));
        let mut pair = Pair::new(devices);
        pair.transfer();
        pair.finish();
    }
}

#[test]
fn without_completion_events_background_progress_still_acknowledges() {
    let devices = infiniband_pair().map(|it| DeviceSpec { completion_channels: false, ..it });
    let mut pair = Pair::new(devices);
    for number in 0..10 {
        assert!(pair.a.try_send(pair.ep, &pattern(number, 100)));
        eventually(|| pair.a.is_flushed(pair.ep));
    }
    pair.b.poll();
    assert_eq!(pair.b.log.messages.len(), 10);
    pair.finish();
}

#[test]
fn a_refused_or_failed_work_request_loses_nothing() {
    let mut pair = Pair::new(infiniband_pair());
    for fault in [Fault::RefuseSendAfter, Fault::FailSendAfter, Fault::RefuseReceiveAfter] {
        for (after, device) in (0..12).flat_map(|after| [(after, "a"), (after, "b")]) {
            pair.fabric.inject(device, fault(after));
            pair.transfer();
        }
    }
    assert!(pair.a.iface.tx().counters().resends > 0);
    assert_eq!((&pair.a.log.device[..], &pair.b.log.device[..]), (&[][..], &[][..]));
    pair.finish();
}
