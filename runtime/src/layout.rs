//! Where a tensor's elements lie in memory.

use opforge_codegen::front::decl::MAX_RANK;

use crate::{Error, Result};

/// A shape, with strides and an offset counted in elements.
///
/// The product of the non-zero sizes, and the position of every element, fit in an `i64`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    shape: Vec<usize>,
    strides: Vec<usize>,
    offset: usize,
}

impl Layout {
    pub fn contiguous(shape: &[usize]) -> Result<Self> {
        check_shape(shape)?;
        let mut strides = vec![1; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis] * shape[axis].max(1);
        }
        Ok(Self {
            shape: shape.to_vec(),
            strides,
            offset: 0,
        })
    }

    /// A contiguous layout of exactly `len` elements.
    pub fn filling(shape: &[usize], len: usize) -> Result<Self> {
        let layout = Self::contiguous(shape)?;
        if layout.len() != len {
            return Err(Error::Layout(format!(
                "shape {shape:?} has {} elements, but {len} were given",
                layout.len()
            )));
        }
        Ok(layout)
    }

    /// Any layout that stays within `capacity` elements.
    pub fn within(
        shape: &[usize],
        strides: &[usize],
        offset: usize,
        capacity: usize,
    ) -> Result<Self> {
        check_shape(shape)?;
        if shape.len() != strides.len() {
            return Err(Error::Layout(format!(
                "shape {shape:?} and strides {strides:?} differ in length"
            )));
        }
        if shape.contains(&0) {
            return Self::contiguous(shape);
        }
        let last = shape
            .iter()
            .zip(strides)
            .try_fold(offset, |at, (size, stride)| {
                at.checked_add((size - 1).checked_mul(*stride)?)
            });
        if last.is_none_or(|last| last >= capacity) {
            return Err(Error::Layout(format!(
                "shape {shape:?} with strides {strides:?} and offset {offset} reaches past the \
                 {capacity} elements of its memory"
            )));
        }
        Ok(Self {
            shape: shape.to_vec(),
            // The stride of an axis of one is never used, so nothing above has bounded it.
            strides: strides.iter().map(|&stride| stride.min(capacity)).collect(),
            offset,
        })
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn strides(&self) -> &[usize] {
        &self.strides
    }

    pub fn offset(&self) -> usize {
        self.offset
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The number of elements from the first to the last, gaps included.
    pub fn span(&self) -> usize {
        if self.is_empty() {
            return 0;
        }
        1 + self
            .axes()
            .map(|(size, stride)| (size - 1) * stride)
            .sum::<usize>()
    }

    pub fn is_contiguous(&self) -> bool {
        let mut expected = 1;
        self.is_empty()
            || self.axes().rev().all(|(size, stride)| {
                let fits = size == 1 || stride == expected;
                expected *= size;
                fits
            })
    }

    /// False if each stride steps over all that the smaller strides reach.
    pub fn may_overlap(&self) -> bool {
        let mut axes: Vec<_> = self.axes().filter(|&(size, _)| size > 1).collect();
        axes.sort_by_key(|&(_, stride)| stride);
        let mut reach = 0;
        !self.is_empty()
            && axes.into_iter().any(|(size, stride)| {
                let overlaps = stride <= reach;
                reach += (size - 1) * stride;
                overlaps
            })
    }

    /// The distance of each element from the first, in row-major order.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        (0..self.len()).map(|mut index| {
            let parts = self.axes().rev().map(|(size, stride)| {
                let coordinate = index % size;
                index /= size;
                coordinate * stride
            });
            parts.sum()
        })
    }

    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        let rank = self.shape.len();
        if axes.len() != rank || !(0..rank).all(|axis| axes.contains(&axis)) {
            return Err(Error::Layout(format!(
                "{axes:?} is not a permutation of the axes of shape {:?}",
                self.shape
            )));
        }
        Ok(Self {
            shape: axes.iter().map(|&axis| self.shape[axis]).collect(),
            strides: axes.iter().map(|&axis| self.strides[axis]).collect(),
            offset: self.offset,
        })
    }

    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Result<Self> {
        let room = self
            .shape
            .get(axis)
            .and_then(|size| size.checked_sub(start));
        if room.is_none_or(|room| len > room) {
            return Err(Error::Layout(format!(
                "cannot take {len} from {start} on along axis {axis} of shape {:?}",
                self.shape
            )));
        }
        let mut narrowed = self.clone();
        narrowed.shape[axis] = len;
        if narrowed.is_empty() {
            return Self::contiguous(&narrowed.shape);
        }
        narrowed.offset += start * self.strides[axis];
        Ok(narrowed)
    }

    pub fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        check_shape(shape)?;
        let refusal = || {
            Error::Layout(format!(
                "cannot broadcast shape {:?} to {shape:?}",
                self.shape
            ))
        };
        let added = shape
            .len()
            .checked_sub(self.shape.len())
            .ok_or_else(refusal)?;
        let mut strides = vec![0; added];
        for ((size, stride), &wanted) in self.axes().zip(&shape[added..]) {
            strides.push(match size {
                _ if size == wanted => stride,
                1 => 0,
                _ => return Err(refusal()),
            });
        }
        Ok(Self {
            shape: shape.to_vec(),
            strides,
            offset: self.offset,
        })
    }

    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let mut reshaped = Self::contiguous(shape)?;
        let refusal = |why: &str| {
            Error::Layout(format!(
                "cannot reshape {:?} with strides {:?} to {shape:?}: {why}",
                self.shape, self.strides
            ))
        };
        if reshaped.len() != self.len() {
            return Err(refusal("the numbers of elements differ"));
        }
        if self.is_empty() {
            return Ok(reshaped);
        }
        reshaped.offset = self.offset;
        // New axes are cut, last first, from runs of old axes that step evenly through memory.
        let mut old = self.axes().rev().filter(|&(size, _)| size > 1);
        let (mut left, mut step) = (1, 1);
        for (&size, stride) in shape.iter().zip(&mut reshaped.strides).rev() {
            while left % size != 0 {
                match old.next() {
                    Some(axis) if left == 1 => (left, step) = axis,
                    Some((more, stride)) if stride == left * step => left *= more,
                    _ => return Err(refusal("that would need a copy")),
                }
            }
            *stride = step;
            (left, step) = (left / size, step * size);
        }
        Ok(reshaped)
    }

    fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }
}

