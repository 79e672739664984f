//! Puts, gets, counters and deferred operations.

use uct_ib_ud::{
    AtomicOp, Count, Failure, Notify, Operation, RemoteKey, Rights, SendError, Token, Width,
};
use ud_tests::world::{ID, World, pattern};

use crate::case::{Case, MS};

scenarios! { all, extended:
    every_form_of_put_is_read_back,
    a_message_sees_puts_that_queued_while_connecting,
    a_fence_keeps_a_later_put_out_of_a_get,
    a_denied_access_touches_nothing,
    a_counter_sets_off_deferred_operations,
}
scenarios! { all, stock: a_stock_peer_supports_no_access }
scenarios! { sim, extended: revoking_stops_a_transfer_under_way }

const LARGE: usize = 1 << 20;

fn expose(world: &mut World, len: usize, rights: Rights) -> RemoteKey {
    let key = world[1].tx().expose(vec![0; len], rights).unwrap();
    RemoteKey::from_bytes(&key.to_bytes()).unwrap()
}

fn every_form_of_put_is_read_back(case: Case) {
    let (mut world, a, _) = case.pair();
    let place = expose(&mut world, LARGE + 3, Rights::READ | Rights::WRITE).at(3);
    let mtu = world[0].tx().ep_info(a).unwrap().mtu;
    for len in [0, 1, mtu - 57, mtu - 56, mtu - 55, mtu, LARGE] {
        for form in 0..3 {
            let data = pattern(form, len);
            let put = world.retry(0, |tx| match form {
                0 => tx.put_short(a, place, &data, Token(1)),
                1 => tx.put_bcopy(a, place, len, |out| out.copy_from_slice(&data), Token(1)),
                _ => tx.put_zcopy(a, place, data.clone().into(), Token(1)).map_err(|(why, _)| why),
            });
            assert_eq!((put, world.done(0, Token(1)).result), (Ok(()), Ok(0)));
            assert!(world[1].tx().memory(place.key).unwrap()[3..][..len] == data);
            world[0].tx().get(a, place, vec![0; len].into(), Token(2)).unwrap();
            assert!(world.done(0, Token(2)).buf.unwrap() == data, "{len} bytes");
        }
    }
}

fn a_message_sees_puts_that_queued_while_connecting(case: Case) {
    let mut world = case.world(2);
    let (key, a) = (expose(&mut world, 4, Rights::WRITE), world.start_connect(0, 1));
    world[0].tx().put_short(a, key.at(0), b"data", Notify::NONE).unwrap();
    world[1].log.on_message = Some(Box::new(move |tx, message| {
        let seen = tx.memory(key).unwrap().to_vec();
        tx.am_short(message.ep(), ID, &seen).unwrap();
    }));
    world.send(0, a, b"look");
    assert_eq!(world.receive(0, 1)[0].data, b"data");
}

fn a_fence_keeps_a_later_put_out_of_a_get(case: Case) {
    let (mut world, a, _) = case.pair();
    let key = expose(&mut world, LARGE, Rights::ALL);
    world[0].tx().get(a, key.at(0), vec![9; LARGE].into(), Token(1)).unwrap();
    world[0].tx().fence(a).unwrap();
    world[0].tx().put_zcopy(a, key.at(LARGE as u64 - 1), vec![1].into(), Notify::NONE).unwrap();
    assert!(world.done(0, Token(1)).buf.unwrap() == vec![0; LARGE]);
    world.flush(0, a);
    assert_eq!(world[1].tx().revoke(key).unwrap()[LARGE - 1], 1);
}

