//! Connecting, listening and failing.

use std::time::Duration;

use futures::future::join;
use uct_ib_ud::asynchronous::{AsyncError, AsyncIface};
use uct_ib_ud::{DeviceEvent, Failure, Listen, Refusal, ServiceId};
use ud_tests::softverbs::{Event, Fault};

use crate::rig::*;

async fn refusal(client: &AsyncIface, server: &AsyncIface) -> (Refusal, Vec<u8>) {
    match client.connect_service(server.address(), SERVICE, &[]).await {
        Err(AsyncError::Rejected { refusal, data }) => (refusal, data.to_vec()),
        other => panic!("not refused: {other:?}"),
    }
}

#[test]
fn an_endpoint_that_a_peer_made_is_accepted_with_its_messages() {
    everywhere(async |rig| {
        let (client, server) = (rig.open(), rig.open());
        let near = client.connect(&server.address()).await.unwrap();
        near.send(ID, b"first").await.unwrap();
        near.close().await.unwrap();
        assert!(matches!(near.send(ID, b"late").await, Err(AsyncError::Closed)));
        let far = server.accept().await.unwrap();
        assert_eq!(&*far.recv().await.unwrap().unwrap(), b"first");
        assert!(far.recv().await.unwrap().is_none());
        assert_eq!(far.send(ID, b"late").await.unwrap_err().failure(), Some(Failure::PeerClosed));
    });
}

#[test]
fn connecting_back_gives_the_endpoint_that_the_peer_made() {
    everywhere(async |rig| {
        let (client, server) = (rig.open(), rig.open());
        let near = client.connect(&server.address()).await.unwrap();
        near.send(ID, b"early").await.unwrap();
        near.flush().await.unwrap();
        let far = server.connect(&client.address()).await.unwrap();
        assert_eq!(&*far.recv().await.unwrap().unwrap(), b"early");
        assert!(cancel_after(0, server.accept()).await.is_none());
    });
}

#[test]
fn endpoints_beyond_the_backlog_are_reset() {
    everywhere(async |rig| {
        let (client, server) = (rig.open(), rig.open_with(|_, options| options.backlog = 1));
        let first = client.connect(&server.address()).await.unwrap();
        first.send(ID, b"first").await.unwrap();
        first.flush().await.unwrap();
        let second = client.connect(&server.address()).await.unwrap();
        second.send(ID, b"second").await.unwrap();
        assert_eq!(second.recv().await.unwrap_err().failure(), Some(Failure::Reset));
        assert_eq!(&*server.accept().await.unwrap().recv().await.unwrap().unwrap(), b"first");
        assert!(cancel_after(0, server.accept()).await.is_none());
    });
}

#[test]
fn endpoints_connect_to_each_other_by_address() {
    everywhere(async |rig| {
        let [near, far] = [(); 2].map(|()| rig.open().create_ep().unwrap());
        let addresses = (near.address(), far.address());
        let (near, far) = (near.connect(&addresses.1).unwrap(), far.connect(&addresses.0).unwrap());
        near.send(ID, b"direct").await.unwrap();
        assert_eq!(&*far.recv().await.unwrap().unwrap(), b"direct");
        far.check().await.unwrap();
        far.abort();
        assert_eq!(near.recv().await.unwrap_err().failure(), Some(Failure::Reset));
        assert_eq!(far.recv().await.unwrap_err().failure(), Some(Failure::Cancelled));
    });
}

#[test]
fn a_client_needs_only_host_and_port_and_private_data_goes_both_ways() {
    everywhere(async |rig| {
        let (client, server) = (rig.open(), rig.open());
        let options = Listen { address: "127.0.0.1:0".parse().ok(), ..Listen::default() };
        let listener = server.listen(ServiceId(1), options).unwrap();
        let connect = client.connect_service(listener.local_addr().unwrap(), ServiceId(1), b"who");
        let accept = async {
            let request = listener.request().await.unwrap();
            assert_eq!((request.client(), &request.data()[..]), (client.address(), &b"who"[..]));
            request.accept(b"me").unwrap()
        };
        assert_eq!(join(connect, accept).await.0.unwrap().1, b"me");
    });
}

#[test]
fn each_refusal_is_distinct() {
    everywhere(async |rig| {
        let (client, server) = (rig.open(), rig.open());
        assert_eq!(refusal(&client, &server).await.0, Refusal::UnknownService);
        let listener = server.listen(SERVICE, Listen::default()).unwrap();
        let reject = async { listener.request().await.unwrap().reject(9, b"why").unwrap() };
        let (refused, ()) = join(refusal(&client, &server), reject).await;
        assert_eq!(refused, (Refusal::Rejected(9), b"why".to_vec()));
        let ignore = async {
            let _request = listener.request().await.unwrap();
            // Long enough for background progress to have gone to sleep.
            sleep(Duration::from_millis(50)).await;
        };
        assert_eq!(join(refusal(&client, &server), ignore).await.0.0, Refusal::Dropped);
        drop(listener);
        assert_eq!(refusal(&client, &server).await.0, Refusal::ListenerClosed);
    });
}

#[test]
fn a_listener_for_a_single_use_ends_and_leaves_its_successor_alone() {
    everywhere(async |rig| {
        let (client, server) = (rig.open(), rig.open());
        let once =
            server.listen(SERVICE, Listen { single_use: true, ..Listen::default() }).unwrap();
        let accept = async { once.request().await.unwrap().accept(&[]).unwrap() };
        join(client.connect_service(server.address(), SERVICE, &[]), accept).await.0.unwrap();
        assert!(matches!(once.request().await, Err(AsyncError::Closed)));
        let next = server.listen(SERVICE, Listen::default()).unwrap();
        drop(once);
        let reject = async { next.request().await.unwrap().reject(1, &[]).unwrap() };
        assert_eq!(join(refusal(&client, &server), reject).await.0.0, Refusal::Rejected(1));
    });
}

#[test]
fn a_sleeping_task_learns_of_a_dead_peer() {
    on_verbs(async |rig| {
        let client = rig.open_with(|settings, _| settings.timeout = Duration::from_secs(1));
        let (near, _far) = connect(&client, &rig.open()).await;
        rig.fabric.as_ref().unwrap().inject("d0", Fault::Loss(1.0));
        near.send(ID, b"anyone?").await.unwrap();
        assert_eq!(near.recv().await.unwrap_err().failure(), Some(Failure::Timeout));
    });
}

#[test]
fn device_events_arrive_and_a_fatal_one_ends_every_wait() {
    on_verbs(async |rig| {
        let (client, fabric) = (rig.open(), rig.fabric.clone().unwrap());
        let (near, _far) = connect(&client, &rig.open()).await;
        let receiver = rig.spawn(async move { near.recv().await });
        for (event, expected) in [
            (Event::PortDown, DeviceEvent::PortDown),
            (Event::PortUp, DeviceEvent::PortUp),
            (Event::Fatal, DeviceEvent::DeviceFatal),
        ] {
            fabric.raise("d0", event);
            assert_eq!(client.device_event().await.unwrap(), expected);
        }
        assert_eq!(receiver.await.unwrap_err().failure(), Some(Failure::Device));
    });
}
