//! The random tests can fail: their ops use the whole language, their results vary, and the bounds
//! on those are tight.

use std::sync::LazyLock;

use opforge_codegen::DType;
use opforge_codegen::front::decl::Bound;

use super::case::{Allowed, Case};
use super::data::Spread;
use super::reference::{Arithmetic, Interval};
use super::{ON_THE_CPU, PREPARED, SCHEDULED, WITH_STATE};

/// Each must stand in some op. `~` is a space.
const CONSTRUCTS: &str = "
    .abs( .min( .max( .clamp( .pow( .div_ceil( .wrapping_add( .wrapping_mul( .floor( .ceil( .round(
    .round_ties_even( .sqrt( .exp( .exp_m1( .ln( .ln_1p( .sin( .cos( .tanh( .erf( .sigmoid( .powf(
    .trunc( .recip( .exp2( .log2( .log10( .tan( .asin( .acos( .atan( .sinh( .cosh(
    .powi( .powi((- .is_nan( detach( i64::MIN i64::MAX ~INFINITY NEG_INFINITY NAN PI
    ~+~ ~-~ ~*~ ~/~ ~%~ ~&~ ~|~ ~^~ (! ~<<~ ~>>~ ~&&~ ~||~ ~<~ ~<=~ ~>~ ~>=~ ~==~ ~!=~
    as~real as~i64 as~u8 as~i8 as~i16 as~u16 as~u32 as~i32 ~f16::from_bits bf16::from_bits f32::from_bits
    .get([ ]] sum( ~max( ~min( argmax( argmin( scatter_sum( Some(([ ..ids vjp(
    (if~ =~if~ if~let~Some 0~|~2~=> Mode::Far~=> let~(p,~q) let~[a,~b] 0.5][ split( assert!
    ):~(_,~PART let~h reflect(( ||~sum :~[real; :~[T; )~->~(
    :~usize, :~i64, :~bool :~f32 :~f64 ;~2] Option<i64> .is_some() .is_none() dynamic(X0 dynamic(p
    centre(x pool(x total::< slice(x
    fold(0 ).rev() |(h,~g) product( any( all( argsort( argsort_desc( let~mut ~*t .assign( .add(
";

/// The ops of the default seeds, each with its gradient.
static OPS: LazyLock<Vec<Vec<Case>>> = LazyLock::new(|| {
    let seeds = PREPARED
        .chain(SCHEDULED)
        .chain(ON_THE_CPU)
        .chain(WITH_STATE);
    seeds.map(|seed| Case::with_derivatives(seed, 1)).collect()
});

#[test]
fn every_construct_type_and_extreme_occurs() {
    let occurs = |test: &dyn Fn(&Case) -> bool| OPS.iter().any(|op| test(&op[0]));
    for construct in CONSTRUCTS.split_whitespace() {
        let text = construct.replace('~', " ");
        assert!(occurs(&|op| op.text.contains(&text)), "no op has `{text}`");
    }
    // `values/types.rs` tries every value of the 8-bit floats and of `bool`.
    let is_generic = |dtype: &DType| Bound::Float.allows(*dtype) || Bound::Int.allows(*dtype);
    for dtype in DType::ALL.into_iter().filter(is_generic) {
        let gives = |op: &Case| op.results.iter().any(|(ty, _)| ty.dtype == dtype);
        assert!(occurs(&gives), "no op gives {dtype}");
    }
    for spread in Spread::EXTREME {
        assert!(occurs(&|op| op.spreads.contains(&spread)), "no {spread:?}");
    }
}

#[track_caller]
fn assert_share(what: &str, least_percent: usize, outcomes: impl Iterator<Item = bool>) {
    let outcomes: Vec<bool> = outcomes.collect();
    let (some, all) = (
        outcomes.iter().filter(|&&holds| holds).count(),
        outcomes.len(),
    );
    println!("{what}: {some} of {all}");
    assert!(
        all > 0 && 100 * some >= least_percent * all,
        "{what}: {some} of {all}"
    );
}

#[test]
fn results_vary_and_have_tight_bounds() {
    for (order, name, least_nonzero) in [(0, "outputs", 75), (1, "gradients", 30)] {
        let cases = || OPS.iter().map(|op| &op[order]);
        let vary = cases().map(|case| case.results.iter().any(|(_, elements)| varies(elements)));
        assert_share(&format!("ops whose {name} vary"), 90, vary);

        let results = cases().flat_map(|case| &case.results);
        let elements = results.flat_map(|(ty, all)| all.iter().map(|&one| (ty.dtype, one)));
        let checked = elements.clone().map(|(_, one)| one != Allowed::SetAside);
        assert_share(&format!("elements of {name} not set aside"), 95, checked);
        let reals = elements.filter_map(|(dtype, one)| match one {
            Allowed::Real(value) => Some((dtype, value)),
            _ => None,
        });
        let nonzero = reals.clone().map(|(_, value)| !value.is_zero());
        assert_share("reals among them that are not zero", least_nonzero, nonzero);
        let nonzero = reals.filter(|(_, value)| !value.is_zero());
        let tight = nonzero.map(|(dtype, value)| is_tight(value, dtype));
        assert_share("those with a tight bound", 80, tight);
    }
}

/// Whether three elements are certain to differ from one another.
fn varies(elements: &[Allowed]) -> bool {
    let mut distinct: Vec<Interval> = Vec::new();
    for element in elements {
        if let &Allowed::Real(value) = element
            && value.is_finite()
            && (distinct.iter()).all(|other| other.high < value.low || value.high < other.low)
            && distinct.len() < 3
        {
            distinct.push(value);
        }
    }
    distinct.len() >= elements.len().min(3)
}

/// Within 256 last places, or within one of a 16-bit type.
fn is_tight(value: Interval, dtype: DType) -> bool {
    let ends = Arithmetic::of(dtype);
    let places = if dtype.size() == 2 { 1.0 } else { 256.0 };
    let last_place = value.magnitude() * ends.epsilon + ends.least;
    !value.is_finite() || value.high - value.low <= places * last_place
}
