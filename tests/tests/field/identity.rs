//! Identity and handshakes.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use uct_ib_ud::Settings;
use uct_ib_ud::sim::{NodeId, Verdict};
use ud_tests::cluster::{App, Cluster, ENDLESS, MS, SECOND, US};

use crate::{TIMEOUT, by_number, note, notes, pair, results};

#[test]
fn packets_of_earlier_lives_deliver_nothing_and_complete_nothing() {
    let mut cluster = Cluster::default();
    let (stayer, phoenix) = (cluster.add(), cluster.add());
    let record = Arc::new(Mutex::new(Vec::<(NodeId, NodeId, Vec<u8>)>::new()));
    let recorder = record.clone();
    cluster.network.set_filter(move |datagram| {
        recorder.lock().unwrap().push((datagram.from, datagram.to, datagram.bytes.clone()));
        Verdict::Deliver
    });
    let mut rng = fastrand::Rng::with_seed(1);
    let mut replay = |cluster: &mut Cluster, old: usize| {
        // Half from the lives just past, whose numbers are the most like the present ones.
        for reach in [old, old.min(100)].repeat(4).into_iter().filter(|&reach| reach > 0) {
            let (from, to, bytes) = record.lock().unwrap()[old - 1 - rng.usize(..reach)].clone();
            cluster.network.inject(from, to, &bytes);
        }
    };
    for life in 0..1000u32 {
        let (old, name) = (record.lock().unwrap().len(), life.to_le_bytes());
        cluster.restart(phoenix, &Settings::default());
        replay(&mut cluster, old);
        let ep = cluster.connect(phoenix, stayer);
        replay(&mut cluster, old);
        note(&mut cluster, phoenix, ep, &name);
        cluster.run_until(SECOND, |cluster| !cluster.app(phoenix).done.is_empty());
        assert_eq!(results(&mut cluster, phoenix), [Ok(0)], "life {life}");
        let heard = std::mem::take(&mut cluster.app(stayer).notes);
        assert!(matches!(&heard[..], [(_, data)] if *data == name), "life {life}: {heard:?}");

        // One answer arrives, and one cannot, whatever old acks say.
        note(&mut cluster, stayer, heard[0].0, &name);
        cluster.run_for(50 * US);
        cluster.network.cut(stayer, phoenix);
        note(&mut cluster, stayer, heard[0].0, b"lost");
        replay(&mut cluster, old);
        cluster.run_for(50 * US);
        assert_eq!(notes(&mut cluster, phoenix), [name], "life {life}");
        cluster.kill(phoenix);
        cluster.network.heal();
    }
    cluster.run_for(2 * TIMEOUT);
    let done = &cluster.app(stayer).done;
    assert_eq!(done.len(), 2000);
    assert!(done.iter().all(|done| done.result.is_err() == (done.buf.as_deref() == Some(b"lost"))));
}

#[test]
fn endpoints_of_vanished_clients_are_reclaimed() {
    // The second visit finds the first one's endpoint still there, and the third finds none.
    let [fresh, once, again] = [&[][..], &[false, true], &[false, true, true]].map(memory_after);
    println!("heap and pool bytes: {fresh:?} at first, then {once:?}, then {again:?}");
    assert!(once == again && once[0] < fresh[0] + (1 << 20) && once[1] <= fresh[1] + (1 << 20));
}