fn a_denied_access_touches_nothing(case: Case) {
    let (mut world, a, _) = case.pair();
    let keys = [Rights::ALL, Rights::ALL, Rights::READ, Rights::WRITE];
    let [open, revoked, readable, writable] = keys.map(|rights| expose(&mut world, 16, rights));
    world[1].tx().revoke(revoked).unwrap();
    let add = AtomicOp::Add(1);
    let denials = [
        (Operation::Put(revoked.at(0), vec![1].into()), Failure::BadKey),
        (Operation::Put(readable.at(0), vec![1].into()), Failure::AccessDenied),
        (Operation::Get(writable.at(0), vec![1].into()), Failure::AccessDenied),
        (Operation::Atomic(writable.at(0), Width::U64, add), Failure::AccessDenied),
        (Operation::Put(open.at(15), vec![1; 2].into()), Failure::OutOfBounds),
        (Operation::Get(open.at(u64::MAX), vec![1; 2].into()), Failure::OutOfBounds),
        (Operation::Atomic(open.at(4), Width::U64, add), Failure::Misaligned),
    ];
    let at_once = world[0].tx().create_counter();
    for (operation, denial) in denials {
        world[0].tx().defer(at_once, 0, a, operation, Token(1));
        assert_eq!(world.done(0, Token(1)).result, Err(denial));
    }
    world[0].tx().put_short(a, revoked.at(0), &[1], Notify::NONE).unwrap();
    let flushed = world.wait_for(|world| world[0].tx().flush(a, Notify::NONE).err());
    assert_eq!(flushed, SendError::Earlier(Failure::BadKey));
    for key in [open, readable, writable] {
        assert_eq!(world[1].tx().revoke(key).unwrap()[..], [0; 16]);
    }
}

fn a_counter_sets_off_deferred_operations(case: Case) {
    let (mut world, a, _) = case.pair();
    let (key, counter) = (expose(&mut world, 8, Rights::ALL), world[0].tx().create_counter());
    for threshold in [3, 4] {
        let send = Operation::Send(ID, vec![threshold].into());
        world[0].tx().defer(counter, threshold.into(), a, send, Token(threshold.into()));
    }
    for offset in [0, 1, 8] {
        world.retry(0, |tx| tx.put_short(a, key.at(offset), &[1], counter)).unwrap();
    }
    world.run_until(|w| w[0].tx().count(counter) == Some(Count { succeeded: 2, failed: 1 }));
    world.run_for(5 * MS);
    assert_eq!(world[1].log.messages, []);
    world[0].tx().add_to_counter(counter, 1);
    assert_eq!(world.receive(1, 1)[0].data, [3]);
    world[0].tx().destroy_counter(counter);
    assert_eq!(world.done(0, Token(4)).result, Err(Failure::Cancelled));
    assert_eq!(world[0].tx().count(counter), None);
}

fn a_stock_peer_supports_no_access(case: Case) {
    let (mut world, a, _) = case.pair();
    let place = expose(&mut world, 8, Rights::ALL).at(0);
    let mut tx = world[0].tx();
    let results = [
        tx.put_short(a, place, &[1], Token(1)),
        tx.get(a, place, vec![0].into(), Token(1)).map_err(|(why, _)| why),
        tx.atomic(a, place, Width::U32, AtomicOp::Read, Token(1)),
    ];
    assert_eq!(results, [Err(SendError::Unsupported); 3]);
}

fn revoking_stops_a_transfer_under_way(case: Case) {
    for is_put in [true, false] {
        let (mut world, a, _) = case.pair();
        let (key, bytes) = (expose(&mut world, LARGE, Rights::ALL), vec![1; LARGE]);
        if is_put {
            world[0].tx().put_zcopy(a, key.at(0), bytes.into(), Token(1)).unwrap();
        } else {
            world[0].tx().get(a, key.at(0), bytes.into(), Token(1)).unwrap();
        }
        world.run_until(|world| world.network().statistics().delivered_bytes > 50_000);
        assert_eq!(world[1].tx().revoke(key).unwrap()[LARGE - 1], 0);
        assert_eq!(world.done(0, Token(1)).result, Err(Failure::BadKey));
        world.send(0, a, b"still open");
        world.receive(1, 1);
    }
}
