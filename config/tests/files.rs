//! `ucx.conf` as people write it.

use std::fs;

use ucs_config::units::Count;
use ucs_config::{Level, Schema, Sources, Warning};

const PLAIN: Level = Level { prefixes: &[""], usual: "" };

ucs_config::settings! {
    struct Toy {
        /// A number.
        depth: u32 = 1 => PLAIN, Count(1..=9);
    }
}

const SCHEMA: Schema<Toy> =
    Schema { fields: Toy::FIELDS, aliases: &[], own: &[], foreign: &[], inert: &[] };

fn load(sources: Sources) -> Result<(u32, Vec<Warning>), String> {
    let (toy, report) =
        SCHEMA.overlay(Toy::default(), &sources).map_err(|error| error.to_string())?;
    Ok((toy.depth, report.warnings))
}

fn read(contents: &[u8]) -> Result<(u32, Vec<Warning>), String> {
    load(Sources::new().contents("ucx.conf", contents))
}

#[test]
fn untidy_files_mean_the_same() {
    let files: [&[u8]; _] = [
        b"\xef\xbb\xbf# saved on Windows\r\nUCX_DEPTH=7\r\n",
        b"# old line ends\rUCX_DEPTH=7\r",
        b" \tUCX_DEPTH = 7\xc2\xa0\n\n",
        b"UCX_DEPTH=\"7\" # why",
        b"UCX_DEPTH='7'\t; why",
        b"[site] ; ours\nucx_depth: 7",
        b"export UCX_DEPTH=7",
        b"# caf\xe9\nUCX_DEPTH=7",
        b"UCX_DEPTH=3\nUCX_DEPTH=7",
        b"UCX_OTHER=\"it's ; odd\\\nUCX_DEPTH=7",
        b"[AMD]\nCPU vendor=AMD\nUCX_OTHER=1\n[all]\nUCX_DEPTH=7",
    ];
    for file in files {
        assert_eq!(read(file), Ok((7, vec![])), "{}", file.escape_ascii());
    }
}

#[test]
fn errors_name_the_line() {
    for line in [
        "UCX_DEPTH 7",
        "UCX_DEPTH",
        "=7",
        "[site",
        "[site] UCX_DEPTH=7",
        "set UCX_DEPTH=7",
        "UCX_DEPTH=\"7",
        "UCX_DEPTH=",
    ] {
        let error = read(format!("# first\r\n{line}\r\nUCX_OTHER=1").as_bytes()).unwrap_err();
        assert!(error.contains("ucx.conf, line 2"), "{error}");
    }
}

#[test]
fn utf16_is_refused_with_the_remedy() {
    let bytes: Vec<_> = "\u{feff}UCX_DEPTH=7".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let error = read(&bytes).unwrap_err();
    assert!(error.starts_with("ucx.conf, line 1") && error.ends_with("as UTF-8"), "{error}");
}

#[test]
fn lines_without_effect_are_reported() {
    let (depth, warnings) = read(b"[Grace]\nCPU model=Grace\nUCX_DEPTH=7").unwrap();
    assert!(matches!((depth, &*warnings), (1, [Warning::Conditional { .. }])));
    let (depth, warnings) = read(b"DEPTH=7").unwrap();
    assert!(
        matches!((depth, &*warnings), (1, [Warning::Unknown { nearest, .. }]) if nearest == "UCX_DEPTH")
    );
}

#[test]
fn files_on_disk_are_read_or_named_with_the_cause() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("ucx.conf");
    let from_disk = || load(Sources::new().file(&path));
    assert!(from_disk().unwrap_err().starts_with(&format!("cannot read {}", path.display())));

    fs::write(&path, "UCX_DEPTH=7").unwrap();
    assert_eq!(from_disk(), Ok((7, vec![])));

    fs::File::create(&path).unwrap().set_len(1 << 30).unwrap();
    assert!(from_disk().unwrap_err().ends_with("larger than 1 MiB"));
    assert!(load(Sources::new().file(directory.path())).unwrap_err().ends_with("regular file"));
}
