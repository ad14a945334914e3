/// How near each point is to each centre, without the tensor of all their differences.
#[op]
fn radial_basis<T: Float>(
    points: [T; [N, D]],
    centres: [T; [K, D]],
    sharpness: [T; [K]],
) -> [T; [N, K]] {
    |n, k| {
        let distance = sum(0..D, |d| (points[[n, d]] - centres[[k, d]]).powi(2));
        (-sharpness[[k]].powi(2) * distance).exp()
    }
}