fn check_shape(shape: &[usize]) -> Result<()> {
    if shape.len() > MAX_RANK {
        return Err(Error::Layout(format!(
            "a tensor has at most {MAX_RANK} axes, not {}",
            shape.len()
        )));
    }
    let count = shape.iter().try_fold(1_isize, |count, &size| {
        count.checked_mul(size.max(1).try_into().ok()?)
    });
    match count {
        Some(_) => Ok(()),
        None => Err(Error::Layout(format!(
            "shape {shape:?} has too many elements"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn positions(layout: &Layout) -> Vec<usize> {
        layout.positions().map(|at| at + layout.offset).collect()
    }

    fn cube() -> Layout {
        Layout::contiguous(&[2, 3, 4]).unwrap()
    }

    #[test]
    fn a_reshape_keeps_the_order_of_elements_or_is_refused() {
        let sources = [
            (cube(), 7),
            (cube().permute(&[2, 0, 1]).unwrap(), 3),
            (Layout::within(&[2, 3, 4], &[30, 10, 2], 1, 64).unwrap(), 3),
            (
                Layout::contiguous(&[4])
                    .unwrap()
                    .broadcast(&[2, 3, 4])
                    .unwrap(),
                3,
            ),
        ];
        let shapes: [&[usize]; 7] = [
            &[24],
            &[6, 4],
            &[4, 6],
            &[2, 2, 6],
            &[4, 3, 2],
            &[1, 2, 3, 1, 2, 2],
            &[3, 2, 4],
        ];
        for (source, possible) in &sources {
            let done: Vec<_> = shapes
                .iter()
                .filter_map(|to| source.reshape(to).ok())
                .collect();
            assert_eq!(done.len(), *possible, "{source:?}");
            for reshaped in done {
                assert_eq!(positions(&reshaped), positions(source));
            }
        }
    }

    #[test]
    fn narrowing_moves_the_offset() {
        let layout = cube().narrow(1, 2, 1).unwrap().narrow(2, 1, 2).unwrap();
        assert_eq!(positions(&layout), [9, 10, 21, 22]);
        assert_eq!(layout.span(), 14);
        assert_eq!(cube().narrow(0, 2, 0).unwrap().offset(), 0);
    }

    #[test]
    fn overlap_is_seen() {
        assert!(!cube().permute(&[1, 2, 0]).unwrap().may_overlap());
        assert!(
            Layout::within(&[2, 3], &[2, 1], 0, 5)
                .unwrap()
                .may_overlap()
        );
        assert!(Layout::within(&[2], &[0], 0, 1).unwrap().may_overlap());
    }

    #[test]
    fn impossible_layouts_are_refused() {
        assert!(Layout::contiguous(&[1; 33]).is_err());
        assert!(Layout::contiguous(&[0, 1 << 40, 1 << 40]).is_err());
        assert!(Layout::within(&[2, 3], &[3, 1], 1, 6).is_err());
        assert!(Layout::within(&[3], &[usize::MAX], 0, 6).is_err());
        assert!(cube().permute(&[0, 0, 1]).is_err());
        assert!(cube().narrow(1, usize::MAX, 2).is_err());
        assert!(cube().narrow(3, 0, 0).is_err());
        assert!(cube().broadcast(&[2, 6, 4]).is_err());
    }
}
