//! Ops with `&mut` parameters. candle lends a storage for writing only within a callback, so the
//! call runs inside one for each variable.

use std::cell::Cell;
use std::collections::BTreeMap;

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, CudaStorage, Error, InplaceOp1, Layout, Result, Tensor};
use opforge::__private::runtime::call::Recipe;
use opforge::__private::runtime::raw::RawView;

use crate::recipe;
use crate::storage::{self, Value, Writable};

/// `places` has the parameter of each tensor. No gradient flows through the results.
pub fn apply(recipe: &Recipe, places: &[usize], tensors: &[Tensor]) -> Result<Vec<Tensor>> {
    let params = Vec::from_iter(places.iter().map(|&place| &recipe.decl.params()[place]));
    // In one order on every thread, so that no two calls wait for each other.
    let mut storages: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    for (at, tensor) in tensors.iter().enumerate() {
        storages
            .entry(storage::address(tensor))
            .or_default()
            .push(at);
    }
    for users in storages.values() {
        if let Some(&written) = users.iter().find(|&&at| params[at].mutable)
            && let Some(&other) = users.iter().find(|&&at| at != written)
        {
            let (op, written, other) = (
                recipe.decl.name(),
                &params[written].name,
                &params[other].name,
            );
            return Err(Error::msg(format!(
                "{op}: `{written}` is `&mut`, but it shares its storage with `{other}`"
            )));
        }
    }
    let storages = Vec::from_iter(
        storages
            .into_values()
            .map(|users| (params[users[0]].mutable, users)),
    );
    let (home, device) = recipe::home(recipe, tensors)?;
    let call = Call {
        recipe,
        tensors,
        home,
        device: &device,
    };
    let values = call.lock(&storages, Vec::new())?.into_iter();
    Ok(values
        .map(|(storage, shape)| Tensor::from_storage(storage, shape, BackpropOp::none(), false))
        .collect())
}

struct Call<'a> {
    recipe: &'a Recipe,
    tensors: &'a [Tensor],
    home: &'a candle_core::Device,
    device: &'a opforge::Device,
}

impl<'a> Call<'a> {
    /// Locks each storage, for writing if its flag says so, and then runs with the views of all.
    fn lock<'v>(
        &self,
        storages: &[(bool, Vec<usize>)],
        mut views: Vec<(usize, RawView<'v>)>,
    ) -> Result<Vec<Value>>
    where
        'a: 'v,
    {
        let Some(((is_written, users), rest)) = storages.split_first() else {
            views.sort_by_key(|view| view.0);
            let call = self.recipe.call(views.into_iter().map(|view| view.1));
            return recipe::results(&call, self.home, self.device);
        };
        let (first, refuse) = (&self.tensors[users[0]], |error| {
            recipe::refusal(self.recipe, error)
        });
        if !is_written {
            let (storage, mut views) = (first.storage_and_layout().0, views);
            for &at in users {
                views.push((
                    at,
                    storage::view(self.device, &storage, self.tensors[at].layout())
                        .map_err(refuse)?,
                ));
            }
            return self.lock(rest, views);
        }
        let mut values = Vec::new();
        first.inplace_op1(&Lending(Cell::new(Some(&mut |storage, layout| {
            let mut views = std::mem::take(&mut views);
            views.push((
                users[0],
                storage::view_mut(self.device, storage, layout)
                    .map_err(refuse)?
                    .lend(),
            ));
            values = self.lock(rest, views)?;
            Ok(())
        }))))?;
        Ok(values)
    }
}

type Borrower<'a> = &'a mut dyn FnMut(Writable<'_>, &Layout) -> Result<()>;

struct Lending<'a>(Cell<Option<Borrower<'a>>>);

impl InplaceOp1 for Lending<'_> {
    fn name(&self) -> &'static str {
        "opforge"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        self.0
            .take()
            .map_or(Ok(()), |borrow| borrow(Writable::Cpu(storage), layout))
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, layout: &Layout) -> Result<()> {
        self.0
            .take()
            .map_or(Ok(()), |borrow| borrow(Writable::Cuda(storage), layout))
    }
}
