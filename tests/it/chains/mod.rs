use crate::subject::{Subject, given, saving};
use opforge::__private::runtime::raw::RawView;
use opforge_codegen::{DType, front::bind::bind, transform};

#[test]
fn dump() -> opforge::Result<()> {
    let Ok(line) = std::env::var("LINE") else {
        return Ok(());
    };
    let [forward, backward] = Subject::shapes_only(line.leak())?;
    let gradients = backward.planned(DType::BF16)?;
    let save = saving(&gradients, false);
    let results = save.output_types()?.into_iter();
    let results = results.map(|ty| RawView::placeholder(ty.dtype, &ty.shape).unwrap());
    let with = given(&gradients, &save, results)?;
    let calls = [
        forward.planned(DType::BF16)?,
        backward.planned(DType::BF16)?,
        save,
        with,
    ];
    let what = std::env::var("WHAT").unwrap();
    for (n, mut call) in calls.into_iter().enumerate() {
        if !what.contains(&n.to_string()) {
            continue;
        }
        println!("======== {n}");
        call.options.older_arch = std::env::var("ARCH").ok().map(|a| a.parse().unwrap());
        let bound = bind(call.decl, &call.binding()).unwrap();
        if what.contains('b') {
            println!("{bound}");
        }
        if what.contains('p') {
            println!("{}", transform::prepare(bound).unwrap());
        }
        if what.contains('e') {
            println!("{}", call.plan(None)?.explanation);
        }
        if what.contains('c') {
            for l in call.plan(None)?.launches {
                println!("{}", l.source);
            }
        }
    }
    Ok(())
}
