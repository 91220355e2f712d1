//! The page's plots, as SVG.

use std::collections::BTreeMap;
use std::fmt;

use plotters::coord::{CoordTranslate, Shift};
use plotters::prelude::*;

use super::Curve;
use crate::bench::timing::Sample;
use crate::output;
use crate::survey::Survey;
use crate::survey::comparison::{Cause, Finding};
use crate::survey::metric::Kind;

/// Okabe and Ito's, which the colour-blind can tell apart.
const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];

const GREY: RGBColor = RGBColor(150, 160, 172);
const SIZE: (u32, u32) = (560, 380);

type Drawn = Result<(), Box<dyn std::error::Error>>;

/// A figure against message size, on logarithmic axes. There is nothing if no figure is above zero, as a
/// barrier's bandwidth is not.
pub(super) fn over_size(
    title: &str,
    unit: &str,
    curves: &[Curve],
    figure: impl Fn(&Sample) -> f64,
) -> Result<String, fmt::Error> {
    let points = |samples: &[Sample]| -> Vec<(f64, f64)> {
        let point = |sample: &Sample| (sample.bytes.max(1) as f64, figure(sample));
        samples.iter().map(point).filter(|point| point.1 > 0.0).collect()
    };
    let all: Vec<(f64, f64)> = curves.iter().flat_map(|curve| points(&curve.1)).collect();
    let span = |of: fn(&(f64, f64)) -> f64| {
        Some((all.iter().map(of).reduce(f64::min)?, all.iter().map(of).reduce(f64::max)?))
    };
    let Some(((left, right), (low, high))) = span(|point| point.0).zip(span(|point| point.1)) else {
        return Ok(String::new());
    };
    let mut svg = String::new();
    let mut draw = || -> Drawn {
        let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        let mut chart = frame(&area, title).build_cartesian_2d(
            (left / 1.5..right * 1.5).log_scale().base(32.0),
            (low / 1.5..high * 1.5).log_scale(),
        )?;
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .label_style(("sans-serif", 15))
            .x_desc("size")
            .y_desc(unit)
            .x_label_formatter(&|bytes| output::size(bytes.round() as usize))
            .y_label_formatter(&plain)
            .draw()?;
        for ((name, samples), colour) in curves.iter().zip(COLOURS) {
            let line = LineSeries::new(points(samples), colour.filled().stroke_width(2)).point_size(2);
            chart.draw_series(line)?.label(name).legend(key(colour));
        }
        draw_legend(&mut chart, SeriesLabelPosition::UpperLeft)?;
        Ok(area.present()?)
    };
    draw().map_err(|_| fmt::Error)?;
    Ok(svg)
}

fn frame<'a, 'b>(
    area: &'a DrawingArea<SVGBackend<'b>, Shift>,
    title: &str,
) -> ChartBuilder<'a, 'static, SVGBackend<'b>> {
    let mut builder = ChartBuilder::on(area);
    builder.caption(title, ("sans-serif", 20)).margin(12).x_label_area_size(44).y_label_area_size(64);
    builder
}

fn draw_legend<'a>(
    chart: &mut ChartContext<'a, SVGBackend<'a>, impl CoordTranslate>,
    position: SeriesLabelPosition,
) -> Drawn {
    let mut legend = chart.configure_series_labels();
    Ok(legend.position(position).label_font(("sans-serif", 15)).background_style(WHITE.mix(0.8)).draw()?)
}

/// For each kind of rate in a burn-in, a line for each node.
pub(super) fn over_time(survey: &Survey, findings: &[Finding]) -> Result<String, fmt::Error> {
    let mut plots = String::new();
    for (kind, rates) in survey.timeline.by_node() {
        // Those that slowed come first, and then those that were slow all along.
        let mut outliers: Vec<&Finding> = findings.iter().filter(|it| it.kind == Some(kind)).collect();
        outliers.sort_by_key(|finding| finding.cause != Cause::Slowed);
        let all = rates.keys().copied().filter(|_| rates.len() <= COLOURS.len());
        let mut named = Vec::new();
        for node in outliers.iter().map(|finding| finding.node).chain(all) {
            if named.len() < COLOURS.len() && rates.contains_key(&node) && !named.contains(&node) {
                named.push(node);
            }
        }
        let mut svg = String::new();
        draw_rates(&mut svg, survey, kind, &rates, &named).map_err(|_| fmt::Error)?;
        plots += &svg;
    }
    Ok(plots)
}

/// The `named` nodes have a colour each, and the others are grey.
fn draw_rates(
    svg: &mut String,
    survey: &Survey,
    kind: Kind,
    rates: &BTreeMap<usize, Vec<f64>>,
    named: &[usize],
) -> Drawn {
    let seconds = survey.timeline.seconds();
    let end = seconds[seconds.len() - 1];
    let (unit, per_unit) = match end {
        ..300.0 => ("seconds", 1.0),
        ..18_000.0 => ("minutes", 60.0),
        _ => ("hours", 3600.0),
    };
    let highest = rates.values().flatten().copied().fold(f64::MIN_POSITIVE, f64::max);
    let area = SVGBackend::with_string(svg, SIZE).into_drawing_area();
    let title = format!("{} on each node", kind.name());
    let mut chart = frame(&area, &title).build_cartesian_2d(0.0..end / per_unit, 0.0..1.05 * highest)?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 15))
        .x_desc(unit)
        .y_desc(kind.unit())
        .x_label_formatter(&plain)
        .y_label_formatter(&plain)
        .draw()?;
    let points = |node: &usize| seconds.iter().map(|time| time / per_unit).zip(rates[node].iter().copied());
    for node in rates.keys().filter(|node| !named.contains(node)) {
        chart.draw_series(LineSeries::new(points(node), GREY.mix(0.5)))?;
    }
    for (node, colour) in named.iter().zip(COLOURS) {
        let line = LineSeries::new(points(node), colour.stroke_width(2));
        chart.draw_series(line)?.label(&survey.names[*node]).legend(key(colour));
    }
    if !named.is_empty() {
        draw_legend(&mut chart, SeriesLabelPosition::LowerLeft)?;
    }
    Ok(area.present()?)
}

/// A number on an axis, without the noise of its last bits.
fn plain(value: &f64) -> String {
    ((value * 1e6).round() / 1e6).to_string()
}

/// Draws a line's key in the legend.
fn key(colour: RGBColor) -> impl Fn((i32, i32)) -> PathElement<(i32, i32)> {
    move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2))
}
