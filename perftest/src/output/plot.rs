//! The results as one SVG picture of three charts.

use std::error::Error;
use std::ops::Range;

use plotters::coord::Shift;
use plotters::prelude::*;

use super::row::{Speed, microseconds};
use crate::bench::Outcome;
use crate::error::printable;
use crate::test::Test;
use crate::units::size_label;

/// Okabe and Ito's, which the colour-blind can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];
const CHART_WIDTH: u32 = 860;
const FONT: &str = "sans-serif";
/// The distribution is drawn up to the 99.99th percentile.
const NINES: usize = 4;
const STEPS_PER_NINE: usize = 25;

type Drawn = Result<(), Box<dyn Error>>;
type Results = [(Test, Outcome)];

struct Curve {
    name: String,
    points: Vec<(f64, f64)>,
}

/// A chart with a logarithmic y axis, and an x axis whose whole numbers are labelled.
struct Chart {
    title: &'static str,
    x_title: &'static str,
    y_title: &'static str,
    x_label: fn(&f64) -> String,
    has_dots: bool,
    curves: Vec<Curve>,
}

pub fn svg(results: &Results) -> Result<String, Box<dyn Error>> {
    let by_size = |title, y_title, value| Chart {
        title,
        x_title: "message size (bytes)",
        y_title,
        x_label: |&log| size_label(log.exp2().round() as usize),
        has_dots: true,
        curves: against_size(results, value),
    };
    let charts = [
        by_size("Mean latency, or time per message", "microseconds", |speed| speed.latency_us),
        by_size("Bandwidth", "MiB/s", |speed| speed.bandwidth_mib_s),
        Chart {
            title: "Distribution",
            x_title: "percentile",
            y_title: "microseconds",
            x_label: |&nines| format!("{}%", (1e4 - 10f64.powf(4.0 - nines)).round() / 100.0),
            has_dots: false,
            curves: distributions(results),
        },
    ];
    let mut svg = String::new();
    {
        let root = SVGBackend::with_string(&mut svg, (CHART_WIDTH + 180, 1140)).into_drawing_area();
        root.fill(&WHITE)?;
        let device = results.first().map_or("", |(_, outcome)| &outcome.capabilities.device);
        let body = root.titled(&format!("ud_perftest on {}", text(device)), (FONT, 26))?;
        for (chart, area) in charts.iter().zip(body.split_evenly((3, 1))) {
            chart.draw(&area)?;
        }
        root.present()?;
    }
    Ok(svg)
}

/// `plotters` escapes markup; this leaves out the characters that XML forbids.
fn text(text: &str) -> String {
    printable(text).replace(['\u{fffe}', '\u{ffff}'], "")
}

/// One curve for each name, over the binary logarithm of the size.
fn against_size(results: &Results, value: fn(Speed) -> f64) -> Vec<Curve> {
    let mut curves = Vec::<Curve>::new();
    for (test, outcome) in results {
        let point = ((test.size as f64).log2(), value(Speed::new(test, outcome.tally)));
        match curves.iter_mut().find(|curve| curve.name == test.series()) {
            _ if !point.1.is_normal() => {}
            Some(curve) => curve.points.push(point),
            None => curves.push(Curve { name: test.series(), points: vec![point] }),
        }
    }
    curves.iter_mut().for_each(|curve| curve.points.sort_by(|a, b| a.0.total_cmp(&b.0)));
    curves
}

/// Times over the nines of their percentile, for a spread of the latency tests, or else of all.
fn distributions(results: &Results) -> Vec<Curve> {
    let has_latency = results.iter().any(|(test, _)| test.pattern.is_latency());
    let all: Vec<_> =
        results.iter().filter(|(test, _)| test.pattern.is_latency() == has_latency).collect();
    let count = all.len().min(COLOURS.len());
    let spread = (0..count).map(|nth| all[nth * (all.len() - 1) / (count - 1).max(1)]);
    let curve = |(test, outcome): &(Test, Outcome)| {
        let times = &outcome.distribution;
        let points = (0..=NINES * STEPS_PER_NINE)
            .map(|step| step as f64 / STEPS_PER_NINE as f64)
            // Further out there are no samples.
            .take_while(|&nines| nines <= times.count().log10())
            .map(|nines| {
                (nines, times.percentile(100.0 - 10f64.powf(2.0 - nines)) * microseconds(test))
            })
            .filter(|point| point.1.is_normal());
        Curve { name: test.label(), points: points.collect() }
    };
    spread.map(curve).collect()
}

impl Chart {
    fn span(&self, coordinate: fn(&(f64, f64)) -> f64) -> Range<f64> {
        let values = || self.curves.iter().flat_map(|curve| &curve.points).map(coordinate);
        values().reduce(f64::min).unwrap_or(1.0)..values().reduce(f64::max).unwrap_or(1.0)
    }

    fn draw(&self, area: &DrawingArea<SVGBackend<'_>, Shift>) -> Drawn {
        let (x, y) = (self.span(|point| point.0), self.span(|point| point.1.log10()));
        let x = x.start.floor()..x.end.ceil().max(x.start.floor() + 1.0);
        let y = 10f64.powf(y.start.floor())..10f64.powf(y.end.floor() + 1.0);
        let (area, legend) = area.split_horizontally(CHART_WIDTH);
        let mut chart = ChartBuilder::on(&area)
            .caption(self.title, (FONT, 20))
            .margin(12)
            .margin_right(36)
            .x_label_area_size(48)
            .y_label_area_size(84)
            .build_cartesian_2d(x.clone(), y.log_scale())?;
        chart
            .configure_mesh()
            .x_desc(self.x_title)
            .y_desc(self.y_title)
            .x_labels((x.end - x.start) as usize + 1)
            .x_label_formatter(&self.x_label)
            .y_label_formatter(&|value| format!("{}", *value as f32))
            .x_max_light_lines(0)
            .light_line_style(BLACK.mix(0.04))
            .bold_line_style(BLACK.mix(0.14))
            .label_style((FONT, 15))
            .draw()?;
        let colours = COLOURS.into_iter().cycle();
        for ((curve, colour), row) in self.curves.iter().zip(colours).zip(0..) {
            let (style, y) = (colour.filled().stroke_width(2), 56 + 22 * row);
            let line = LineSeries::new(curve.points.iter().copied(), style);
            chart.draw_series(line.point_size(if self.has_dots { 3 } else { 0 }))?;
            legend.draw(&PathElement::new([(0, y), (20, y)], style))?;
            legend.draw(&Text::new(text(&curve.name), (28, y - 6), (FONT, 15)))?;
        }
        Ok(())
    }
}
