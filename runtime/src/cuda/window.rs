//! Describing a tensor to the copy engine.

use cudarc::driver::sys;
use opforge_codegen::plan::TensorMap;

use crate::Result;

const MOST_DIMENSIONS: usize = 5;

/// The kernel parameter for `map`, whose tensor is at `address`. Touches no stream.
pub fn encode(map: &TensorMap, address: u64, ints: &[i64]) -> Result<sys::CUtensorMap> {
    let (mut sizes, mut strides) = ([0; MOST_DIMENSIONS], [0; MOST_DIMENSIONS]);
    for (at, dimension) in map.dimensions.iter().enumerate() {
        sizes[at] = dimension.size_at(ints) as u64;
        strides[at] = dimension.stride as u64 * u64::from(map.element_bytes);
    }
    let bits = match map.element_bytes {
        1 => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
        2 => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
        _ => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT32,
    };
    let spans = [map.spans[0], map.spans[1], 1, 1, 1];
    // SAFETY: a map is plain bytes. Each array has an entry for each dimension, of which the driver
    // takes no stride for the first. It only records the address.
    unsafe {
        let mut encoded: sys::CUtensorMap = std::mem::zeroed();
        sys::cuTensorMapEncodeTiled(
            &mut encoded,
            bits,
            map.dimensions.len() as u32,
            (address + map.start_bytes) as *mut _,
            sizes.as_ptr(),
            strides[1..].as_ptr(),
            spans.as_ptr(),
            [1; MOST_DIMENSIONS].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        .result()?;
        Ok(encoded)
    }
}
