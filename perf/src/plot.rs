//! SVG plots.

use std::error::Error;
use std::path::Path;

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::report::round;

const FONT: &str = "sans-serif";
/// Told apart with any colour vision. The first is ours.
const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(120, 120, 120),
];

/// A title, and a figure for each label.
pub type Group = (String, Vec<(String, f64)>);

/// One panel of bars for each group, each to its own scale. The first bar of each is ours.
pub fn bars(path: &Path, title: &str, groups: &[Group]) -> Result<(), Box<dyn Error>> {
    const ROW: i32 = 18;
    let rows: usize = groups.iter().map(|group| group.1.len() + 2).sum();
    let area = SVGBackend::new(path, (760, 44 + (rows as u32) * ROW as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    let style = |size, side| TextStyle::from((FONT, size)).pos(Pos::new(side, VPos::Center));
    area.draw_text(title, &style(19, HPos::Left), (12, 20))?;
    let mut y = 54;
    for (name, figures) in groups {
        area.draw_text(name, &style(16, HPos::Left), (12, y))?;
        let longest = figures.iter().map(|figure| figure.1).fold(0.0, f64::max);
        for (at, (label, figure)) in figures.iter().enumerate() {
            y += ROW;
            let end = 250 + (figure / longest * 440.0) as i32;
            area.draw_text(label, &style(14, HPos::Right), (242, y))?;
            area.draw(&Rectangle::new(
                [(250, y - 7), (end, y + 7)],
                COLOURS[if at == 0 { 0 } else { 4 }].filled(),
            ))?;
            area.draw_text(&round(*figure), &style(14, HPos::Left), (end + 6, y))?;
        }
        y += 2 * ROW;
    }
    Ok(area.present()?)
}

/// One line for each column of a table whose rows are for the values `xs`, on two logarithmic axes.
pub fn lines(
    path: &Path,
    (x_name, y_name): (&str, &str),
    xs: &[f64],
    columns: &[&str],
    rows: &[(String, Vec<f64>)],
) -> Result<(), Box<dyn Error>> {
    let area = SVGBackend::new(path, (760, 400)).into_drawing_area();
    area.fill(&WHITE)?;
    let highest = rows
        .iter()
        .flat_map(|row| row.1.iter().copied())
        .fold(1.0, f64::max);
    let mut chart = ChartBuilder::on(&area)
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(60)
        .build_cartesian_2d(
            (xs[0] / 1.2..xs[xs.len() - 1] * 1.2).log_scale(),
            (1.0..highest * 8.0).log_scale(),
        )?;
    let label = |figure: &f64| round(*figure);
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style((FONT, 15))
        .x_desc(x_name)
        .y_desc(y_name)
        .x_label_formatter(&label)
        .y_label_formatter(&label)
        .draw()?;
    for (at, (name, colour)) in columns.iter().zip(COLOURS).enumerate() {
        let points = xs.iter().zip(rows).map(|(&x, row)| (x, row.1[at]));
        let line = chart
            .draw_series(LineSeries::new(points, colour.filled().stroke_width(2)).point_size(3))?;
        line.label(*name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2)));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font((FONT, 15))
        .background_style(WHITE)
        .draw()?;
    Ok(area.present()?)
}
