//! What is printed and drawn.

use std::fs;

use crate::{command, run, scratch, start};

#[test]
fn the_table_and_csv_have_ucx_columns() {
    let table = run("-l -t am_bw -n 100").success();
    let lines: Vec<_> = table.lines().collect();
    assert_eq!(
        lines[3],
        "|    Stage     | # iterations | 50.0%ile | average | overall |  average |  overall |  average  |  overall  |"
    );
    let last: Vec<_> = lines.last().unwrap().split_whitespace().collect();
    assert_eq!((&last[..2], last.len()), (&["Final:", "100"][..], 9));

    let csv = run("-l -t am_lat -n 10 -f -v").success();
    let (header, row) = csv.split_once('\n').unwrap();
    assert_eq!(
        header,
        "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr"
    );
    assert!(row.starts_with("10,") && row.split(',').count() == 8, "{row}");
}

#[test]
fn a_ping_pong_is_reported_by_the_hop() {
    let result = run("-l -t am_lat -n 50 --json").json().remove(0);
    let number = |name: &str| result[name].as_f64().unwrap();
    assert!((number("latency_us") * 100.0 / number("seconds") - 1e6).abs() < 1.0, "{result}");
    assert!((number("message_rate") * number("seconds") - 100.0).abs() < 1e-6, "{result}");
}

#[test]
fn a_batch_name_stays_text() {
    let name = "=1,\"<script>&\u{1b}";
    let (batch, plot) = (scratch("names"), scratch("names.svg"));
    fs::write(&batch, format!("# a comment\r\n{name} -t am_lat\r\n")).unwrap();
    let with = |flag| {
        start(command("-l -n 10 -f").arg(flag).arg("-b").arg(&batch).arg("--plot").arg(&plot))
            .wait()
    };
    assert_eq!(with("--json").json()[0]["name"], name);
    let csv = with("-v").success();
    assert!(csv.contains("\n\"'=1,\"\"<script>&\\u{1b}\",10,"), "{csv}");
    let svg = fs::read_to_string(&plot).unwrap();
    assert!(svg.contains("&lt;script&gt;&amp;") && !svg.contains(['\u{1b}']), "{svg}");
}

#[test]
fn config_reads_back() {
    let values = |text: &str| -> Vec<String> {
        text.lines().filter(|line| line.starts_with("UCX_")).map(str::to_owned).collect()
    };
    let saved = start(command("config").env("UCX_UD_TIMEOUT", "7s")).wait().success();
    let directory = scratch("config");
    fs::create_dir_all(&directory).unwrap();
    fs::write(directory.join("ucx.conf"), &saved).unwrap();
    let read = start(command("config").current_dir(directory)).wait().success();
    assert_eq!(values(&read), values(&saved));
    assert_ne!(values(&read), values(&run("config").success()));
}

#[test]
fn info_names_the_chosen_link() {
    assert!(run("info").success().contains("Chosen link\n  UDP, as was asked\n  lo: "));
    assert_eq!(run("info --json").json()[0]["chosen"]["device"], "lo");
}