/// Has 10,000 clients visit a server and vanish, once for each of `rounds`, which says whether a
/// pause follows. Returns the bytes of the server's heap and of its pools.
fn memory_after(rounds: &[bool]) -> [usize; 2] {
    let mut cluster = Cluster::default();
    let server = cluster.add();
    let clients: Vec<_> = (0..10_000).map(|_| cluster.add_vacant()).collect();
    for &is_reclaimed_after in rounds {
        for &client in &clients {
            cluster.restart(client, &Settings::default());
            let ep = cluster.start_connect(client, server);
            note(&mut cluster, client, ep, b"hello");
            cluster.run_until(MS, |cluster| !cluster.app(client).done.is_empty());
            assert_eq!(results(&mut cluster, client), [Ok(0)]);
            cluster.kill(client);
        }
        assert_eq!(std::mem::take(&mut cluster.app(server).notes).len(), clients.len());
        if is_reclaimed_after {
            cluster.run_for(2 * TIMEOUT + 2 * SECOND);
            let usage = cluster.usage(server);
            let held = [usage.eps, usage.active_eps, usage.peers, usage.send_buffers];
            assert_eq!((held, usage.receive_buffers), ([0; 4], 0));
        }
    }
    *cluster.app(server) = App::default();
    let pools = cluster.usage(server).pool_bytes;
    let freed = -allocation_counter::measure(|| cluster.kill(server)).bytes_current;
    [freed as usize, pools]
}

#[test]
fn any_one_or_two_faults_in_a_handshake_still_pair_the_ends() {
    // The short delay swaps a packet with the next, and the long one with its own repeat.
    let faults =
        [Verdict::Drop, Verdict::Duplicate, Verdict::Delay(8 * US), Verdict::Delay(50 * MS)];
    let faults: Vec<_> = (0..8).flat_map(|number| faults.map(|fault| (number, fault))).collect();
    for (index, &first) in faults.iter().enumerate() {
        for &second in &faults[index..] {
            shake_hands([first, second], false);
            shake_hands([first, second], true);
        }
    }
}

fn shake_hands(faults: [(usize, Verdict); 2], is_simultaneous: bool) {
    let case = format!("{faults:?}, simultaneous: {is_simultaneous}");
    let mut cluster = Cluster::default();
    let nodes @ [a, b] = [cluster.add(), cluster.add()];
    by_number(&cluster, move |number| {
        faults.iter().find(|fault| fault.0 == number).map_or(Verdict::Deliver, |fault| fault.1)
    });
    let from_a = cluster.start_connect(a, b);
    note(&mut cluster, a, from_a, &[0]);
    if !is_simultaneous {
        cluster.run_for(SECOND);
    }
    let from_b = cluster.start_connect(b, a);
    note(&mut cluster, b, from_b, &[1]);
    cluster.run_for(SECOND);
    for (node, ep, heard) in [(nodes[0], from_a, 1), (nodes[1], from_b, 0)] {
        assert_eq!(cluster.app(node).notes, [(ep, vec![heard])], "{case}");
        assert_eq!(results(&mut cluster, node), [Ok(0)], "{case}");
        assert_eq!((cluster.app(node).connected, cluster.usage(node).eps), (1, 1), "{case}");
    }
}

#[test]
fn a_connect_storm_retries_at_scattered_times_beside_established_traffic() {
    let (mut cluster, sender, server, ep) = pair();
    let clients: Vec<_> = (0..200).map(|_| cluster.add()).collect();
    let retries = Arc::new(Mutex::new(Vec::new()));
    let (recorder, mut has_tried) = (retries.clone(), BTreeSet::new());
    cluster.network.set_filter(move |datagram| {
        if datagram.from > server {
            if has_tried.insert(datagram.from) {
                return Verdict::Drop;
            }
            recorder.lock().unwrap().push(datagram.time.0 / 100_000);
        }
        Verdict::Deliver
    });
    cluster.send(sender, ep, ENDLESS, 4000);
    for &client in &clients {
        cluster.start_connect(client, server);
    }
    for _ in 0..15 {
        let before = cluster.app(server).messages;
        cluster.run_for(MS);
        assert!(cluster.app(server).messages - before > 2700, "90% of the link");
    }
    assert!(clients.iter().all(|&client| cluster.app(client).connected == 1));
    let slots: BTreeSet<_> = retries.lock().unwrap().iter().copied().collect();
    assert!(slots.len() >= 40, "the retries fell in {} slots of 100 us", slots.len());
}
