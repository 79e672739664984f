//! Dropping and closing.

use std::any::Any;
use std::net::UdpSocket;
use std::pin::pin;
use std::thread;
use std::time::Duration;

use futures::executor::block_on;
use futures::future::join_all;
use futures::{FutureExt, SinkExt};
use uct_ib_ud::asynchronous::*;
use uct_ib_ud::progress::{ManualProgress, TokioProgress};
use uct_ib_ud::{Failure, Iface, Listen, Operation, Rights, ServiceId};
use ud_tests::softverbs::Fault;

use crate::rig::*;

async fn released(rig: &Rig, ifaces: &[uct_ib_ud::IfaceAddress]) {
    eventually("the ifaces are released", || match &rig.fabric {
        Some(fabric) => fabric.report().live.is_empty(),
        None => ifaces.iter().all(|iface| UdpSocket::bind(iface.socket_addr().unwrap()).is_ok()),
    })
    .await;
}

#[test]
fn handles_can_be_shared_between_threads() {
    fn is_shareable<T: Send + Sync>() {}
    fn is_cloneable<T: Send + Sync + Clone>() {}
    is_cloneable::<(AsyncIface, AsyncEp, AsyncListener, AsyncCounter, AsyncError, Received)>();
    is_shareable::<(Channel, Completion, Exposed, Incoming, Batch, UnconnectedEp)>();
    assert!(size_of::<Received>() <= 64);
}

#[test]
fn manual_progress_is_refused() {
    let iface = Iface::open_with(&udp_settings(), &ManualProgress).unwrap();
    assert!(iface.into_async().unwrap_err().to_string().contains("ManualProgress"));
}

#[test]
fn what_was_sent_before_the_last_handle_went_is_delivered() {
    everywhere(async |rig| {
        let (near, far) = rig.pair().await;
        for number in 0..100 {
            near.send(ID, &numbered(number, 500)).await.unwrap();
        }
        let large = Operation::Send(ID, numbered(100, 1 << 20).into());
        drop(near.start(large, None).await.unwrap());
        let mut channel = near.into_channel(ID);
        channel.feed(numbered(101, 8).into()).await.unwrap();
        drop(channel);
        for number in 0..102 {
            assert_eq!(number_of(&far.recv().await.unwrap().unwrap()), number);
        }
        assert!(far.recv().await.unwrap().is_none());
        far.close().await.unwrap();
    });
}

#[test]
fn handles_dropped_in_any_order_on_any_thread_release_everything() {
    without_loss(async |rig| {
        for seed in 0..4 {
            let (client, server) = (rig.open(), rig.open());
            let addresses = [client.address(), server.address()];
            let (near, far) = connect(&client, &server).await;
            let send = || Operation::Send(ID, vec![7; 20_000].into());
            near.start(send(), None).await.unwrap().await.unwrap();
            let counter = client.create_counter().unwrap();
            let mut things: Vec<Box<dyn Any + Send>> = vec![
                Box::new(far.recv().await.unwrap()),
                Box::new(near.start(send(), None).await.unwrap()),
                Box::new(near.defer(&counter, 1, send(), None).unwrap()),
                Box::new(server.expose(vec![0; 8], Rights::ALL).unwrap()),
                Box::new(server.listen(ServiceId(1), Listen::default()).unwrap()),
                Box::new(client.alloc(4096).unwrap()),
                Box::new(client.create_ep().unwrap()),
                Box::new(counter),
                Box::new(near),
                Box::new(far),
                Box::new(client),
                Box::new(server),
            ];
            fastrand::Rng::with_seed(seed).shuffle(&mut things);
            things.into_iter().for_each(|thing| thread::spawn(|| drop(thing)).join().unwrap());
            released(&rig, &addresses).await;
        }
    });
}

