//! Every test runs to its end with every byte checked.

use serde_json::Value;

use crate::{command, free_port, run, server, start};

#[track_caller]
fn verified(flags: &str, iterations: u64) -> Value {
    let result = run(&format!("-l --verify --json -E sleep {flags}")).json().remove(0);
    assert_eq!(result["iterations"], iterations, "{flags}");
    result
}

#[test]
fn every_send_call_takes_any_size() {
    for layout in ["short", "shortiov", "bcopy", "zcopy"] {
        for test in ["am_lat", "am_bw"] {
            verified(&format!("-t {test} -D {layout} -s 1..100k --mix -n 150"), 150);
        }
    }
    verified("-t am_bw -D shortiov -s 3,0,100:2 -i 128 -n 300", 300);
}

#[test]
fn a_stream_gets_a_reply_for_every_half_window() {
    let result = verified("-t am_bw -W 20 -n 1000 -w 0", 1000);
    // Each side also sends one message at the end.
    assert_eq!(result["ranks"][0]["counters"]["messages_sent"], 1001);
    assert_eq!(result["ranks"][1]["counters"]["messages_sent"], 101);
}

#[test]
fn streams_run_with_every_option() {
    for option in [
        "-W 1",
        "--eps 50",
        "--pending",
        "--keep 8 -s 20k",
        "--stock",
        "-A manual",
        "-E poll",
        "--gap 1ms --peer-gap 1ms --gap-every 100",
    ] {
        verified(&format!("-t am_bw -n 300 {option}"), 300);
    }
    verified("-t am_bw -n 300 --bidirectional --pending -D zcopy -O 8", 600);
}

#[test]
fn injected_loss_shows_as_resends() {
    let result = verified("-t am_bw -s 4k -n 1000 --loss 10% --duplicate 5% --reorder 5%", 1000);
    assert!(result["resends"].as_u64() > Some(0) && result["drops"].as_u64() > Some(0), "{result}");
}

#[test]
fn one_sided_tests_leave_the_right_values() {
    for test in ["put_lat", "put_bw", "get", "get_bw"] {
        verified(&format!("-t {test} -n 100 -s 1"), 100);
        verified(&format!("-t {test} -n 20 -s 70000 -D zcopy"), 20);
    }
    for test in ["add_mr", "fadd", "swap", "cswap"] {
        verified(&format!("-t {test} -n 100"), 100);
        verified(&format!("-t {test} -n 100 -s 4 -O 4 --bidirectional"), 200);
    }
    verified("-t get -n 20 -o", 20);
}

#[test]
fn many_ranks_add_up() {
    verified("-l 4 -t incast -n 500", 1500);
    verified("-l 3 -t alltoall -n 500 --eps 2", 1500);
    verified("-l 4 -t am_lat -n 50", 100);
}

#[test]
fn connect_reports_memory_and_closing() {
    let result = verified("-t connect -n 2000", 2000);
    assert!(result["connect"]["bytes_per_ep"].as_f64() > Some(0.0), "{result}");
    assert!(result["connect"]["close_us_per_ep"].as_f64() > Some(0.0), "{result}");
}

#[test]
fn a_server_takes_its_tests_from_the_client() {
    let (server, address) = server("");
    let results = run(&format!("{address} -t am_bw -s 8..20 --time 10ms --json")).json();
    let sizes: Vec<_> = results.iter().map(|result| result["size"].clone()).collect();
    assert_eq!(sizes, [8, 16, 20]);
    server.wait().success();
}

#[test]
fn ranks_come_from_each_launchers_variables() {
    for (rank, size) in [
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ] {
        let flags = format!("127.0.0.1 -p {} -t alltoall -n 200 -E sleep --json", free_port());
        let ranks = ["0", "1", "2"].map(|n| start(command(&flags).env(rank, n).env(size, "3")));
        let [first, second, third] = ranks.map(|rank| rank.wait().json());
        assert_eq!(first[0]["iterations"], 600);
        assert!(second.is_empty() && third.is_empty());
    }
}
