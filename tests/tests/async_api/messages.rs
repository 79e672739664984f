//! Sending and receiving.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use futures::future::{join, join_all};
use futures::{SinkExt, StreamExt, stream};
use uct_ib_ud::asynchronous::{AsyncError, Batch};
use uct_ib_ud::{AmId, Buf, SendError};

use crate::rig::*;

const SIZES: [usize; 10] = [0, 1, 8, 8, 33, 100, 3000, 8192, 8193, 70_000];

fn mixed(number: u64) -> Vec<u8> {
    numbered(number, SIZES[number as usize % SIZES.len()])
}

#[test]
fn messages_of_every_size_arrive_in_order_however_they_are_sent_and_received() {
    everywhere(async |rig| {
        let (near, far) = rig.pair().await;
        let sender = rig.spawn(async move {
            for number in 0..200 {
                let (id, data) = (AmId::new(number as u8 % 3), mixed(number));
                let (head, tail) = data.split_at(data.len() / 2);
                match number % 7 {
                    0 => assert_eq!(near.send_zcopy(id, data.clone().into()).await.unwrap(), data),
                    1 => near.send_vectored(id, &[head, tail]).await.unwrap(),
                    2 => near.send_batch(id, &[data]).await.unwrap(),
                    _ => near.send(id, &data).await.unwrap(),
                }
            }
            near.flush().await.unwrap();
            near.close().await.unwrap();
        });
        let (mut received, mut batch) = (Vec::new(), Batch::new());
        while let Some(message) = far.recv().await.unwrap() {
            received.push((message.id(), message.to_vec()));
            far.recv_batch(&mut batch).await.unwrap();
            received.extend(batch.iter().map(|(id, data)| (id, data.to_vec())));
        }
        assert!(received.into_iter().eq((0..200).map(|n| (AmId::new(n as u8 % 3), mixed(n)))));
        sender.await;
    });
}

#[test]
fn no_wake_up_is_lost_among_many_tasks() {
    everywhere(async |rig| {
        let (client, server) = (rig.open(), rig.open());
        let mut tasks = Vec::new();
        for _ in 0..6 {
            let (near, far) = connect(&client, &server).await;
            let echo = rig.spawn(async move {
                while let Some(message) = far.recv().await.unwrap() {
                    far.send(ID, &message).await.unwrap();
                }
            });
            let ask = rig.spawn(async move {
                for number in 0..60 {
                    near.send(ID, &numbered(number, 8)).await.unwrap();
                    assert_eq!(number_of(&near.recv().await.unwrap().unwrap()), number);
                }
            });
            tasks.push(join(echo, ask));
        }
        join_all(tasks).await;
    });
}

#[test]
fn senders_behind_a_long_line_to_a_silent_peer_do_not_spin() {
    const EPS: usize = 500;
    without_loss(async |rig| {
        let client = rig.open_with(|_, options| options.spin = Duration::ZERO);
        // It is never connected, so it acknowledges nothing.
        let silent = rig.open().create_ep().unwrap();
        let eps =
            [(); EPS].map(|()| client.create_ep().unwrap().connect(&silent.address()).unwrap());
        let polls = Cell::new(0);
        join_all(eps.iter().map(async |ep| {
            let mut send = pin!(ep.send(ID, &[0; 8]));
            let counted = poll_fn(|cx| {
                polls.set(polls.get() + 1);
                send.as_mut().poll(cx)
            });
            counted.await.unwrap();
        }))
        .await;
        assert!(polls.get() < 5 * EPS, "{} polls", polls.get());
    });
}

#[test]
fn cancelling_at_random_points_loses_and_repeats_nothing() {
    const EACH: u64 = 1500;
    everywhere(async |rig| {
        let small_window = rig.open_with(|settings, _| settings.max_window = 4);
        let small_queue = rig.open_with(|_, options| options.receive_queue = 8 << 10);
        let (near, far) = connect(&small_window, &small_queue).await;
        let senders = [0, 1].map(|sender| {
            let (near, mut rng) = (near.clone(), fastrand::Rng::with_seed(sender));
            rig.spawn(async move {
                for number in sender * EACH..(sender + 1) * EACH {
                    let data = numbered(number, rng.usize(8..300));
                    while cancel_after(rng.usize(..3), near.send(ID, &data)).await.is_none() {}
                    if number % 100 == 0 {
                        cancel_after(rng.usize(..3), near.flush()).await;
                    }
                }
            })
        });
        drop(near);
        let receivers = [2, 3, 4].map(|seed| {
            let (far, mut rng) = (far.clone(), fastrand::Rng::with_seed(seed));
            rig.spawn(async move {
                let (mut numbers, mut batch) = (Vec::new(), Batch::new());
                loop {
                    match cancel_after(rng.usize(..4), far.recv()).await.map(Result::unwrap) {
                        Some(None) => return numbers,
                        message => numbers.extend(message.flatten().map(|data| number_of(&data))),
                    }
                    cancel_after(rng.usize(..4), far.recv_batch(&mut batch)).await;
                    numbers.extend(batch.iter().map(|(_, data)| number_of(data)));
                }
            })
        });
        join_all(senders).await;
        let shares = join_all(receivers).await;
        for (share, sender) in shares.iter().flat_map(|share| [(share, 0), (share, 1)]) {
            assert!(share.iter().filter(|&number| number / EACH == sender).is_sorted());
        }
        let mut all = shares.concat();
        all.sort_unstable();
        assert!(all.into_iter().eq(0..2 * EACH));
    });
}

