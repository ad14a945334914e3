//! Cuts a stage into tiles, and shares those out as tasks.

use std::ops::Range;

use super::Stage;
use crate::cpu::machine::{Arguments, Machine, Raised, Target};
use crate::cpu::{Failure, share};

/// Lanes of work that are worth handing to another thread.
pub const TASK: f64 = 32768.0;
/// The most threads that each go through all of a scatter's entries, for their own part of its target.
const MOST_SIFTERS: usize = 8;

/// The fewest tiles that have a stretch of the target to themselves.
#[derive(Clone, Copy)]
pub enum Unit {
    Tile,
    /// Those with the same rows.
    Band,
    /// Those in which the outer variables have the same values.
    Group,
}

/// The rows or the columns of a stage.
struct Axis<'a> {
    /// The count of each variable and its stride in the target, the fastest last.
    vars: &'a [[usize; 2]],
    /// No tile has points of two groups.
    groups: usize,
    group: usize,
    /// How much of the axis a tile takes.
    tile: usize,
}

impl<'a> Axis<'a> {
    fn new(vars: &'a [[usize; 2]], outer: usize, tile: usize) -> Self {
        let points = |vars: &[[usize; 2]]| {
            vars.iter()
                .fold(1, |len: usize, var| len.saturating_mul(var[0]))
        };
        let (groups, group) = (points(&vars[..outer]), points(&vars[outer..]));
        Axis {
            vars,
            groups,
            group,
            tile,
        }
    }

    fn points(&self) -> f64 {
        self.groups as f64 * self.group as f64
    }

    fn tiles_in_group(&self) -> usize {
        self.group.div_ceil(self.tile)
    }

    fn tiles(&self) -> usize {
        self.groups.saturating_mul(self.tiles_in_group())
    }

    fn range(&self, tile: usize) -> Range<usize> {
        let (first, within) = (
            tile / self.tiles_in_group() * self.group,
            tile % self.tiles_in_group(),
        );
        first + within * self.tile..first + self.group.min((within + 1) * self.tile)
    }

    /// How far into the target a tile begins.
    fn offset(&self, tile: usize) -> usize {
        let (mut rest, mut offset) = (self.range(tile).start, 0);
        for &[extent, stride] in self.vars.iter().rev() {
            (rest, offset) = (rest / extent, offset + rest % extent * stride);
        }
        offset
    }
}

impl Stage {
    pub fn machine(&self) -> Result<Machine<'_>, Failure> {
        Machine::new(&self.code)
    }

    fn axes<'a>(&self, numbers: &'a [usize]) -> [Axis<'a>; 2] {
        let (rows, columns) = numbers[1..].as_chunks().0.split_at(self.row_vars);
        [
            Axis::new(rows, self.outer_vars, self.tile[0]),
            Axis::new(columns, 0, self.tile[1]),
        ]
    }

    /// Runs the stage on all threads, and gives its first report of a fault.
    pub fn run(&self, arguments: Arguments, target: &mut [u8]) -> Result<Option<i64>, Failure> {
        let numbers = self.numbers.at(arguments.ints);
        let axes = &self.axes(&numbers);
        let len = self.scattered.unwrap_or(target.len());
        let tasks = self.tasks(axes, numbers[0], &mut target[..len]).into_iter();
        let outcome = share::tasks(tasks, usize::MAX, |tasks| {
            let mut machine = self.machine().map_err(Err)?;
            for (tiles, mut target) in tasks {
                if self.scattered.is_some() {
                    target.bytes.fill(0);
                }
                machine.reset();
                self.run_tiles(&mut machine, axes, tiles, arguments, &mut target)
                    .map_err(Ok)?;
            }
            Ok(())
        });
        outcome
            .err()
            .transpose()
            .map(|raised| raised.map(|Raised(report)| report))
    }

    /// Runs of tiles, each with its part of the target, in which the first tile begins at `first`.
    fn tasks<'a>(
        &self,
        [rows, columns]: &[Axis; 2],
        first: usize,
        target: &'a mut [u8],
    ) -> Vec<(Range<usize>, Target<'a>)> {
        let (chunks, threads) = (columns.tiles(), share::threads);
        let unit = match self.unit {
            Unit::Tile => 1,
            Unit::Band => chunks,
            Unit::Group => chunks.saturating_mul(rows.tiles_in_group()),
        };
        let all = rows.tiles().saturating_mul(chunks);
        let (units, zeros) = (all / unit.max(1), self.scattered.unwrap_or(0) / 16);
        let worthwhile =
            ((rows.points() * columns.points() * self.steps + zeros as f64) / TASK) as usize;
        if units < 2 && worthwhile >= 2 && zeros > 0 {
            let parts = worthwhile.min(threads()).min(MOST_SIFTERS);
            let len = (target.len() / self.element_size).div_ceil(parts);
            let parts = (0..)
                .step_by(len)
                .zip(target.chunks_mut(len * self.element_size));
            return parts
                .map(|(origin, bytes)| (0..all, Target { bytes, origin }))
                .collect();
        }
        if units.min(worthwhile) < 2 || threads() < 2 {
            return vec![(
                0..all,
                Target {
                    bytes: target,
                    origin: 0,
                },
            )];
        }
        let per_task = units.div_ceil(worthwhile.min(8 * threads()));
        let (mut tasks, mut rest) = (Vec::new(), target);
        for start in (0..units).step_by(per_task).rev() {
            let tiles = start * unit..units.min(start + per_task) * unit;
            let origin =
                first + rows.offset(tiles.start / chunks) + columns.offset(tiles.start % chunks);
            let (before, bytes) = rest.split_at_mut(origin * self.element_size);
            rest = before;
            let origin = origin as i64;
            tasks.push((tiles, Target { bytes, origin }));
        }
        tasks.reverse();
        tasks
    }

    /// Runs the whole of a map on the calling thread.
    pub fn run_alone(&self, machine: &mut Machine, arguments: Arguments, bytes: &mut [u8]) {
        machine.reset();
        let numbers = self.numbers.at(arguments.ints);
        let axes @ [rows, columns] = &self.axes(&numbers);
        let (tiles, mut target) = (
            0..rows.tiles().saturating_mul(columns.tiles()),
            Target { bytes, origin: 0 },
        );
        let outcome = self.run_tiles(machine, axes, tiles, arguments, &mut target);
        debug_assert!(outcome.is_ok(), "only a check raises");
    }

    /// Runs tiles, which are numbered band by band.
    fn run_tiles(
        &self,
        machine: &mut Machine,
        [rows, columns]: &[Axis; 2],
        tiles: Range<usize>,
        arguments: Arguments,
        target: &mut Target,
    ) -> Result<(), Raised> {
        if tiles.is_empty() {
            return Ok(());
        }
        machine.row_counts.clear();
        machine
            .row_counts
            .extend(rows.vars.iter().map(|var| var[0]));
        machine.group = rows.group;
        let chunks = columns.tiles();
        let bands = tiles.start / chunks..tiles.end.div_ceil(chunks);
        let some_chunks = match bands.len() {
            1 => tiles.start % chunks..tiles.end - bands.start * chunks,
            _ => 0..chunks,
        };
        let mut first = bands.start;
        while first < bands.end {
            let end_of_group = (first + 1).next_multiple_of(rows.tiles_in_group());
            let end = bands.end.min(end_of_group).min(first + self.bands_together);
            for chunk in some_chunks.clone() {
                for band in (first..end).filter(|band| tiles.contains(&(band * chunks + chunk))) {
                    machine.run_tile(rows.range(band), columns.range(chunk), &arguments, target)?;
                }
            }
            first = end;
        }
        Ok(())
    }
}
