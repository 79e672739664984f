use std::fmt::Write;
use std::time::Duration;
use std::{env, fs};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ucs_config::{Origin, Warning};

use super::names::{DEVICE, GENERIC, GLOBAL, IB, UD};
use super::*;

/// `variables` holds `NAME=value` words.
fn environment(variables: &str) -> Sources {
    let pairs = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    pairs.fold(Sources::new(), |sources, (name, value)| sources.variable(name, value))
}

fn load(sources: Sources) -> (Settings, Report) {
    Settings::default().overlay(&sources).unwrap()
}

fn with(variables: &str) -> Settings {
    load(environment(variables)).0
}

#[test]
fn each_source_beats_those_before_it() {
    let mut sources = Sources::new().prefix("APP");
    let mut size = 1000;
    for root in ["UCX", "APP_UCX"] {
        for level in ["IB", "UD", "UD_VERBS"] {
            for place in ["system", "home", "environment"] {
                size += 1;
                let name = format!("{root}_{level}_SEG_SIZE");
                sources = match place {
                    "environment" => sources.variable(name, size.to_string()),
                    file => sources.contents(file, format!("{name}={size}")),
                };
                assert_eq!(load(sources.clone()).0.seg_size, size);
            }
        }
    }
}

#[test]
fn other_transports_and_inert_names_change_nothing_and_are_silent() {
    let (settings, report) = load(environment(
        "UCX_TLS=rc,sm UCX_SEG_SIZE=x UCX_KEEPALIVE_INTERVAL=20s UCX_RC_TIMEOUT=x UCX_IB_TIMEOUT=x
         UCX_UD_MLX5_TIMEOUT=x UCX_IB_MLX5_DEVX=n UCX_UD_VERBS_PATH_MTU=512 UCX_UD_ALLOC=heap
         OTHER_UCX_UD_TIMEOUT=x UCX_NET_DEVICES=all",
    ));
    assert_eq!((settings, report.warnings), (Settings::default(), vec![]));
}

#[test]
fn former_names_yield_to_present_ones() {
    let settings =
        with("UCX_UD_SLOW_TIMER_TICK=7s UCX_UD_SLOW_TIMER_BACKOFF=3 UCX_UD_ASYNC_TIMER_TICK=2s");
    assert_eq!(settings.timer_tick, Duration::from_secs(7));
    assert_eq!(settings.async_timer_tick, Duration::from_secs(2));
    assert_eq!(settings.timer_backoff, 3.0);
}

#[test]
fn either_addr_type_or_is_global_forces_the_route_header() {
    assert!(with("UCX_IB_ADDR_TYPE=ib_global UCX_IB_IS_GLOBAL=n").is_global);
    assert!(with("UCX_UD_ADDR_TYPE=auto UCX_IB_IS_GLOBAL=y").is_global);
    assert!(!with("UCX_IB_ADDR_TYPE=ib_global UCX_UD_ADDR_TYPE=ib_local").is_global);
}

#[test]
fn unlimited_means_as_many_as_can_be() {
    assert_eq!(with("UCX_MAX_NUM_EPS=inf").max_num_eps, 16_000_000);
    assert_eq!(with("UCX_IB_MAX_NUM_EPS=16000001").max_num_eps, 16_000_000);
    assert_eq!(Settings { max_num_eps: usize::MAX, ..Settings::default() }.ep_limit(), 16_000_000);
    assert_eq!(with("UCX_IB_TX_MAX_BUFS=-1").tx_max_bufs, u32::MAX as usize);
    assert_eq!(with("UCX_IB_TX_BUFS_GROW=0 UCX_IB_SEG_SIZE=auto"), Settings::default());
}

#[test]
fn a_bad_value_is_named_with_its_place_and_range() {
    let sources = Sources::new().contents("site/ucx.conf", "\nUCX_UD_MAX_WINDOW=1");
    assert_eq!(
        Settings::default().overlay(&sources).unwrap_err().to_string(),
        "UCX_UD_MAX_WINDOW=\"1\" (site/ucx.conf, line 2) is invalid: expected a whole number from 2 to 1025"
    );
    assert_eq!(load(sources.variable("UCX_UD_MAX_WINDOW", "2")).0.max_window, 2);
}

#[test]
fn a_misspelt_name_warns_with_the_nearest() {
    for (typo, meant) in
        [("UCX_UD_TIMOUT", "UCX_UD_TIMEOUT"), ("UCX_UD_GID_INDEX", "UCX_IB_GID_INDEX")]
    {
        let sources = Sources::new().variable(typo, "1");
        let warning = Warning::Unknown {
            variable: typo.into(),
            origin: Origin::Environment,
            nearest: meant.into(),
        };
        assert_eq!(load(sources.clone()).1.warnings, [warning]);
        assert_eq!(load(sources.variable("UCX_WARN_UNUSED_ENV_VARS", "n")).1.warnings, []);
    }
}

#[test]
fn the_report_tells_each_origin() {
    let base = Settings { hold: false, ..Settings::default() };
    let (_, report) = base.overlay(&environment("UCX_IB_SL=3")).unwrap();
    let entry = |name| report.entries.iter().find(|entry| entry.name == name).unwrap();
    assert_eq!(entry("UCX_UD_PACK").origin, Origin::Default);
    assert_eq!(entry("UCX_UD_HOLD").origin, Origin::Program);
    assert!(report.to_string().contains("auto; origin: environment, as UCX_IB_SL\nUCX_UD_SL=3\n"));
}

