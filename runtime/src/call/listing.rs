//! A plan as text.

use opforge_codegen::plan::Plan;

/// The explanation as a comment, then each kernel's geometry and source.
pub fn listing(plan: &Plan) -> String {
    let explanation = plan.explanation.lines().map(|line| format!("// {line}\n"));
    let kernels = plan.launches.iter().enumerate().map(|(place, launch)| {
        let [x, y, z] = launch.grid;
        format!(
            "\n// Kernel {} of {}: grid ({x}, {y}, {z}), block ({}, 1, 1), {} bytes of shared memory\n{}\n",
            place + 1,
            plan.launches.len(),
            launch.block,
            launch.shared_bytes,
            launch.source.trim_end()
        )
    });
    explanation.chain(kernels).collect()
}
