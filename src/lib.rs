//! Declare a tensor op by its index math; get a tuned CUDA kernel, its gradients and a CPU path.
