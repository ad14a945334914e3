//! The verifier and the interpreter refuse a good kernel once it is damaged.

use opforge_codegen::plan::{self, Bulk, Kernel, Statement};
use opforge_codegen::{DType, transform};

use crate::subject::{Setting, Subject};

const ROWS: &str = "softmax x=2,1024";
const PRODUCT: &str = "matmul x=64,128 w=128,64";
const STREAMED: &str = "matmul x=256,448 w=448,256";
const SORT: &str = "embedding x=8,4 ids=70";

/// Puts what `edit` gives in the place of each statement.
fn rewrite(statements: &mut Vec<Statement>, edit: &dyn Fn(Statement) -> Vec<Statement>) {
    for mut statement in std::mem::take(statements) {
        if let Statement::Loop { body, .. }
        | Statement::Region { body, .. }
        | Statement::Role { body, .. } = &mut statement
        {
            rewrite(body, edit);
        }
        statements.extend(edit(statement));
    }
}

#[track_caller]
fn assert_refused(line: &'static str, words: &str, edit: impl Fn(Statement) -> Vec<Statement>) {
    let [forward, backward] = Subject::passes(line).unwrap();
    let subject = if line == SORT { backward } else { forward };
    let (program, arguments) = subject.program(DType::F16).unwrap();
    let program = transform::prepare(program).unwrap();
    let mut setting = Setting::default();
    setting.options.multiprocessors = Some(2).filter(|_| line == STREAMED);
    let kind = match line {
        PRODUCT => "to a multiprocessor",
        STREAMED => "4 stages, streamed by the copy engine, 2 to a cluster",
        _ => "",
    };
    let setting = subject.schedules(DType::F16, setting, kind).unwrap().next();
    let request = subject.request(DType::F16, setting.unwrap()).unwrap();
    let damage = &mut |kernel: &mut Kernel| rewrite(&mut kernel.body, &edit);
    let Err(error) = plan::interpret_edited(&program, &request, &arguments, damage) else {
        panic!("the damage to {line} went unseen");
    };
    assert!(error.lines().next().unwrap().contains(words), "{error}");
}

macro_rules! without {
    ($pattern:pat) => {
        |statement| Vec::from_iter(Some(statement).filter(|each| !matches!(each, $pattern)))
    };
}

fn reads_shifted(by: i64) -> impl Fn(Statement) -> Vec<Statement> {
    move |statement| match statement {
        Statement::Read(place, ids) => vec![Statement::Read(place.shifted(by), ids)],
        other => vec![other],
    }
}

#[test]
fn an_access_out_of_bounds_or_misaligned() {
    assert_refused(ROWS, "are outside", reads_shifted(-8));
    assert_refused(ROWS, "misaligned", reads_shifted(1));
}

#[test]
fn an_element_written_twice_or_never() {
    assert_refused(ROWS, "written twice", |statement| match statement {
        Statement::Write(..) => vec![statement; 2],
        other => vec![other],
    });
    assert_refused(ROWS, "not written whole", |statement| match statement {
        Statement::Write(place, _) if !place.is_shared() => Vec::new(),
        other => vec![other],
    });
}

#[test]
fn a_race() {
    assert_refused(SORT, "races", without!(Statement::Barrier));
    assert_refused(SORT, "races", without!(Statement::WarpBarrier));
}

#[test]
fn a_copy_or_a_product_that_is_not_awaited() {
    let unpublished = "has not been published";
    assert_refused(
        PRODUCT,
        unpublished,
        without!(Statement::AwaitCopies { .. }),
    );
    assert_refused(PRODUCT, unpublished, without!(Statement::Publish));
    assert_refused(
        PRODUCT,
        "before its product is awaited",
        |statement| match statement {
            Statement::AwaitProducts { sums, .. } if !sums.is_empty() => Vec::new(),
            other => vec![other],
        },
    );
}

#[test]
fn a_stage_or_a_buffer_that_is_not_handed_over() {
    let unpublished = "has not been published";
    let is_full = |signal: &plan::Place| signal.space == plan::Space::Shared(2);
    let without_await = |full: bool| {
        move |statement| match statement {
            Statement::Bulk(Bulk::Await { signal, .. }) if is_full(&signal) == full => Vec::new(),
            other => vec![other],
        }
    };
    assert_refused(STREAMED, unpublished, without_await(true));
    assert_refused(STREAMED, "races", without_await(false));
    assert_refused(
        STREAMED,
        "races",
        without!(Statement::AwaitProducts { pending: 1, .. }),
    );
    assert_refused(
        STREAMED,
        "for ever",
        without!(Statement::Bulk(Bulk::Arrive(_))),
    );
    assert_refused(
        STREAMED,
        "before it is primed",
        without!(Statement::Barrier),
    );
    assert_refused(STREAMED, unpublished, without!(Statement::Publish));
    assert_refused(
        STREAMED,
        "races",
        without!(Statement::Bulk(Bulk::AwaitStores { .. })),
    );
}

#[test]
fn a_value_out_of_scope() {
    assert_refused(ROWS, "out of scope", without!(Statement::Shuffle { .. }));
}
