//! Which instruction multiplies a product's factors.

use super::phases::Product;
use crate::DType;
use crate::ir::{Graph, Id, Type};
use crate::schedule::Request;
use crate::target::{Matrix, Target};
use crate::transform::contraction::{Bytewise, fits};

/// The fastest whose elements hold every factor exactly, or as TF32 if that is allowed. There is
/// none for integers that tensor cores do not take.
pub fn fastest(graph: &Graph, factors: &[Id], request: &Request) -> Option<Matrix> {
    use DType::{BF16, F8E4M3, F8E5M2, F16, F32, I8, U8};
    let are_reals = graph.ty(factors[0]) == Type::Real;
    let holds = |&dtype: &DType| match dtype {
        _ if are_reals && graph.precision() != F32 => false,
        F32 => are_reals && request.tf32,
        _ => factors.iter().all(|&id| fits(graph, id, dtype)),
    };
    let mut elements = [I8, U8, F8E4M3, F8E5M2, F16, BF16, F32]
        .into_iter()
        .filter(holds);
    let on_tensor_cores = elements.find_map(|element| request.target.matrix(element));
    on_tensor_cores.or(are_reals.then(|| Matrix::scalar(graph.precision())))
}

/// Leaves the product factors of 8 bits, if they are that but for scales that last a whole step.
pub fn take_scales(graph: &mut Graph, product: &mut Product, target: Target) {
    if graph.precision() == DType::F32
        && target.matrix(DType::I8).is_some()
        && product.exact_term.is_none()
        && let Some(bytes) = Bytewise::of(graph, product.factors, &product.summed)
        && bytes.factors != product.factors
    {
        (product.factors, product.scale) = (bytes.factors, Some(bytes.scale));
    }
}

/// The most terms whose sum surely fits the instruction's own type.
pub fn longest_sum(graph: &Graph, product: &Product) -> i64 {
    if graph.ty(product.sum) == Type::Real {
        return i64::MAX;
    }
    let largest = product
        .factors
        .map(|id| graph.range(id).high.max(-graph.range(id).low));
    i64::from(i32::MAX) / (largest[0] * largest[1]).max(1)
}
