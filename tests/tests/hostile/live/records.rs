//! The records of a forged data packet.

use uct_ib_ud::RemoteKey;

use super::forge::put;
use super::script::Script;
use super::{MTU, USUAL_GET};

/// Appends up to three records. The last may be repeated until the datagram is full.
pub fn write(script: &mut Script<'_>, datagram: &mut Vec<u8>, keys: &[RemoteKey]) {
    let (shape, mut last) = (script.below(16), datagram.len());
    for _ in 0..[1, 1, 1, 2, 2, 3, 1, 0][shape % 8] {
        last = datagram.len().next_multiple_of(8);
        datagram.resize(last, 0);
        record(script, datagram, keys);
    }
    let len = datagram.len() - last;
    while shape >= 13 && len > 0 && datagram.len().next_multiple_of(8) + len <= MTU {
        datagram.resize(datagram.len().next_multiple_of(8), 0);
        datagram.extend_from_within(last..last + len);
    }
    datagram.truncate(MTU);
}

fn record(script: &mut Script<'_>, datagram: &mut Vec<u8>, keys: &[RemoteKey]) {
    let (kind, arg) = (script.below(14) as u64, script.below(8) as u64);
    let mut parameters = Vec::new();
    if (3..=5).contains(&kind) {
        put(&mut parameters, &[(script.near(0), 8)]);
        parameters.splice(..0, script.pick(keys).to_bytes().into_iter().skip(1));
    }
    match kind {
        // Only three atomics have a second operand.
        5 => put(&mut parameters, &[(script.near(1), 8)]),
        // A reply's value, a request's service or a refusal's reason.
        7 | 9 | 11 => put(&mut parameters, &[(script.near(1), 8)]),
        _ => {}
    }
    let room = MTU.saturating_sub(datagram.len() + 8 + parameters.len());
    let whole = match kind {
        4..=7 | 12 => 0,
        8 if arg > 0 => USUAL_GET,
        _ => script.len(),
    };
    // A short start leaves room for the record that follows it.
    let mut len = whole.min(if kind == 8 && arg > 3 { 8 } else { room });
    let word = match kind {
        0 => script.near(1),
        4 => {
            let len = script.len();
            script.near(len as u64)
        }
        5 => {
            let code = script.below(16) as u64;
            if matches!(code, 4 | 12 | 13) {
                put(&mut parameters, &[(script.near(1), 8)]);
            }
            code | script.pick(&[8, 4, 8, 4, 2]) << 8
        }
        _ => script.near(whole as u64),
    };
    put(datagram, &[(kind, 1), (arg, 1), (len as u64, 2), (word, 4)]);
    datagram.extend(parameters);
    if kind == 0 {
        len = len.saturating_mul(word as usize).min(room);
    }
    datagram.resize(datagram.len() + len, 0xf0);
}
