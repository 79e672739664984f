//! How UCX's variables map onto the fields.

use ucs_config::{Alias, Level, Schema};

use super::fields::{FIELDS, Settings};

// Inherited settings are reported as `UCX_UD_`, so that a saved report leaves UCX's other
// transports alone.
pub(super) const GLOBAL: Level = Level { prefixes: &[""], usual: "" };
pub(super) const GENERIC: Level =
    Level { prefixes: &["", "IB_", "UD_", "UD_VERBS_"], usual: "UD_" };
pub(super) const IB: Level = Level { prefixes: &["IB_", "UD_", "UD_VERBS_"], usual: "UD_" };
pub(super) const UD: Level = Level { prefixes: &["UD_", "UD_VERBS_"], usual: "UD_" };
pub(super) const DEVICE: Level = Level { prefixes: &["IB_"], usual: "IB_" };

pub(super) const SCHEMA: Schema<Settings> = Schema {
    fields: FIELDS,
    aliases: ALIASES,
    own: UD.prefixes,
    foreign: &["UD_MLX5_"],
    inert: INERT,
};

const ALIASES: &[Alias] = &[
    Alias { name: "SLOW_TIMER_TICK", field: "timer_tick", words: &[] },
    Alias { name: "SLOW_TIMER_TICK", field: "async_timer_tick", words: &[] },
    Alias { name: "SLOW_TIMER_BACKOFF", field: "timer_backoff", words: &[] },
    Alias {
        name: "ADDR_TYPE",
        field: "is_global",
        words: &[
            ("auto", None),
            ("ib_local", None),
            ("ib_site_local", Some("y")),
            ("ib_global", Some("y")),
            ("eth", None),
        ],
    },
];

/// What UCX reads for its UD transports, and this library does not.
const INERT: &[&str] = &[
    "ALLOC",
    "AR_ENABLE",
    "ASYNC_EVENTS",
    "COMPACT_AV",
    "COUNTER_SET_ID",
    "CQE_ZIPPING_ENABLE",
    "DM_COUNT",
    "DM_SIZE",
    "FAILURE",
    "FLID_ROUTE",
    "FORK_INIT",
    "MAX_BCOPY",
    "MAX_SHORT",
    "MMIO_MODE",
    "PATH_MTU",
    "REVERSE_SL",
    "ROCE_LOCAL_SUBNET",
    "ROCE_REACHABILITY_MODE",
    "ROCE_SUBNETS",
    "ROCE_SUBNET_PREFIX_LEN",
    "RX_CQE_ZIP_ENABLE",
    "RX_GROW_FACTOR",
    "RX_INLINE",
    "RX_MAX_CHUNK_SIZE",
    "SEND_OVERHEAD",
    "SUBNET_PREFIX",
    "TX_CQE_ZIP_ENABLE",
    "TX_GROW_FACTOR",
    "TX_INLINE_RESP",
    "TX_MAX_BATCH",
    "TX_MAX_CHUNK_SIZE",
    "TX_MAX_POLL",
];
