//! A loop whose inputs are copied to shared memory some steps before they are used.

use super::builder::{Builder, Carried};
use crate::DType;
use crate::ir::{Id, IntOp, Interval, Type};
use crate::kernel::{Place, Statement};
use crate::target::Target;

/// Starts a step's copies, given the stage of shared memory that they go to, and the step.
pub type Fill<'f> = &'f dyn Fn(&mut Builder, Id, Id);

pub struct Pipeline {
    /// The steps, as a range.
    pub steps: [Id; 2],
    /// How many steps shared memory holds, and how many of those are being filled at a time.
    pub stages: i64,
    pub ahead: i64,
    /// Whether copies are asynchronous, and whether the instructions that read them are.
    pub awaits: bool,
    pub publishes: bool,
    /// Whether each step starts its copies before all else. The first steps' copies are then started
    /// by the loop too, and not by a second copy of their code, which would take as long to compile.
    pub fills_first: bool,
}

impl Pipeline {
    /// Carries sums through the steps. `consume` is given a stage and the step in it. Unless
    /// the pipeline fills first, it must call its last argument once, to fill the stage that is free.
    pub fn run(
        &self,
        b: &mut Builder,
        fill: Fill,
        initial: &[Id],
        consume: impl FnOnce(&mut Builder, [Id; 2], Vec<Id>, &dyn Fn(&mut Builder)) -> Vec<Id>,
    ) -> Vec<Id> {
        let [first, end] = self.steps;
        let end = b.g.with_constant(IntOp::Max, end, 0);
        let start = |b: &mut Builder, stage: Id, step: Id| {
            b.within(step, end, |b, step| {
                b.walks(step);
                fill(b, stage, step);
            });
            if self.awaits {
                b.push(Statement::CommitCopies);
            }
        };
        // By how many turns the loop starts before the first step.
        let early = if self.fills_first { self.ahead } else { 0 };
        if !self.fills_first {
            let ahead = b.g.int(self.ahead);
            b.each(ahead, 1, |b, stage| {
                let step = b.g.add(first, stage);
                start(b, stage, step);
            });
        }

        let range = Interval::new(0, self.stages - 1);
        let stages =
            [(self.stages - early) % self.stages, self.ahead - early].map(|stage| Carried {
                initial: b.g.int(stage),
                range,
            });
        let sum = |b: &Builder, id: Id| match b.g.ty(id) {
            Type::Int => Carried::of(DType::I32, id),
            _ => Carried::real(id),
        };
        let carried = initial.iter().map(|&id| sum(b, id));
        let carried: Vec<Carried> = stages.into_iter().chain(carried).collect();
        let count = b.g.linear(&[(end, 1), (first, -1)], early);
        let results = b.fold(count, 1, &carried, |b, index, state| {
            b.walks(index);
            if self.awaits {
                let pending = self.ahead - 1;
                b.push(Statement::AwaitCopies { pending });
            }
            if self.publishes {
                b.push(Statement::Publish);
            }
            b.push(Statement::Barrier);
            let [reading, writing] = [state[0], state[1]];
            let step = b.g.linear(&[(first, 1), (index, 1)], self.ahead - early);
            let own = b.g.offset(step, -self.ahead);
            let refill = |b: &mut Builder| start(b, writing, step);
            let sums = if self.fills_first {
                refill(b);
                let (has_begun, once) = (b.g.at_least(index, early), b.g.int(1));
                let times = b.g.guarded(has_begun, once);
                let sums = Vec::from_iter(state[2..].iter().map(|&id| sum(b, id)));
                b.fold(times, 1, &sums, |b, _, sums| {
                    consume(b, [reading, own], sums, &|_| ())
                })
            } else {
                consume(b, [reading, own], state[2..].to_vec(), &refill)
            };
            let stages = [reading, writing].map(|stage| {
                let (is_last, next) = (b.g.equals(stage, self.stages - 1), b.g.offset(stage, 1));
                let first = b.g.int(0);
                b.g.select(is_last, first, next)
            });
            [&stages[..], &sums].concat()
        });
        results[2..].to_vec()
    }
}

/// Copies through registers where the target has no other way.
pub fn copy(b: &mut Builder, [from, to]: [Place; 2], len: i64, reused: bool, target: Target) {
    if target.copies_asynchronously() {
        return b.push(Statement::Copy {
            to,
            from,
            len,
            reused,
        });
    }
    let values = b.values(b.array(to.space).dtype, len);
    b.push(Statement::Read(
        from,
        values.iter().copied().map(Some).collect(),
    ));
    b.push(Statement::Write(to, values));
}
