//! A figure against message size, on logarithmic axes, as SVG.

use std::fmt;

use plotters::prelude::*;

use super::Curve;
use crate::bench::timing::Sample;
use crate::output;

/// Okabe and Ito's, which the colour-blind can tell apart.
const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];

/// Nothing if no figure is above zero, as a barrier's bandwidth is not.
pub(super) fn draw(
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
    let mut draw = || -> Result<(), Box<dyn std::error::Error>> {
        let area = SVGBackend::with_string(&mut svg, (560, 380)).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .caption(title, ("sans-serif", 20))
            .margin(12)
            .x_label_area_size(44)
            .y_label_area_size(64)
            .build_cartesian_2d(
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
            .y_label_formatter(&|value| ((value * 1e6).round() / 1e6).to_string())
            .draw()?;
        for ((name, samples), colour) in curves.iter().zip(COLOURS) {
            let line = LineSeries::new(points(samples), colour.filled().stroke_width(2)).point_size(2);
            let key = move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2));
            chart.draw_series(line)?.label(name).legend(key);
        }
        let mut legend = chart.configure_series_labels();
        legend
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(("sans-serif", 15))
            .background_style(WHITE.mix(0.8))
            .draw()?;
        Ok(area.present()?)
    };
    draw().map_err(|_| fmt::Error)?;
    Ok(svg)
}