#[test]
fn a_handle_can_be_dropped_while_the_iface_is_locked() {
    everywhere(async |rig| {
        let client = rig.open();
        let (near, far) = connect(&client, &rig.open()).await;
        let memory = client.expose(vec![0; 8], Rights::ALL).unwrap();
        let counter = client.create_counter().unwrap();
        let mut waiting = Box::pin(async move { near.recv().await });
        assert!(poll_once(waiting.as_mut()).await.is_none());
        memory.with(|_| drop((waiting, counter, client))).unwrap();
        assert!(far.recv().await.unwrap().is_none());
    });
}

#[test]
fn closing_the_iface_wakes_every_waiter_and_starts_no_new_wait() {
    everywhere(async |rig| {
        let (client, server) = (rig.open(), rig.open());
        let (near, far) = connect(&client, &server).await;
        let listener = client.listen(SERVICE, Listen::default()).unwrap();
        let counter = client.create_counter().unwrap();
        let deferred = near.defer(&counter, 1, Operation::Send(ID, vec![].into()), None).unwrap();
        let (ep, accepting, watching) = (near.clone(), client.clone(), client.clone());
        let waiters = [
            async move { ep.recv().await.err() }.boxed(),
            async move { accepting.accept().await.err() }.boxed(),
            async move { watching.device_event().await.err() }.boxed(),
            async move { listener.request().await.err() }.boxed(),
            async move { counter.reached(1).await.err() }.boxed(),
            async move { deferred.await.err() }.boxed(),
        ]
        .map(|waiter| rig.spawn(waiter));
        sleep(Duration::from_millis(20)).await;
        near.send(ID, b"last").await.unwrap();
        client.close().await.unwrap();

        let mut errors = join_all(waiters).await;
        errors.push(near.recv().now_or_never().unwrap().err());
        errors.push(near.send(ID, &[]).now_or_never().unwrap().err());
        errors.push(client.connect(&server.address()).now_or_never().unwrap().err());
        assert!(
            errors.iter().all(|end| matches!(end, Some(AsyncError::IfaceClosed))),
            "{errors:?}"
        );
        client.close().now_or_never().unwrap().unwrap();
        assert_eq!(&*far.recv().await.unwrap().unwrap(), b"last");
        assert!(far.recv().await.unwrap().is_none());
        server.close().await.unwrap();
        rig.fabric.inspect(|fabric| fabric.assert_clean());
    });
}

#[test]
fn closing_ends_at_its_deadline_if_the_peer_is_silent() {
    on_verbs(async |rig| {
        let client = rig.open_with(|_, options| options.close_deadline = Duration::from_millis(50));
        let _eps = connect(&client, &rig.open()).await;
        rig.fabric.as_ref().unwrap().inject("d0", Fault::Loss(1.0));
        assert_eq!(client.close().await.unwrap_err().failure(), Some(Failure::Deadline));
    });
}

#[test]
fn a_cancelled_connect_leaves_no_endpoint() {
    everywhere(async |rig| {
        let (client, server) = (rig.open(), rig.open());
        let listener = server.listen(SERVICE, Listen::default()).unwrap();
        let request = {
            let mut connect = pin!(client.connect_service(server.address(), SERVICE, &[]));
            assert!(poll_once(connect.as_mut()).await.is_none());
            listener.request().await.unwrap()
        };
        let is_empty = |iface: &AsyncIface| iface.usage().unwrap().eps == 0;
        eventually("both ends are freed", || is_empty(&client) && is_empty(&server)).await;
        assert!(request.accept(&[]).is_err());
    });
}

#[test]
fn no_task_is_left_waiting_when_the_driver_goes() {
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().unwrap();
    let iface =
        runtime.block_on(async { Iface::open_with(&udp_settings(), &TokioProgress::default()) });
    let iface = iface.unwrap().into_async().unwrap();
    let (done, end) = std::sync::mpsc::channel();
    thread::spawn(move || done.send(block_on(iface.accept())));
    thread::sleep(Duration::from_millis(20));
    drop(runtime);
    assert!(matches!(end.recv_timeout(PATIENCE), Ok(Err(AsyncError::IfaceClosed))));
}
