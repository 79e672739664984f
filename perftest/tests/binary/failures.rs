//! Each failure ends in one line and its own exit status.

use std::io::Write;
use std::net::{TcpListener, TcpStream};

use rustix::process::{Pid, Signal, kill_process};

use crate::{Running, command, free_port, run, server, start};

#[test]
fn wrong_flags_are_named() {
    for (flags, cause) in [
        ("--bogus", "--bogus"),
        ("-l -t tag_bw", "am_bw"),
        ("-l -s 8q", "a size such as"),
        ("-l -s 0", "-s must be"),
        ("-l -n 0", "-n must be"),
        ("-l -t fadd -s 16", "-s 4 or -s 8"),
        ("-l 3 -t am_lat", "even"),
        ("-l -t am_bw --stock -s 1M", "longest message"),
        ("-l -c 99999", "CPUs"),
    ] {
        run(flags).fails(2, cause);
    }
    start(command("-l").env("UCX_UD_TIMEOUT", "soon")).wait().fails(2, "UCX_UD_TIMEOUT");
}

#[test]
fn missing_things_are_named() {
    run("-l -d nosuch0").fails(1, "nosuch0");
    run("-l -b /nonexistent/tests").fails(1, "/nonexistent/tests");
    run("-l --plot /nonexistent/plot.svg").fails(1, "/nonexistent/plot.svg");
    run(&format!("127.0.0.1 -p {}", free_port())).fails(3, "no server at 127.0.0.1");
}

#[test]
fn a_server_refuses_what_its_flags_forbid() {
    for (server_flags, client_flags, cause) in [
        ("-t am_lat", "-t am_bw", "asks for am_bw"),
        ("--max-memory 1M", "-t am_bw -s 1M", "--max-memory"),
        ("", "-t connect -n 999999999", "--max-memory"),
        ("--max-time 200ms", "-t am_bw --time 1h", "--max-time"),
    ] {
        let (server, address) = server(server_flags);
        run(&format!("{address} {client_flags}")).fails(3, cause);
        server.wait().fails(3, cause);
    }
}

#[test]
fn another_program_is_told_apart() {
    let chatter = b"this is some other protocol\n";
    let (server, address) = server("");
    let mut stream = TcpStream::connect(address.replace(" -p ", ":")).unwrap();
    stream.write_all(chatter).unwrap();
    server.wait().fails(3, "does not answer as ud_perftest");

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let client = start(&mut command(&format!("127.0.0.1 -p {port}")));
    listener.accept().unwrap().0.write_all(chatter).unwrap();
    client.wait().fails(3, "does not answer as ud_perftest");
}

/// A server and its client, in the middle of a long test.
fn busy_pair() -> (Running, Running) {
    let (server, address) = server("");
    let mut client = start(&mut command(&format!("{address} -t am_lat -E sleep --time 1h -v")));
    assert!(client.first_line().starts_with("iterations"));
    (server, client)
}

#[test]
fn a_dead_server_ends_the_client() {
    let (server, client) = busy_pair();
    drop(server);
    client.wait().fails(4, "the server: it died");
}

#[test]
fn ctrl_c_ends_both_sides() {
    let (server, client) = busy_pair();
    kill_process(Pid::from_child(&client.0), Signal::INT).unwrap();
    client.wait().fails(130, "interrupted");
    server.wait().fails(4, "the client: it died or was interrupted");
}
