//! Making the remainders of a stride the columns of one product.
//!
//! A sum of `x[t / s - j] · w[t % s + s·j]` has `t` in both factors. With `t = s·q + r` it is one of
//! `x[q - j] · w[r + s·j]`, in which `q` is a row and `r` a column. Padding moves the origin of `t`,
//! and a dilation `d` puts the positions that share a window of `x` apart: `t = s·q + d·r + origin`.

use super::Overhang;
use super::phases::Region;
use crate::ir::{Graph, Id, Node, Type, Var, ceil_div, floor_div};

/// Each remainder is evaluated, up to this many.
const LONGEST_PERIOD: i64 = 1 << 16;

/// The positions that read the same elements of a factor, one for each remainder: `runs` runs of
/// `run` neighbours, `step` apart, from `first` on.
#[derive(Clone, Copy)]
struct Window {
    first: i64,
    runs: i64,
    run: i64,
    step: i64,
}

impl Window {
    /// The window in which the part of `index` that follows from `var` alone stays the same.
    fn of(graph: &mut Graph, index: Id, var: Var, period: i64) -> Option<Window> {
        let (own, _) = part_of(graph, index, var)?;
        let position = graph.new_var(period + 1);
        let at = graph.var(position);
        let own = graph.substitute(own, &[(var, at)]);
        let values = integers(graph, position, own)?;
        let pace = values[period as usize].checked_sub(values[0])?;
        let back = |(remainder, value): (i64, &i64)| {
            let ahead = value.checked_sub(values[0])?;
            (ahead.checked_rem(pace)? == 0).then_some(())?;
            remainder.checked_sub(period.checked_mul(ahead / pace)?)
        };
        let mut offsets: Vec<i64> = (0..period).zip(&values).map(back).collect::<Option<_>>()?;
        offsets.sort_unstable();
        let first = offsets[0];
        let run = (first..).zip(&offsets).take_while(|(a, b)| a == *b).count() as i64;
        let step = offsets.get(run as usize).map_or(run, |next| next - first);
        let mut numbered = (0..).zip(&offsets);
        let is_regular = [period, step].iter().all(|n| n % run == 0)
            && step <= i32::MAX.into()
            && numbered.all(|(at, &offset)| offset == first + at / run * step + at % run);
        is_regular.then_some(Window {
            first,
            runs: period / run,
            run,
            step,
        })
    }

    /// Which window, which run and which place in it lie `distance` after the first of a window.
    fn locate(self, graph: &mut Graph, distance: Id) -> Option<[Id; 3]> {
        let Window {
            runs, run, step, ..
        } = self;
        let apart = step / run;
        let inverse = (0..runs).find(|times| (times * apart - 1) % runs == 0)?;
        let in_runs = graph.div_by(distance, run);
        let scaled = graph.scale(in_runs, inverse);
        let which = graph.mod_by(scaled, runs);
        let start = graph.linear(&[(in_runs, 1), (which, -apart)], 0);
        let window = graph.div_by(start, runs);
        Some([window, which, graph.mod_by(distance, run)])
    }
}

/// The region with the remainders of its `strided` variables left to one factor, if any can be.
pub(super) fn as_columns(
    graph: &mut Graph,
    whole: &Region,
    strided: &[(Var, i64)],
) -> Option<Region> {
    let mut region = whole.clone();
    let mut overhang = Overhang {
        inside: graph.bool(true),
        outputs: whole.outputs.clone(),
        index: whole.index.clone(),
        places: Vec::new(),
    };
    for &(var, period) in strided {
        if period > LONGEST_PERIOD || !region.is_shared(graph, var) {
            continue;
        }
        let mut nodes = graph.reachable(&region.factors).into_iter().rev();
        let parted = nodes.find_map(|index| {
            let window = Window::of(graph, index, var, period)?;
            in_windows(graph, &region, var, window, &mut overhang)
        });
        region = parted.unwrap_or(region);
    }
    if overhang.places.is_empty() {
        return None;
    }
    let mut taps = region.summed.clone();
    taps.extend(overhang.places.chunks(3).flat_map(|at| [at[1].0, at[2].0]));
    region.guard_taps(graph, |vars| vars.iter().all(|var| taps.contains(var)));
    region.overhang = (graph.as_bool(overhang.inside) != Some(true)).then_some(overhang);
    Some(region)
}

