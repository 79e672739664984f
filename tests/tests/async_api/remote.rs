//! Puts, gets, atomics and counters.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::future::join_all;
use uct_ib_ud::{AtomicOp, Count, Failure, Operation, Rights, Width};

use crate::rig::*;

#[test]
fn puts_and_gets_complete_while_the_target_awaits_nothing() {
    everywhere(async |rig| {
        let server = rig.open();
        let (near, _far) = connect(&rig.open(), &server).await;
        let memory = server.expose(vec![0; 100_000], Rights::ALL).unwrap();
        let (key, large) = (memory.key(), numbered(0x0102_0304, 90_000));
        near.put(key.at(0), b"small").await.unwrap();
        assert_eq!(memory.with(|bytes| bytes[..5].to_vec()).unwrap(), b"small");
        assert_eq!(near.put_zcopy(key.at(8), large.clone().into()).await.unwrap(), large);
        assert_eq!(near.get(key.at(8), vec![0; large.len()]).await.unwrap(), large);
        near.fence().await.unwrap();
        near.post_put(key.at(0), b"again").await.unwrap();
        near.flush().await.unwrap();

        let outside = near.put(key.at(99_999), b"no").await;
        assert_eq!(outside.unwrap_err().failure(), Some(Failure::OutOfBounds));
        assert_eq!(&memory.revoke().unwrap()[..5], b"again");
        near.post_put(key.at(0), b"late").await.unwrap();
        assert_eq!(near.flush().await.unwrap_err().failure(), Some(Failure::BadKey));

        let key = server.expose(vec![0; 8], Rights::ALL).unwrap().key();
        while near.put(key.at(0), b"dropped").await.is_ok() {}
    });
}

#[test]
fn fetch_adds_from_many_tasks_see_each_value_once() {
    everywhere(async |rig| {
        let server = rig.open();
        let (near, _far) = connect(&rig.open(), &server).await;
        let cells: Arc<[AtomicU64]> = Arc::new([AtomicU64::new(0), AtomicU64::new(0)]);
        let exposed = server.expose_atomics(cells.clone()).unwrap();
        let (key, add) = (exposed.key(), AtomicOp::Add(1));
        let tasks = (0..4).map(|_| {
            let near = near.clone();
            rig.spawn(async move {
                let mut values = Vec::new();
                for round in 0..50 {
                    near.post_atomic(key.at(8), Width::U64, add).await.unwrap();
                    let read = near.atomic(key.at(8), Width::U64, AtomicOp::Read);
                    cancel_after(round % 3, read).await;
                    values.push(near.atomic(key.at(0), Width::U64, add).await.unwrap());
                }
                values
            })
        });
        let mut values = join_all(tasks).await.concat();
        values.sort_unstable();
        assert!(values.into_iter().eq(0..200));
        assert_eq!(cells[1].load(Ordering::Relaxed), 200);
    });
}

#[test]
fn a_counter_sets_off_a_deferred_operation() {
    everywhere(async |rig| {
        let (client, server) = (rig.open(), rig.open());
        let (near, far) = connect(&client, &server).await;
        let memory = server.expose(vec![0; 400], Rights::WRITE).unwrap();
        let counter = client.create_counter().unwrap();
        let notice = || Operation::Send(ID, b"written".to_vec().into());
        let sent = near.defer(&counter, 401, notice(), None).unwrap();
        let never = near.defer(&counter, 1000, notice(), None).unwrap();
        assert!(far.defer(&counter, 1, notice(), None).is_err(), "it is another iface's");
        for offset in 0..400 {
            let put = Operation::Put(memory.key().at(offset), vec![1].into());
            drop(near.start(put, Some(&counter)).await.unwrap());
        }
        assert_eq!(counter.reached(400).await.unwrap(), Count { succeeded: 400, failed: 0 });
        assert!(cancel_after(0, far.recv()).await.is_none());
        counter.add(1).unwrap();
        assert_eq!(&*far.recv().await.unwrap().unwrap(), b"written");
        assert!(memory.with(|bytes| *bytes == [1; 400]).unwrap());
        sent.await.unwrap();
        drop(counter);
        assert_eq!(never.await.unwrap_err().failure(), Some(Failure::Cancelled));
    });
}
