//! Whether a program takes the form for chains: see [`chain::stage`].

use super::Binding;
use super::loops::Nest;
use super::state::{Binder, Result, Stop};
use crate::ir::{Id, ReduceOp, TensorId, work};
use crate::transform::chain::{self, Range};
use crate::transform::saved::trial_gradients;

impl Binder<'_> {
    /// The reduction over a fixed range, if its own moves and its terms hold an inner product.
    /// That also ends its loop.
    pub fn widened(&mut self, op: ReduceOp, nest: &Nest, term: Id) -> Option<Id> {
        let (&[(var, count)], &[ends], true) = (&nest.over[..], &nest.ends[..], self.may_chain)
        else {
            return None;
        };
        let faults = &mut self.faults[nest.first_fault..];
        let graph = &mut self.graph;
        let rooms = Vec::from_iter(
            faults
                .iter()
                .map(|fault| fault.room(graph, nest.indices[0])),
        );
        let range = Range {
            var,
            count,
            ends,
            room: rooms.iter().flatten().min().copied(),
        };
        let bads = Vec::from_iter(faults.iter().map(|fault| fault.bad));
        let wide = chain::widen(graph, op, &range, term, &bads)?;
        let (outermost, has_terms) = (
            [graph.int(0), graph.offset(count, -1)],
            graph.at_least(count, 1),
        );
        for ((fault, room), moved) in faults.iter_mut().zip(rooms).zip(wide.conditions) {
            // An index that leaves its tensor does so at an end of its range.
            fault.bad = if room.is_some() || !graph.mentions(fault.bad, var) {
                let [(early, first), (late, last)] = outermost.map(|end| {
                    let at_end = graph.substitute(fault.bad, &[(var, end)]);
                    graph.split_report(at_end)
                });
                let index = first
                    .zip(last)
                    .map(|(first, last)| graph.select(early, first, last));
                let at_an_end = graph.or(early, late);
                let when = graph.and(has_terms, at_an_end);
                graph.join_report(when, index)
            } else {
                moved
            };
            fault.confines = None;
        }
        self.hide(wide.elements);
        Some(wide.reduction)
    }

    fn hide(&mut self, elements: i64) {
        self.hidden_elements = Some(self.hidden_elements.unwrap_or(elements).min(elements));
    }

    /// A call that saves values tries the gradient too, so it decides as the call that takes them does.
    pub fn settle_form(&mut self, results: &[TensorId], binding: &Binding) -> Result<()> {
        let saving = binding.saving.as_ref().map(|saving| &saving.inputs);
        let places = saving.or(binding.vjps.first().map(|step| &step.inputs));
        let wanted = places.map(|places| self.float_inputs(places)).transpose()?;
        if self.may_chain
            && wanted.is_some()
            && let Some(elements) = chain::oversized(&mut self.graph, results)
        {
            self.hide(elements);
        }
        let Some(elements) = self.hidden_elements else {
            return Ok(());
        };
        chain::stage(&mut self.graph, results, elements);
        let stays_hidden = work::limited(work::MOST_STEPS / 4, || {
            let (mut graph, mut outputs) = (self.graph.clone(), results.to_vec());
            outputs.extend(trial_gradients(
                &mut graph,
                results,
                &wanted.unwrap_or_default(),
            ));
            chain::stays_hidden(graph, outputs, elements)
        });
        match stays_hidden {
            Ok(true) => Ok(()),
            _ => Err(Stop::NeedsDeclaredForm),
        }
    }
}
