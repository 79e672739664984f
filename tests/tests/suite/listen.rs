//! Listeners, and the answers that their clients get.

use std::net::Ipv4Addr;

use uct_ib_ud::sim::Impairments;
use uct_ib_ud::{
    ConnectionRequest, Dialect, Ep, Failure, Listen, MAX_PRIVATE_DATA, Refusal, ServiceId,
};
use ud_tests::world::{World, pattern};

use crate::case::{Case, MINUTE, expect_joined};

scenarios! { all, extended:
    private_data_goes_both_ways,
    a_request_is_accepted_into_a_given_endpoint,
    each_refusal_is_distinct,
    a_single_use_listener_takes_one_connection,
    a_stock_peer_has_no_listeners,
}
scenarios! { real, extended: a_host_and_port_are_enough }
scenarios! { sim, extended: a_bad_network_gives_one_event_on_each_side }

const SERVICE: ServiceId = ServiceId(7);

fn listening(case: Case, options: Listen) -> World {
    let mut world = case.world(2);
    world[1].tx().listen(SERVICE, options).unwrap();
    world
}

fn ask(world: &mut World, service: ServiceId, data: &[u8]) -> Ep {
    let server = world.address(1);
    world[0].tx().connect_service(server, service, data).unwrap()
}

fn request(world: &mut World) -> ConnectionRequest {
    world.wait_for(|world| world[1].log.requests.pop())
}

#[track_caller]
fn expect_refusal(world: &mut World, ep: Ep, refusal: Refusal, data: &[u8]) {
    let rejected = world.wait_for(|world| world[0].log.rejected.pop());
    assert_eq!(rejected, (ep, refusal, data.to_vec().into()));
    world[0].tx().destroy(ep);
}

fn private_data_goes_both_ways(case: Case) {
    let mut world = listening(case, Listen::default());
    let [question, answer] = [1, 2].map(|seed| pattern(seed, MAX_PRIVATE_DATA));
    let a = ask(&mut world, SERVICE, &question);
    let request = request(&mut world);
    assert_eq!((request.service, request.client), (SERVICE, world.address(0)));
    assert_eq!(request.data, question);
    assert!(world[1].tx().accept(&request, &[0; MAX_PRIVATE_DATA + 1]).is_err());
    let b = world[1].tx().accept(&request, &answer).unwrap();
    expect_joined(&mut world, a, b);
    assert_eq!(world[0].log.connected, [(a, answer.into())]);
}

fn a_request_is_accepted_into_a_given_endpoint(case: Case) {
    let mut world = listening(case, Listen::default());
    let b = world[1].tx().create_ep().unwrap();
    world[1].tx().set_user_data(b, 3);
    let (a, request) = (ask(&mut world, SERVICE, &[]), request(&mut world));
    world[1].tx().accept_into(&request, b, &[]).unwrap();
    expect_joined(&mut world, a, b);
    assert_eq!(world[1].tx().user_data(b), Some(3));
}

fn each_refusal_is_distinct(case: Case) {
    let mut world = listening(case, Listen { backlog: 1, ..Listen::default() });
    let ep = ask(&mut world, ServiceId(8), &[]);
    expect_refusal(&mut world, ep, Refusal::UnknownService, &[]);
    let (first, waiting) = (ask(&mut world, SERVICE, &[]), request(&mut world));
    let ep = ask(&mut world, SERVICE, &[]);
    expect_refusal(&mut world, ep, Refusal::BacklogFull, &[]);
    world[1].tx().reject(&waiting, 42, b"why").unwrap();
    expect_refusal(&mut world, first, Refusal::Rejected(42), b"why");
    let ep = ask(&mut world, SERVICE, &[]);
    drop(request(&mut world));
    expect_refusal(&mut world, ep, Refusal::Dropped, &[]);
    let (ep, waiting) = (ask(&mut world, SERVICE, &[]), request(&mut world));
    world[1].tx().unlisten(SERVICE);
    expect_refusal(&mut world, ep, Refusal::ListenerClosed, &[]);
    assert!(world[1].tx().accept(&waiting, &[]).is_err());
}

fn a_single_use_listener_takes_one_connection(case: Case) {
    let mut world = listening(case, Listen { single_use: true, ..Listen::default() });
    let (a, request) = (ask(&mut world, SERVICE, &[]), request(&mut world));
    let b = world[1].tx().accept(&request, &[]).unwrap();
    let second = ask(&mut world, SERVICE, &[]);
    expect_refusal(&mut world, second, Refusal::ListenerClosed, &[]);
    expect_joined(&mut world, a, b);
}

fn a_stock_peer_has_no_listeners(case: Case) {
    let mut world = case.world(1);
    world.add(|settings| settings.dialect = Dialect::Stock);
    assert!(world[1].tx().listen(SERVICE, Listen::default()).is_err());
    let ep = ask(&mut world, SERVICE, &[]);
    assert_eq!(world.wait_for(|world| world[0].log.failure(ep)), Failure::Unsupported);
}

fn a_host_and_port_are_enough(case: Case) {
    let mut world = case.world(2);
    let options = Listen { address: Some((Ipv4Addr::LOCALHOST, 0).into()), ..Listen::default() };
    let door = world[1].tx().listen(SERVICE, options).unwrap().unwrap();
    let a = world[0].tx().connect_service(door, SERVICE, b"knock").unwrap();
    let request = request(&mut world);
    let b = world[1].tx().accept(&request, &[]).unwrap();
    expect_joined(&mut world, a, b);
    world[1].tx().unlisten(SERVICE);
    let ep = world[0].tx().connect_service(door, SERVICE, &[]).unwrap();
    expect_refusal(&mut world, ep, Refusal::NoListener, &[]);
}

fn a_bad_network_gives_one_event_on_each_side(case: Case) {
    let mut world = listening(case, Listen::default());
    let bad = Impairments { loss: 0.2, duplicate: 0.3, reorder: 0.3, ..Impairments::default() };
    world.network().set_impairments(bad);
    for _ in 0..50 {
        let (a, request) = (ask(&mut world, SERVICE, &[]), request(&mut world));
        let b = world[1].tx().accept(&request, &[]).unwrap();
        expect_joined(&mut world, a, b);
    }
    world.run_for(MINUTE);
    assert_eq!((world[0].log.connected.len(), world[1].log.requests.len()), (50, 0));
}
