//! Samples, and the tables and JSON that they end up in.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use serde_json::{Map, Value, json};
use snapblk_tests::host::{list, text};

/// Comes before the JSON that a nested run hands out.
pub const RESULTS: &str = "results: ";

/// How many rounds [`compare`] takes.
pub const PAIRS: usize = 10;

/// Measurements of one thing.
#[derive(Clone, Debug, Default)]
pub struct Samples(pub Vec<f64>);

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        Self(values.into_iter().collect())
    }
}

impl Samples {
    /// The least sample that this share of them does not exceed.
    pub fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[((share * sorted.len() as f64).ceil() as usize).max(1) - 1]
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// From the least to the greatest, in percent of the median.
    pub fn spread(&self) -> f64 {
        (self.quantile(1.0) - self.quantile(0.0)) / self.median() * 100.0
    }
}

/// Measures several things in turns, so that a noisy minute hits them all alike.
pub fn in_turns<const N: usize>(
    rounds: usize,
    mut measure: impl FnMut(usize) -> [f64; N],
) -> [Samples; N] {
    let rounds: Vec<[f64; N]> = (0..rounds).map(&mut measure).collect();
    std::array::from_fn(|at| rounds.iter().map(|round| round[at]).collect())
}

/// Measures a subject, a baseline, and the baseline again, in an order that rotates. `turn` is given the number of
/// the round, and which of the three to measure.
///
/// Returns the medians of the subject, of the baseline, of their ratio, and of the baseline's ratio to itself.
pub fn compare(mut turn: impl FnMut(usize, usize) -> f64) -> Vec<f64> {
    let [subject, baseline, again] = in_turns(PAIRS, |pair| {
        let mut figures = [0.0; 3];
        for which in (0..3).map(|place| (pair + place) % 3) {
            figures[which] = turn(pair, which);
        }
        figures
    });
    let ratio = |of: &Samples| {
        of.0.iter()
            .zip(&baseline.0)
            .map(|(a, b)| a / b)
            .collect::<Samples>()
            .median()
    };
    vec![
        subject.median(),
        baseline.median(),
        ratio(&subject),
        ratio(&again),
    ]
}

/// How long `work` takes, in milliseconds.
pub fn time_ms<T>(work: impl FnOnce() -> T) -> f64 {
    let started = Instant::now();
    let _kept_until_timed = work();
    started.elapsed().as_secs_f64() * 1e3
}

/// One suite's tables. Each is printed as Markdown, and added to the suite's JSON file.
pub struct Report {
    file: PathBuf,
    tables: Vec<Value>,
}

impl Report {
    pub fn new(folder: &Path, suite: &str) -> Self {
        fs::create_dir_all(folder).expect("the output folder can be made");
        Self {
            file: folder.join(format!("{suite}.json")),
            tables: Vec::new(),
        }
    }

    /// Where a plot goes.
    pub fn plot_path(&self, name: &str) -> PathBuf {
        self.file.with_file_name(format!("{name}.svg"))
    }

    /// Each row has a label, and a figure for each column. One that is not a number is left blank.
    pub fn table(&mut self, title: &str, columns: &[&str], rows: &[(String, Vec<f64>)]) {
        let mut objects = Map::new();
        for (label, figures) in rows {
            let cells = columns.iter().copied().zip(figures.iter().copied());
            objects.insert(label.clone(), cells.collect());
        }
        let table = json!({ "title": title, "rows": objects });
        print!("{}", markdown(&table));
        self.add(table);
    }

    fn add(&mut self, table: Value) {
        self.tables.push(table);
        fs::write(&self.file, format!("{:#}\n", self.json()))
            .expect("the output folder is writable");
    }

    /// All its tables so far.
    pub fn markdown(&self) -> String {
        self.tables.iter().map(markdown).collect()
    }

    pub fn json(&self) -> Value {
        json!({ "tables": self.tables })
    }

    /// Prints the results of a nested run, for the outer one to adopt.
    pub fn hand_out(&self) {
        println!("{RESULTS}{}", self.json());
    }

    /// Adds the tables of another report, as its [`Self::json`] gives them.
    pub fn adopt(&mut self, json: &str) {
        let json: Value = serde_json::from_str(json).expect("it is JSON");
        for table in list(&json["tables"]) {
            self.add(table.clone());
        }
    }

    /// A table of single figures.
    pub fn figures(&mut self, title: &str, figures: &[(&str, f64)]) {
        self.table(
            title,
            &["measured"],
            &figures
                .iter()
                .map(|&(label, figure)| (label.into(), vec![figure]))
                .collect::<Vec<_>>(),
        );
    }
}

fn markdown(table: &Value) -> String {
    let mut lines = format!("\n### {}\n\n", text(&table["title"]));
    let rows = table["rows"].as_object().expect("it has rows");
    for (number, (label, row)) in rows.iter().enumerate() {
        let cells = row.as_object().expect("a row has cells");
        if number == 0 {
            let columns = Vec::from_iter(cells.keys().map(String::as_str));
            lines += &format!(
                "| | {} |\n| --- |{}\n",
                columns.join(" | "),
                " ---: |".repeat(columns.len())
            );
        }
        let figures = cells
            .values()
            .map(|figure| figure.as_f64().map_or_else(String::new, round));
        lines += &format!("| {label} | {} |\n", Vec::from_iter(figures).join(" | "));
    }
    lines
}

/// To about three digits.
pub fn round(figure: f64) -> String {
    match figure.abs() {
        size if !size.is_finite() => String::new(),
        10_000.0.. => format!("{:.0}k", figure / 1e3),
        size if size >= 100.0 || figure.fract() == 0.0 => format!("{figure:.0}"),
        10.0.. => format!("{figure:.1}"),
        _ => format!("{figure:.2}"),
    }
}