/// With `var` as a window and a place in it, if only one factor then depends on the place.
fn in_windows(
    graph: &mut Graph,
    region: &Region,
    var: Var,
    window: Window,
    overhang: &mut Overhang,
) -> Option<Region> {
    let (period, extent) = (window.runs * window.run, graph.extent(var));
    let last = window.first + (window.runs - 1) * window.step + window.run - 1;
    let mut origin = window.first - period * floor_div(last, period);
    let from = |graph: &mut Graph, origin: i64| {
        let counts = [ceil_div(extent - origin, period), window.runs, window.run];
        let parts = counts.map(|count| graph.new_var(count));
        let [number, which, place] = parts.map(|part| graph.var(part));
        let steps = [(number, period), (which, window.step), (place, 1)];
        let position = graph.linear(&steps, origin);
        let parted = region.replaced(graph, var, &parts, position);
        (parted, parts, graph.in_range(position, extent))
    };

    let (mut parted, mut parts, mut inside) = from(graph, origin);
    let term = graph.rewrite(&parted.term(), |graph, id| {
        straightened(graph, id, parts[1]).unwrap_or(id)
    });
    parted.set_term(&term);
    if parts.iter().any(|&part| parted.is_shared(graph, part)) {
        return None;
    }
    if let Some(tap) = spare_tap(graph, &parted, parts, -origin) {
        let (before, early) = (parts, period + origin);
        origin = 0;
        (parted, parts, inside) = from(graph, origin);
        let [number, place, tap] = [parts[0], parts[2], tap].map(|var| graph.var(var));
        let moved = [
            (before[0], graph.offset(number, 1)),
            (before[2], graph.offset(place, -early)),
        ];
        let mut term = graph.substitute_all(&term, moved.to_vec());
        let reach = graph.linear(&[(tap, period), (place, 1)], 0);
        let has_begun = graph.at_least(reach, early);
        term[0] = graph.and(term[0], has_begun);
        parted.set_term(&term);
    }
    let at = graph.var(var);
    let distance = graph.offset(at, -origin);
    let places = window.locate(graph, distance)?;
    overhang.places.extend(parts.into_iter().zip(places));
    overhang.inside = graph.and(overhang.inside, inside);
    Some(parted)
}

/// The summed variable by which the places from `lag` on can join the next window: there they have
/// the same terms one step of it later, and its last step had none for them. Windows then start
/// where the map does, which aligns their stores and saves a row.
fn spare_tap(graph: &mut Graph, region: &Region, parts: [Var; 3], lag: i64) -> Option<Var> {
    let [number, which, place] = parts;
    if lag == 0 || graph.extent(which) > 1 {
        return None;
    }
    let (period, term) = (graph.extent(place), region.term());
    let late = graph.new_var(period - lag);
    region.summed.iter().copied().find(|&tap| {
        let moved = [(number, 1), (place, -period), (tap, 1)].map(|(var, by)| {
            let at = graph.var(var);
            (var, graph.offset(at, by))
        });
        let late = graph.var(late);
        let last = vec![
            (place, graph.offset(late, lag)),
            (tap, graph.int(graph.extent(tap) - 1)),
        ];
        let last = graph.substitute_all(&term, last);
        let is_idle =
            graph.as_bool(last[0]) == Some(false) || last[1..].iter().any(|&id| graph.is_zero(id));
        is_idle && graph.substitute_all(&term, moved.to_vec()) == term
    })
}

/// An integer whose divisions of `var` add up to a multiple of it, without them. The simplifier
/// does not know that a modular inverse undoes a dilation.
fn straightened(graph: &mut Graph, id: Id, var: Var) -> Option<Id> {
    let (own, rest) = part_of(graph, id, var)?;
    let values = integers(graph, var, own)?;
    let slope = values[1].checked_sub(values[0])?;
    let is_straight = (values.windows(2)).all(|pair| pair[1].checked_sub(pair[0]) == Some(slope));
    let at = graph.var(var);
    is_straight.then(|| graph.linear(&[(at, slope), (rest, 1)], values[0]))
}

/// The terms of an integer that follow from `var` alone, if it has any, and the rest.
fn part_of(graph: &mut Graph, id: Id, var: Var) -> Option<(Id, Id)> {
    if graph.ty(id) != Type::Int || matches!(graph.node(id), Node::Var(_)) {
        return None;
    }
    let sum = graph.as_linear(id);
    let is_own = |&(term, _): &(Id, i64)| graph.free_vars(term) == [var] && !graph.reads_data(term);
    let (own, rest): (Vec<_>, Vec<_>) = sum.terms.into_iter().partition(is_own);
    (!own.is_empty()).then(|| (graph.linear(&own, 0), graph.linear(&rest, sum.constant)))
}

fn integers(graph: &Graph, var: Var, id: Id) -> Option<Vec<i64>> {
    let values = graph.tabulate(&[var], id)?;
    Some(values.into_iter().map(|value| value.int()).collect())
}