#[test]
fn a_sleeper_is_woken_although_the_task_that_was_polling_has_stopped() {
    everywhere(async |rig| {
        let server = rig.open_with(|_, options| options.spin = Duration::from_millis(2));
        let (near, far) = connect(&rig.open(), &server).await;
        for is_dropped in [true, false] {
            let far = far.clone();
            let sleeper = rig.spawn(async move { far.recv().await.unwrap().unwrap() });
            let mut poller = Box::pin(server.accept());
            assert!(poll_once(poller.as_mut()).await.is_none());
            let _kept_but_never_polled = (!is_dropped).then_some(poller);
            sleep(Duration::from_millis(20)).await;
            near.send(ID, b"wake").await.unwrap();
            assert_eq!(&*sleeper.await, b"wake");
        }
    });
}

#[test]
fn an_unread_endpoint_holds_back_its_own_sender_and_no_other() {
    const COUNT: u64 = 3000;
    everywhere(async |rig| {
        let client = rig.open_with(|settings, _| settings.max_window = 16);
        let server = rig.open_with(|_, options| options.receive_queue = 16 << 10);
        let (flood, unread) = connect(&client, &server).await;
        let (near, far) = connect(&client, &server).await;
        let mut sender = pin!(rig.spawn(async move {
            for number in 0..COUNT {
                flood.send(ID, &numbered(number, 1000)).await.unwrap();
            }
        }));
        eventually("the flood is stopped", || server.counters().unwrap().busy > 0).await;
        for number in 0..20 {
            near.send(ID, &numbered(number, 8)).await.unwrap();
            assert_eq!(number_of(&far.recv().await.unwrap().unwrap()), number);
        }
        assert!(server.counters().unwrap().messages_received < COUNT / 3);
        assert!(poll_once(sender.as_mut()).await.is_none());
        for number in 0..COUNT {
            assert_eq!(*unread.recv().await.unwrap().unwrap(), numbered(number, 1000));
        }
        sender.await;
    });
}

#[test]
fn a_channel_is_a_stream_and_a_sink() {
    everywhere(async |rig| {
        let (near, far) = rig.pair().await;
        let echo = rig.spawn(async move {
            let mut channel = far.into_channel(ID);
            while let Some(message) = channel.next().await {
                channel.send(message.unwrap()).await.unwrap();
            }
        });
        let (mut sink, mut echoes) = near.into_channel(ID).split();
        let mut all = stream::iter(0..300).map(|number| Ok(Buf::from(mixed(number))));
        let check = async {
            for number in 0..300 {
                assert_eq!(echoes.next().await.unwrap().unwrap(), mixed(number));
            }
        };
        join(sink.send_all(&mut all), check).await.0.unwrap();
        sink.close().await.unwrap();
        assert!(echoes.next().await.is_none());
        echo.await;
    });
}

#[test]
fn a_message_that_is_too_long_is_refused_and_harms_nothing() {
    everywhere(async |rig| {
        let client = rig.open_with(|settings, _| settings.max_message_size = 100);
        let (near, far) = connect(&client, &rig.open()).await;
        let messages = [vec![1], vec![2; 101]];
        assert_eq!(near.send_some(ID, &messages).await.unwrap(), 1);
        let refused = near.send_some(ID, &messages[1..]).await;
        assert!(matches!(refused, Err(AsyncError::Send(SendError::TooLarge { len: 101, .. }))));
        near.send(ID, &[3]).await.unwrap();
        for expected in [1, 3] {
            assert_eq!(*far.recv().await.unwrap().unwrap(), [expected]);
        }
    });
}
