//! The CUDA C of the standard gather ops, by dtype and kernel size, and of each kind of kernel.
//!
//! After a deliberate change, run `INSTA_UPDATE=always cargo test snapshots` and read the diff.

use opforge::__private::Tune;
use opforge::__private::runtime::call::listing;
use opforge::__private::runtime::cuda::Nvrtc;
use opforge::ops::{self, Window};
use opforge::{Call, Device, Element, Float, Result, Tensor, bf16, f16, op};
use opforge_codegen::plan::{Plan, Target};

const BATCH: usize = 32;

fn zeros<T: Element>(shape: &[usize]) -> Result<Tensor<T>> {
    Tensor::zeros(&Device::cpu(), shape)
}

#[op(dynamic(L))]
fn row_means<T: Float>(x: [T; [R, L]]) -> [T; [R]] {
    |r| sum(0..L, |t| x[[r, t]]) / L as real
}

#[op]
fn matmul<T: Float>(x: [T; [M, K]], w: [T; [N, K]]) -> [T; [M, N]] {
    |i, j| sum(0..K, |k| x[[i, k]] * w[[j, k]])
}

#[op]
fn padded<T: Float>(x: [T; [N, L, C]], w: [T; [O, K, C]]) -> [T; [N, L, O]] {
    |n, t, o| {
        sum(0..K, 0..C, |k, c| {
            x.get([n, t + k - 1, c]).unwrap_or(0.0) * w[[o, k, c]]
        })
    }
}

#[op]
fn tally(ids: [i32; [N]], w: [f32; [N]], V: usize) -> [f32; [V]] {
    scatter_sum(0..N, |n| ([ids[[n]]], w[[n]]))
}

/// Named plans for one architecture.
struct Plans {
    arch: u32,
    all: Vec<(String, Plan)>,
}

impl Plans {
    fn new(arch: u32) -> Result<Plans> {
        let mut plans = Plans {
            arch,
            all: Vec::new(),
        };
        plans.windows::<f32>(3, 1)?;
        plans.windows::<f16>(3, 1)?;
        plans.windows::<f32>(2, 2)?;
        plans.windows::<bf16>(5, 2)?;
        plans.maps::<f32>()?;
        plans.maps::<f16>()?;
        plans.maps::<bf16>()?;
        plans.maps::<f64>()?;
        plans.filters::<f32>(3)?;
        plans.filters::<f16>(1)?;
        plans.filters::<i8>(3)?;
        plans.filters::<i64>(1)?;
        for (name, length) in [("aligned", 1536), ("unaligned", 1537)] {
            let x = zeros::<f16>(&[4096, length])?;
            plans.add(&format!("{name}_length_at_launch"), row_means::call(&x))?;
        }
        let rows = zeros::<f32>(&[4096, 256])?;
        plans.add("softmax", ops::softmax::call(&rows, -1))?;
        let (ids, w) = (zeros::<i32>(&[5000])?, zeros::<f32>(&[5000])?);
        plans.add("sorted_scatter", tally::call(&ids, &w, 200))?;
        plans.product::<f32>("scalar", arch, 256)?;
        plans.product::<f16>("mma", arch.min(80), 256)?;
        plans.product::<f16>("streamed", arch, 1024)?;
        let (img, filters) = (zeros::<f16>(&[64, 256, 64])?, zeros::<f16>(&[64, 3, 64])?);
        plans.add("wgmma_product", padded::call(&img, &filters))?;
        Ok(plans)
    }

    fn add<T: Element>(&mut self, name: &str, call: Call<Tensor<T>>) -> Result<()> {
        let dtype = opforge::__private::dtype_of::<T>();
        let plan = (call.generic(Some(false))).plan(Some(Target::typical(self.arch)))?;
        self.all.push((format!("{name}_{dtype}"), plan));
        Ok(())
    }

    fn product<T: Float>(&mut self, name: &str, arch: u32, size: usize) -> Result<()> {
        let (x, own) = (
            zeros::<T>(&[size, size])?,
            std::mem::replace(&mut self.arch, arch),
        );
        self.add(&format!("{name}_product"), matmul::call(&x, &x))?;
        self.arch = own;
        Ok(())
    }

    fn windows<T: Float>(&mut self, k: usize, stride: usize) -> Result<()> {
        let window = Window::new([k, k])
            .stride([stride; 2])
            .pad([(k - 1) / 2; 2]);
        let img = zeros::<T>(&[BATCH, 16, 32, 32])?;
        let forward = ops::im2col::call(&img, window);
        let columns = zeros::<T>(&forward.shape()?)?;
        self.add(&format!("im2col_{k}x{k}"), forward)?;
        let backward = ops::im2col::vjp(&img, window, &columns).img;
        self.add(&format!("im2col_gradient_{k}x{k}"), backward)?;
        let output = zeros::<T>(&[BATCH, 16, 32 / stride, 32 / stride])?;
        let unfold = ops::unfold_output::call(&output, [32, 32], window);
        self.add(&format!("unfold_output_{k}x{k}"), unfold)
    }

    fn maps<T: Float>(&mut self) -> Result<()> {
        let (img, bounds) = (
            zeros::<T>(&[BATCH, 16, 32, 32])?,
            zeros::<i32>(&[BATCH, 6])?,
        );
        self.add(
            "upsample_nearest",
            ops::upsample_nearest::call(&img, 2, 1.0),
        )?;
        self.add("leaky_relu", ops::leaky_relu::call(&img, 0.1))?;
        let scale = ops::scale_sub_region::call(&img, &bounds, 2.0);
        self.add("scale_sub_region", scale)
    }

    fn filters<T: Element>(&mut self, k: usize) -> Result<()> {
        let filters = zeros::<T>(&[256, 256, k, k])?;
        let call = ops::transpose_filters::call(&filters);
        self.add(&format!("transpose_filters_{k}x{k}"), call)
    }
}

#[test]
fn the_source_is_as_reviewed() -> Result<()> {
    for (name, plan) in Plans::new(90)?.all {
        // Predicted times change with every fit of the cost model.
        let listing = listing(&plan);
        let lines = listing.split_inclusive('\n');
        let listing: String = lines.filter(|line| !line.contains("µs")).collect();
        insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
            insta::assert_snapshot!(name, listing);
        });
    }
    Ok(())
}

/// New snapshots must not lose the instructions that they are there for.
#[test]
fn the_snapshots_show_each_kind_of_instruction() {
    for (name, instruction) in [
        ("softmax_f32", "__shfl_xor_sync"),
        ("sorted_scatter_f32", "__ballot_sync"),
        ("scalar_product_f32", "fmaf("),
        ("mma_product_f16", "mma.sync"),
        ("wgmma_product_f16", "wgmma.mma_async"),
        ("streamed_product_f16", "cp.async.bulk.tensor"),
    ] {
        let root = env!("CARGO_MANIFEST_DIR");
        let text = std::fs::read_to_string(format!("{root}/tests/it/snapshots/{name}.snap"));
        assert!(text.unwrap().contains(instruction), "{name}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_snapshot_and_its_oldest_and_newest_kin() -> Result<()> {
    for arch in [75, 90, 120] {
        for (name, plan) in Plans::new(arch)?.all {
            assert!(!plan.launches.is_empty(), "{name}");
            for launch in &plan.launches {
                let image = Nvrtc::get()?.image(launch, arch);
                assert!(image.is_ok(), "{name} for sm_{arch}: {image:?}");
            }
        }
    }
    Ok(())
}
