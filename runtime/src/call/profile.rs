//! The measured time of each kernel of a call.

use std::time::Instant;

use super::RawCall;
use super::cold::Executor;
use crate::Result;
use crate::cuda::Stopwatch;

const RUNS: usize = 9;

impl RawCall<'_> {
    /// Runs the call, and gives a table of its kernels.
    pub fn profile(&self) -> Result<String> {
        let (device, ready) = (
            self.device(&[])?,
            self.ready_at(&self.addresses_at_rest()?)?,
        );
        let rows: Vec<(&str, Option<f64>)> = match ready.executor() {
            Executor::Cpu { executable, .. } => {
                executable.labels().map(|label| (label, None)).collect()
            }
            Executor::Gpu(plan) => {
                let forecasts = plan.forecasts.iter();
                forecasts
                    .map(|(label, predicted)| (&**label, Some(*predicted)))
                    .collect()
            }
        };
        let writes = self.decl.first_mutable().is_some() && self.probe.is_none();
        let (runs, marks) = (if writes { 1 } else { RUNS }, rows.len() + 1);
        let laps = match &device.stream {
            Some(stream) => {
                let mut stopwatch = Stopwatch::new(stream, runs * marks)?;
                (0..runs).try_for_each(|_| self.run_marked(&mut || stopwatch.mark()).map(drop))?;
                stopwatch.laps()?
            }
            None => {
                let mut times = Vec::with_capacity(runs * marks);
                (0..runs).try_for_each(|_| {
                    self.run_marked(&mut || times.push(Instant::now()))
                        .map(drop)
                })?;
                let laps = times
                    .windows(2)
                    .map(|pair| (pair[1] - pair[0]).as_secs_f64() * 1e6);
                laps.collect()
            }
        };
        let median = |row: usize| {
            let mut times = Vec::from_iter(laps.iter().copied().skip(row).step_by(marks));
            times.sort_by(f64::total_cmp);
            times[times.len() / 2]
        };
        let line = |measured: f64, predicted: Option<f64>, label: &str| {
            let predicted = predicted.map_or("-".into(), |time| format!("{time:.1}"));
            format!("{measured:12.1} {predicted:>13}  {label}\n")
        };
        let method = if writes {
            "one run".into()
        } else {
            format!("the median of {RUNS} runs")
        };
        let mut text = format!(
            "{} on {device}, {method}:\n measured µs  predicted µs  computes\n",
            self.decl.name()
        );
        for (row, &(label, predicted)) in rows.iter().enumerate() {
            text += &line(median(row), predicted, label);
        }
        let predicted = rows.iter().map(|row| row.1).sum();
        Ok(text + &line((0..rows.len()).map(median).sum(), predicted, "in all"))
    }
}