#[test]
fn set_takes_any_spelling_and_changes_nothing_on_error() {
    for name in ["sl", "IB_SL", "UCX_UD_VERBS_SL"] {
        let mut settings = Settings::default();
        settings.set(name, "3").unwrap();
        assert!(settings.set(name, "16").is_err());
        assert_eq!(settings.sl, Some(3));
    }
    let error = Settings::default().set("timout", "1").unwrap_err();
    assert!(error.to_string().ends_with("UCX_UD_TIMEOUT"));
    assert!(Settings::default().set("verbs_library", "other.so").is_err());
}

#[test]
fn hand_made_values_are_checked() {
    let base = Settings::default;
    for (name, settings) in [
        ("TIMER_BACKOFF", Settings { timer_backoff: f64::NAN, ..base() }),
        ("TIMER_TICK", Settings { timer_tick: Duration::ZERO, ..base() }),
        ("MAX_WINDOW", Settings { max_window: 1026, ..base() }),
        ("SEG_SIZE", Settings { seg_size: 255, ..base() }),
        ("MAX_MESSAGE_SIZE", Settings { max_message_size: 1 << 32, ..base() }),
        ("TX_QUEUE_LEN", Settings { tx_queue_len: 7, ..base() }),
        ("PKEY", Settings { pkey: Some(0x8000), ..base() }),
        ("LID_PATH_BITS", Settings { lid_path_bits: vec![], ..base() }),
        ("FAULT_LOSS", Settings { fault_loss: 1.5, ..base() }),
    ] {
        assert!(settings.validate().unwrap_err().to_string().contains(name));
        assert!(settings.overlay(&Sources::new()).is_err());
    }
}

#[test]
fn serde_fills_in_defaults() {
    let settings: Settings = serde_json::from_str(r#"{"link": "udp"}"#).unwrap();
    assert_eq!(settings, with("UCX_UD_LINK=UDP"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, ..Default::default() })]

    #[test]
    fn whatever_is_accepted_reads_back_from_the_report(
        changes in prop::collection::vec(
            (0..SCHEMA.fields.len(), "(0x)?[0-9]{1,5}(k|ms|\\.5|-9|,3)?|inf|auto|n|udp|::1|\\PC{0,6}"),
            0..100,
        ),
    ) {
        let mut settings = Settings::default();
        for (field, value) in changes {
            let before = settings.clone();
            prop_assert!(settings.set(SCHEMA.fields[field].name, &value).is_ok() || settings == before);
        }
        let (_, report) = settings.clone().overlay(&Sources::new()).unwrap();
        let (again, report) = load(Sources::new().contents("ucx.conf", report.to_string()));
        prop_assert_eq!((again, report.warnings), (settings, vec![]));
    }

    #[test]
    fn any_file_is_valid_or_refused_by_line(
        text in "((UCX_UD_(SL|TIMEOUT|X)=)?[]\\[=:#;'\"\\\\ \r0-9a\u{e9}\u{feff}]{0,6}\n){0,4}",
    ) {
        match Settings::default().overlay(&Sources::new().contents("ucx.conf", text)) {
            Ok((settings, _)) => prop_assert!(settings.validate().is_ok()),
            Err(error) => prop_assert!(error.to_string().contains("ucx.conf, line ")),
        }
    }
}

/// The part of the manual that follows from the declarations.
fn reference() -> String {
    let (_, report) = load(Sources::new());
    let mut text = String::new();
    for (title, level) in [
        ("Choice of device", GLOBAL),
        ("Protocol, limits and UDP", UD),
        ("Queues and paths", IB),
        ("Endpoints", GENERIC),
        ("Device", DEVICE),
    ] {
        let prefixes: Vec<_> =
            level.prefixes.iter().map(|prefix| format!("`UCX_{prefix}`")).collect();
        writeln!(text, "\n## {title}\n\nPrefixes: {}.\n", prefixes.join(", ")).unwrap();
        text += "| Variable | Default | Meaning | Allowed |\n|---|---|---|---|\n";
        for (_, entry) in
            SCHEMA.fields.iter().zip(&report.entries).filter(|(field, _)| field.level == level)
        {
            let ucs_config::Entry { name, default, meaning, allowed, .. } = entry;
            writeln!(text, "| `{name}` | `{default}` | {meaning} | {allowed} |").unwrap();
        }
    }
    let inert = SCHEMA.inert.join("`, `");
    text + &format!(
        "\n## UCX settings without effect\n\nThese are accepted silently, with any value: `{inert}`.\n"
    )
}

#[test]
fn the_manual_matches_the_declarations() {
    const MARK: &str =
        "<!-- The rest is generated: UPDATE_DOCS=1 cargo test -p uct-ib-ud --lib settings -->\n";
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md");
    let page = fs::read_to_string(path).unwrap();
    let expected = format!("{}{MARK}{}", page.split_once(MARK).unwrap().0, reference());
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, &expected).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == expected, "docs/settings.md is stale; see {MARK}");
}
