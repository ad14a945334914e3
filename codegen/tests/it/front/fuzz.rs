//! Mutated declarations: parsing and binding may refuse them, but never panic.

use opforge_codegen::DType;
use opforge_codegen::front::bind::{Arg, Binding, TensorType, bind};
use opforge_codegen::front::decl::{Bound, Decl, Elem, ParamKind, ScalarType, Value};
use opforge_codegen::front::syntax::parse_file;
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

/// Between them they use every form. Tokens are apart, so that they can be mutated one by one.
const SEEDS: &[&str] = &[
    "#[op] fn f < T : Float > ( x : [ T ; [ N , C , H ] ] , k : [ usize ; 2 ] ) -> [ T ; [ N , C * a , OH ] ] {
        let [ a , b ] = k ; assert! ( a <= H , \"fits\" ) ; let OH = ( H - a ) / b + 1 ;
        | n , ( c , i ) : ( C , _ ) , y | x . get ( [ n , c , y * b + i - 1 ] ) . unwrap_or ( 0.0 ) }",
    "#[op] fn f < T : Float , I : Int > ( x : [ T ; [ ..B , D ] ] , ids : [ I ; [ M ] ] ) -> ( [ T ; [ ..B , M ] ] , [ i64 ; [ ..B ] ] ) {
        let y : [ real ; [ ..B , M ] ] = | ..b , m | sum ( 0 .. ids [ [ m ] ] , | k | x [ [ ..b , k ] ] . exp ( ) ) ;
        ( y , | ..b | argmax ( 0 .. D , 1 ..= M , | k , m | x [ [ ..b , k ] ] * ids [ [ m - 1 ] ] as real ) ) }",
    "enum Mode { A , B } #[op] fn g ( i : i64 , mode : Mode ) -> i64 { match mode { Mode::A => i . abs ( ) , Mode::B => i % 3 } }
    #[op(dynamic(s))] fn f < E : Element > ( x : [ E ; [ ..A [ axis ] , ( L , 2 ) , ..B ] ] , axis : i64 , s : usize , mode : Mode ) -> [ E ; [ ..A , L * 2 , ..B ] ] {
        let h = | i , j | if i < j && s > 0 { ( i , j ) } else { ( j , i << 1 ) } ;
        | ..a , i , ..b | { let ( p , q ) = split ( i , [ _ , 2 ] ) ; let ( u , v ) = h ( p , s ) ;
            if v > 4 { 0 } else { x [ [ ..a , ( g ( u , mode ) , q ) , ..b ] ] } } }",
    "#[op] struct S { n : usize , #[default(2)] step : i64 , by : Option < f64 > }
    #[op] fn g < T : Float > ( x : [ T ; [ L ] ] , #[options] o : S ) -> [ T ; [ o . n ] ] {
        scatter_sum ( 0 .. L , | i | if i * o . step < o . n { Some ( ( [ i * o . step ] , x [ [ i ] ] * o . by . unwrap_or ( 1.0 ) ) ) } else { None } ) }
    #[op] fn f < T : Float > ( x : [ T ; [ L ] ] , w : Option < [ T ; [ L ] ] > , n : usize , on : bool ) -> [ T ; [ L ] ] {
        let y : [ T ; [ M ] ] = g ( x , S::new ( n ) . step ( 3 ) ) ;
        if let Some ( w ) = w { | i | detach ( w [ [ i ] ] ) . powi ( M ) } else if on { vjp ( y , x , y ) } else { x } }",
];
const EXTREMES: &[&str] = &[
    "0",
    "-1",
    "9223372036854775807",
    "i64::MIN",
    "4294967296",
    "NAN",
    "None",
    "true",
    "()",
    "[]",
];
const INTS: &[i64] = &[0, 1, 1, 2, 2, 3, -1, 1 << 31, i64::MAX, i64::MIN];

fn pick<T: Copy>(rng: &mut TestRng, from: &[T]) -> T {
    from[rng.random_range(0..from.len())]
}

fn mutate(rng: &mut TestRng) -> String {
    let mut tokens: Vec<&str> = pick(rng, SEEDS).split_whitespace().collect();
    let class = |token: &str| {
        token
            .chars()
            .next()
            .map(|c| (c.is_alphanumeric(), "()[]{},;:|#".contains(c)))
    };
    for _ in 0..rng.random_range(1..3) {
        let (at, other) = (
            rng.random_range(0..tokens.len()),
            rng.random_range(0..tokens.len()),
        );
        let alike: Vec<_> = tokens
            .iter()
            .copied()
            .filter(|token| class(token) == class(tokens[at]))
            .collect();
        match rng.random_range(0..10) {
            0 => drop(tokens.remove(at)),
            1 => tokens.swap(at, other),
            2 => tokens.insert(at, tokens[other]),
            3 | 4 => tokens[at] = pick(rng, EXTREMES),
            _ => tokens[at] = pick(rng, &alike),
        }
    }
    tokens.join(" ")
}

fn random_binding(rng: &mut TestRng, decl: &Decl) -> Binding {
    let size = pick(rng, &[0, 2, 2, 4, 1 << 20]);
    let args = decl.params().iter().map(|param| match param.kind {
        _ if param.optional && rng.random() => Arg::Value(Value::None),
        ParamKind::Tensor(tensor) => Arg::Tensor(TensorType {
            dtype: match tensor.elem {
                Elem::Fixed(dtype) => dtype,
                Elem::Param(place) if decl.type_params()[place].bound == Bound::Int => DType::I64,
                _ => DType::F32,
            },
            shape: vec![size; tensor.rank.unwrap_or(2)],
        }),
        ParamKind::Scalar { ty, array_len, .. } => {
            let mut scalar = || match ty {
                ScalarType::Usize | ScalarType::Int(_) => Value::Int(pick(rng, INTS)),
                ScalarType::F32 | ScalarType::F64 => Value::Real(0.5),
                ScalarType::Bool => Value::Bool(rng.random()),
                ScalarType::Enum(_) => Value::Variant(rng.random_range(0..2)),
            };
            Arg::Value(match array_len {
                Some(len) => Value::Array((0..len).map(|_| scalar()).collect()),
                None => scalar(),
            })
        }
    });
    Binding {
        args: args.collect(),
        ..Binding::default()
    }
}

/// How many of a few random calls bind; `None` if the source is refused.
fn exercise(rng: &mut TestRng, source: &str) -> Option<usize> {
    let decl = parse_file(source).ok()?.pop()?;
    let programs = (0..12).filter_map(|_| bind(&decl, &random_binding(rng, &decl)).ok());
    Some(
        programs
            .inspect(|program| assert_eq!(program.verify(), Ok(())))
            .count(),
    )
}

#[test]
fn mutated_declarations_never_panic() {
    let rounds = std::env::var("OPFORGE_FUZZ_ROUNDS").map_or(3000, |text| text.parse().unwrap());
    let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, &[7; 32]);
    for seed in SEEDS {
        assert_eq!(parse_file(seed).map(drop), Ok(()), "{seed}");
    }
    let (mut parsed, mut bound) = (0, 0);
    for _ in 0..rounds {
        let source = mutate(&mut rng);
        let outcome =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| exercise(&mut rng, &source)));
        let outcome = outcome.unwrap_or_else(|_| panic!("this source panics:\n{source}"));
        parsed += usize::from(outcome.is_some());
        bound += outcome.unwrap_or(0);
    }
    assert!(
        parsed > rounds / 20 && bound > parsed,
        "only {parsed} parsed and {bound} bound"
    );
}
