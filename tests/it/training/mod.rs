//! What makes a training step fast: computed factors on the tensor cores, and saved values.

mod factors;
mod saved;

/// The distance of each result from the expected one, over the norm of that.
fn errors(found: &[Vec<f64>], expected: &[Vec<f64>]) -> Vec<f64> {
    assert!(found.iter().map(Vec::len).eq(expected.iter().map(Vec::len)));
    let error = |(found, expected): (&Vec<f64>, &Vec<f64>)| {
        let squares = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2));
        (squares.sum::<f64>() / expected.iter().map(|b| b * b).sum::<f64>()).sqrt()
    };
    found.iter().zip(expected).map(error).collect()
}
