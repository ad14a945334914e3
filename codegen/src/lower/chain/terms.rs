//! A chain's terms at the elements that a thread holds.

use rustc_hash::FxHashMap;

use super::factors::Factors;
use super::rows::Columns;
use super::{Block, row_of};
use crate::ir::{Comparison, Id, Interval, Node, Type, Var};
use crate::lower::builder::{Builder, Carried};
use crate::transform::chain::{Varies, parts, within_span};
use crate::transform::replaced;

/// Some columns of a step.
pub struct Part {
    pub stage: Id,
    /// Its first column in the stage.
    pub offset: i64,
    /// With its own first column.
    pub columns: Columns,
}

impl Block<'_> {
    /// Computes the parts of the terms that stay the same along a row.
    pub(super) fn compute_row_values(&self, b: &mut Builder) {
        let mut values = Vec::new();
        for part in parts(&b.g, &self.pass.chain, Varies::Row) {
            for row in &self.rows.own {
                let value = b.g.substitute(part, &row.pairs);
                values.push(b.lowered(value));
            }
        }
        b.compute(&values);
    }

    /// The values of all variables at each register. That of the column comes last.
    fn points(&self, b: &mut Builder, part: &Part) -> Vec<Vec<(Var, Id)>> {
        let places = self.places(b, &self.spread(self.pass.shape.columns));
        let point = |(register, [_, place]): (usize, [Id; 2])| {
            let column = (self.pass.chain.column(), b.g.add(part.columns.first, place));
            let row = &self.rows.own[row_of(register)];
            [&row.pairs[..], &part.columns.pairs, &[column]].concat()
        };
        places.into_iter().enumerate().map(point).collect()
    }

    /// Starts the reads that differ for each element, so that they arrive with the products.
    pub(super) fn fetch(&self, b: &mut Builder, part: &Part) {
        let mut reads = parts(&b.g, &self.pass.chain, Varies::Element);
        reads.retain(|&id| matches!(b.g.node(id), Node::Load(..)));
        let mut values = Vec::new();
        for point in self.points(b, part) {
            for read in b.g.substitute_all(&reads, point) {
                values.push(b.lowered(read));
            }
        }
        b.compute(&values);
    }

    /// Each reduction's term at each register, idle outside the row's span and the mask.
    pub(super) fn terms(
        &self,
        b: &mut Builder,
        factors: &Factors,
        part: &Part,
        products: &[Vec<Id>],
    ) -> Vec<Vec<Id>> {
        let (pass, chain) = (self.pass, &self.pass.chain);
        let places = self.places(b, &self.spread(pass.shape.columns));
        let scalars = Vec::from_iter((0..pass.scalars.len()).map(|number| {
            let place = |&[_, place]: &[Id; 2]| {
                let column = b.g.offset(place, part.offset);
                factors.scalar(&mut b.g, number, part.stage, column)
            };
            let places = Vec::from_iter(places.iter().map(place));
            b.read_when_needed(&places, Type::Real, Interval::FULL)
        }));
        let declared = Vec::from_iter(chain.reductions.iter().map(|each| each.term));
        let (mut terms, mut inside) = (vec![Vec::new(); declared.len()], Vec::new());
        for (register, point) in self.points(b, part).into_iter().enumerate() {
            let held = products
                .iter()
                .chain(&scalars)
                .map(|values| values[register]);
            let sums = chain.inner.iter().map(|each| each.sum);
            let parts = sums.chain(pass.scalars.iter().map(|each| each.0));
            let by: FxHashMap<Id, Id> = parts.zip(held).collect();
            for (terms, term) in terms.iter_mut().zip(replaced(&mut b.g, &declared, &by)) {
                let term = b.g.substitute(term, &point);
                terms.push(b.lowered(term));
            }
            let (span, column) = (
                self.rows.own_spans[row_of(register)],
                point[point.len() - 1].1,
            );
            let (in_span, mask) = (
                within_span(&mut b.g, span, column),
                b.g.substitute(chain.mask, &point),
            );
            let mask = b.lowered(mask);
            inside.push(b.g.and(in_span, mask));
        }
        self.mask(b, &part.columns, &inside, &mut terms);
        terms
    }

    /// Only a part that may have an idle term pays for this.
    fn mask(&self, b: &mut Builder, columns: &Columns, inside: &[Id], terms: &mut [Vec<Id>]) {
        let (g, [low, high]) = (&mut b.g, self.rows.all);
        let end = g.offset(columns.first, self.pass.shape.columns);
        let edges = [
            g.compare(Comparison::Less, columns.first, low),
            g.compare(Comparison::Less, high, end),
            g.not(columns.is_unmasked),
        ];
        let (is_edge, once) = (g.any(edges), g.int(1));
        let times = g.guarded(is_edge, once);
        // A constant that is multiplied by an exponential of an idle maximum needs no mask of its own.
        let reductions = self.pass.chain.reductions.iter().zip(terms);
        let masked =
            reductions.filter(|(each, _)| each.shift.is_none() || g.as_real(each.term).is_none());
        let mut masked =
            Vec::from_iter(masked.map(|(each, terms)| (each.op.real_identity(), terms)));
        let all = masked.iter().flat_map(|(_, terms)| terms.iter());
        let carried = Vec::from_iter(all.map(|&term| Carried::real(term)));
        if g.is_zero(times) {
            return;
        }
        let values = b.fold(times, 1, &carried, |b, _, values| {
            let idle = masked
                .iter()
                .flat_map(|&(idle, _)| inside.iter().map(move |&inside| (inside, idle)));
            let select = |(value, (inside, idle)): (Id, (Id, f64))| {
                let idle = b.g.real(idle);
                b.g.select(inside, value, idle)
            };
            values.into_iter().zip(idle).map(select).collect()
        });
        for ((_, terms), values) in masked.iter_mut().zip(values.chunks(inside.len())) {
            **terms = values.to_vec();
        }
    }
}
