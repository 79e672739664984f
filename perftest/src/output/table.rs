//! `ucx_perftest`'s table and CSV, with further columns on the right if they are wanted.

use super::row::Row;
use crate::error::printable;

const TOP: &str = "+--------------+--------------+------------------------------+---------------------+-----------------------+";
const RULE: &str = "+--------------+--------------+----------+---------+---------+----------+----------+-----------+-----------+";
const EXTRA_TOP: &str = "-------------------+-------------------+";
const EXTRA_RULE: &str = "---------+---------+---------+---------+";
/// Of each cell, with the space before it.
const WIDTHS: [usize; 12] = [14, 11, 10, 10, 12, 11, 12, 12, 10, 10, 10, 10];

pub struct Table {
    pub is_csv: bool,
    pub has_extras: bool,
    pub has_thousands: bool,
    pub percentile: f64,
    /// The title of the CSV column that names the tests, if they have names.
    pub name_column: Option<String>,
}

impl Table {
    /// `first` is the title of the first column, and `time` that of the times.
    pub fn header(&self, first: &str, time: &str) -> String {
        let rank = self.percentile;
        let extra = |text| if self.has_extras { text } else { "" };
        if self.is_csv {
            let name = self.name_column.as_deref().map(csv_text).unwrap_or_default();
            return format!(
                "{name}iterations,{rank:.1}_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,\
                 avg_mr,overall_mr{}",
                extra(",p99_lat,p99.9_lat,resends,drops")
            );
        }
        let time = format!("{time} (usec)");
        let groups = format!(
            "|              |              |{time:^30}|   bandwidth (MB/s)  |  message rate (msg/s) |"
        );
        let columns = format!(
            "|{first:^14}| # iterations |{rank:5.1}%ile | average | overall |  average |  overall |  \
             average  |  overall  |"
        );
        let lines = [
            (TOP, EXTRA_TOP),
            (&groups, "    tail (usec)    |     datagrams     |"),
            (RULE, EXTRA_RULE),
            (&columns, "  99%ile |99.9%ile | resends |  drops  |"),
            (RULE, EXTRA_RULE),
        ];
        lines.map(|(line, more)| format!("{line}{}", extra(more))).join("\n")
    }

    /// The rule that names a test whose rows are labelled with their stage.
    pub fn divider(&self, name: &str) -> String {
        let (name, more) = (printable(name), if self.has_extras { EXTRA_RULE } else { "" });
        format!("+{name}{}{more}", RULE.get(name.chars().count() + 1..).unwrap_or("+"))
    }

    pub fn row(&self, label: &str, row: &Row) -> String {
        let cells = self.cells(row);
        if self.is_csv {
            let name = self.name_column.as_ref().map(|_| csv_text(label)).unwrap_or_default();
            return name + &cells.join(",");
        }
        let padded =
            cells.iter().zip(WIDTHS).map(|(cell, width)| format!(" {cell:>0$}", width - 1));
        format!("{:14}{}", printable(label), padded.collect::<String>()).trim_end().to_owned()
    }

    fn cells(&self, row: &Row) -> Vec<String> {
        let Row { percentiles: [chosen, p99, p999], recent, overall, .. } = *row;
        let time = |microseconds: f64| format!("{microseconds:.3}");
        let mut cells = vec![self.whole(row.iterations)];
        cells.extend([chosen, recent.latency_us, overall.latency_us].map(time));
        cells.extend([recent, overall].map(|speed| format!("{:.2}", speed.bandwidth_mib_s)));
        cells.extend([recent, overall].map(|speed| self.whole(speed.message_rate.round() as u64)));
        if self.has_extras {
            cells.extend([p99, p999].map(time));
            let counts = row.resends_and_drops.map(|counts| counts.map(|count| self.whole(count)));
            cells.extend(counts.unwrap_or_default());
        }
        cells
    }

    fn whole(&self, number: u64) -> String {
        if self.has_thousands && !self.is_csv {
            indicatif::HumanCount(number).to_string()
        } else {
            number.to_string()
        }
    }
}

/// A cell and its comma. A spreadsheet takes it as text, never as a formula or several cells.
fn csv_text(text: &str) -> String {
    let guard = if text.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    let text = format!("{guard}{}", printable(text));
    if text.contains([',', ';', '"']) {
        format!("\"{}\",", text.replace('"', "\"\""))
    } else {
        text + ","
    }
}
