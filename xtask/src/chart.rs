//! A comparison's ratios against size, with a line for each case.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use crate::compare::Row;

/// Okabe and Ito's, which the colour-blind can tell apart.
const COLOURS: [(u8, u8, u8); 6] =
    [(0, 114, 178), (213, 94, 0), (0, 158, 115), (204, 121, 167), (230, 159, 0), (86, 180, 233)];

pub(crate) fn draw(rows: &[Row], path: &Path) -> Result<()> {
    let area = SVGBackend::new(path, (760, 400)).into_drawing_area();
    area.fill(&WHITE)?;
    let top = rows.iter().map(|row| row.ratio).fold(1.0, f64::max).ceil();
    let mut chart = ChartBuilder::on(&area)
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(56)
        .build_cartesian_2d(0..30, 0.0..top)?;
    let size =
        |&power: &i32| format!("{} {}", 1 << (power % 10), ["B", "KiB", "MiB", "GiB"][power as usize / 10]);
    let mut mesh = chart.configure_mesh();
    mesh.light_line_style(TRANSPARENT).label_style(("sans-serif", 16)).x_label_formatter(&size);
    mesh.x_desc("size").y_desc("peer's time over allfold's").draw()?;
    chart.draw_series(LineSeries::new([(0, 1.0), (30, 1.0)], BLACK))?;
    for (rows, (red, green, blue)) in rows.chunk_by(|a, b| a.case == b.case).zip(COLOURS.into_iter().cycle())
    {
        let style = RGBColor(red, green, blue).filled().stroke_width(2);
        let points = rows.iter().map(|row| (row.bytes.max(1).ilog2() as i32, row.ratio));
        let key = move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style);
        chart.draw_series(LineSeries::new(points, style).point_size(2))?.label(&rows[0].case).legend(key);
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 16))
        .background_style(WHITE)
        .draw()?;
    Ok(area.present()?)
}
