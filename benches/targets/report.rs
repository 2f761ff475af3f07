//! The table, in Markdown.

use std::time::Duration;

use crate::floors::Floors;

pub struct Times(Vec<Duration>);

impl FromIterator<Duration> for Times {
    fn from_iter<I: IntoIterator<Item = Duration>>(times: I) -> Self {
        let mut times: Vec<_> = times.into_iter().collect();
        times.sort();
        Self(times)
    }
}

impl Times {
    /// Times `count` runs of `step`, each given its number.
    pub async fn of(count: usize, mut step: impl AsyncFnMut(usize)) -> Self {
        let mut times = Vec::new();
        for number in 0..count {
            let started = std::time::Instant::now();
            step(number).await;
            times.push(started.elapsed());
        }
        times.into_iter().collect()
    }

    /// In milliseconds.
    pub fn p50(&self) -> f64 {
        self.0[self.0.len() / 2].as_secs_f64() * 1e3
    }

    pub fn p99(&self) -> f64 {
        self.0[self.0.len() * 99 / 100].as_secs_f64() * 1e3
    }
}

/// A limit, and the formula by which it follows from a floor, if it does.
pub enum Target<'a> {
    AtMost(f64, &'a str),
    AtLeast(f64, &'a str),
}

pub fn header(floors: Floors) {
    println!("Floors: S = {} ms, C = {} commits/s\n", short(floors.sync), short(floors.commits));
    println!("| Measure | Result | Target | Met |\n|---|---|---|---|");
}

pub fn row(measure: &str, value: f64, unit: &str, target: Target) {
    let (sign, limit, formula, gap) = match target {
        Target::AtMost(limit, formula) => ("≤", limit, formula, value / limit),
        Target::AtLeast(limit, formula) => ("≥", limit, formula, limit / value),
    };
    let formula = if formula.is_empty() { String::new() } else { format!(" ({formula})") };
    let met = if gap <= 1.0 { "yes".to_owned() } else { format!("no, by {gap:.2}×") };
    println!("| {measure} | {} {unit} | {sign} {}{formula} | {met} |", short(value), short(limit));
}

/// A figure with no target.
pub fn note(measure: &str, result: &str) {
    println!("| {measure} | {result} | | |");
}

pub fn short(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|limit| value < **limit).count();
    format!("{value:.decimals$}")
}
