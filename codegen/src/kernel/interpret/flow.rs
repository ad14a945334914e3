//! Control flow. A crew keeps its place on a stack, so that it can wait while others run.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::block::Block;
use super::signals::Knowledge;
use crate::ir::{Id, Var};
use crate::kernel::{Accumulator, Statement};

/// Threads of one block that run in lockstep: all of them, or those of one role.
#[derive(Default)]
pub struct Crew<'a> {
    /// Which of the peers it belongs to, and its place among the crews of them all.
    pub rank: usize,
    pub number: usize,
    pub threads: Range<usize>,
    pub knowledge: Knowledge,
    /// The results of asynchronous products that are not yet free for use, and their groups.
    pub in_flight: FxHashMap<Id, u32>,
    frames: Vec<Frame<'a>>,
}

/// What is left of a body, and the threads that are in it.
struct Frame<'a> {
    rest: &'a [Statement],
    active: Vec<usize>,
    turn: Option<Turn<'a>>,
}

/// One step of a loop.
struct Turn<'a> {
    var: Var,
    count: Id,
    accumulators: &'a [Accumulator],
    body: &'a [Statement],
    step: i64,
    entered: Vec<usize>,
}

impl<'a> Crew<'a> {
    fn new(rank: usize, number: usize, threads: Range<usize>, body: &'a [Statement]) -> Self {
        let frame = Frame {
            rest: body,
            active: threads.clone().collect(),
            turn: None,
        };
        Crew {
            rank,
            number,
            threads,
            frames: vec![frame],
            ..Crew::default()
        }
    }
}

/// The threads and the body of each role that has none within it.
fn innermost(roles: &[Statement]) -> Vec<(Range<usize>, &[Statement])> {
    let mut found = Vec::new();
    for role in roles {
        if let Statement::Role { threads, body, .. } = role {
            match body.iter().any(Statement::is_role) {
                true => found.extend(innermost(body)),
                false => found.push((threads.start as usize..threads.end as usize, &body[..])),
            }
        }
    }
    found
}

impl<'a> Block<'a, '_> {
    /// Runs the peers that start at block `first`.
    pub fn run_from(&mut self, first: i64) -> Result<(), String> {
        let kernel = self.kernel;
        let before_roles = kernel.body.partition_point(|each| !each.is_role());
        let (opening, roles) = kernel.body.split_at(before_roles);
        self.clear();
        let mut crews = Vec::new();
        for rank in 0..kernel.peers as usize {
            self.crew = Crew::new(rank, 0, 0..self.threads, opening);
            for thread in 0..self.threads {
                self.bind(kernel.block, thread, first + rank as i64);
                self.bind(kernel.thread, thread, thread as i64);
            }
            self.advance()?;
            if !self.crew.frames.is_empty() {
                return Err("a whole block waits for a signal".into());
            }
            for (threads, body) in innermost(roles) {
                crews.push(Crew::new(rank, crews.len(), threads, body));
            }
        }
        // Each runs as far ahead of the others as it may, which is where races show.
        while !crews.is_empty() {
            let mut has_moved = false;
            for crew in &mut crews {
                std::mem::swap(&mut self.crew, crew);
                has_moved |= self.advance()?;
                std::mem::swap(&mut self.crew, crew);
            }
            crews.retain(|crew| !crew.frames.is_empty());
            if !has_moved {
                return Err("the roles wait for each other for ever".into());
            }
            for rank in 0..kernel.peers as usize {
                if crews.iter().all(|crew| crew.rank != rank) {
                    self.all_shared[rank].end()?;
                }
            }
        }
        Ok(())
    }

    /// Runs the crew until it ends or must wait, and says whether it did anything.
    fn advance(&mut self) -> Result<bool, String> {
        let mut has_moved = false;
        while let Some(mut frame) = self.crew.frames.pop() {
            while let [statement, rest @ ..] = frame.rest {
                if self.must_wait(statement, &frame.active)? {
                    self.crew.frames.push(frame);
                    return Ok(has_moved);
                }
                (frame.rest, has_moved) = (rest, true);
                if let Some(inner) = self.enter(statement, &frame.active)? {
                    self.crew.frames.push(std::mem::replace(&mut frame, inner));
                }
            }
            if let Some(mut turn) = frame.turn {
                let carried = |sum: &Accumulator| (sum.current, sum.next);
                self.assign(turn.accumulators, carried, &frame.active)?;
                turn.step += 1;
                let next = self.take_turn(turn, frame.active)?;
                self.crew.frames.extend(next);
            }
        }
        Ok(has_moved)
    }

    /// Performs a statement, or gives the body that is to run for it.
    fn enter(
        &mut self,
        statement: &'a Statement,
        active: &[usize],
    ) -> Result<Option<Frame<'a>>, String> {
        match *statement {
            Statement::Loop {
                var,
                count,
                ref accumulators,
                ref body,
                ..
            } => {
                self.assign(accumulators, |sum| (sum.current, sum.initial), active)?;
                let turn = Turn {
                    var,
                    count,
                    accumulators,
                    body,
                    step: 0,
                    entered: active.to_vec(),
                };
                self.take_turn(turn, active.to_vec())
            }
            Statement::Region {
                var,
                value,
                limit,
                ref body,
            } => {
                let mut active = active.to_vec();
                active
                    .retain(|&t| (0..self.get(limit, t).int()).contains(&self.get(value, t).int()));
                for &thread in &active {
                    self.bind(var, thread, self.get(value, thread).int());
                }
                Ok((!active.is_empty()).then_some(Frame {
                    rest: body,
                    active,
                    turn: None,
                }))
            }
            _ => self.perform(statement, active).map(|()| None),
        }
    }

    fn take_turn(
        &mut self,
        turn: Turn<'a>,
        mut active: Vec<usize>,
    ) -> Result<Option<Frame<'a>>, String> {
        active.retain(|&thread| turn.step < self.get(turn.count, thread).int());
        if active.is_empty() {
            let results = |sum: &Accumulator| (sum.result, sum.current);
            self.assign(turn.accumulators, results, &turn.entered)?;
            return Ok(None);
        }
        for &thread in &active {
            self.bind(turn.var, thread, turn.step);
        }
        Ok(Some(Frame {
            rest: turn.body,
            active,
            turn: Some(turn),
        }))
    }

    /// Gives the first of each accumulator's `ends` the value of the second, all at once.
    fn assign(
        &mut self,
        accumulators: &[Accumulator],
        ends: fn(&Accumulator) -> (Id, Id),
        active: &[usize],
    ) -> Result<(), String> {
        let pairs = Vec::from_iter(accumulators.iter().map(ends));
        let mut old = Vec::with_capacity(pairs.len());
        for &thread in active {
            old.extend(pairs.iter().map(|&(_, from)| self.get(from, thread)));
            for (&(to, _), value) in pairs.iter().zip(old.drain(..)) {
                self.set(to, thread, value)?;
            }
        }
        let in_flight = &mut self.crew.in_flight;
        for (to, from) in pairs {
            match in_flight.get(&from).copied() {
                Some(group) => in_flight.insert(to, group),
                None => in_flight.remove(&to),
            };
        }
        Ok(())
    }
}
