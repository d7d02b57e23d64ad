//! Whether an import gets slower as a host and its store gather images.

use snapblk_tests::host::Host;

use super::space::Space;
use super::tasks::Tasks;
use crate::Options;
use crate::report::{Report, Samples, time_ms};

const IMAGES: usize = 1000;
/// So many imports are timed against as many on a host that has only a few images.
const TIMED: usize = 50;

pub fn measure(options: &Options, report: &mut Report) {
    let tasks = Tasks::build(options);
    let full = Host::with_outside_store();
    let fresh = Host::with_outside_store();
    for host in [&full, &fresh] {
        host.ok(&tasks.import("base"));
        host.ok("push base");
    }

    let mut on_full = Samples::default();
    let mut on_fresh = Samples::default();
    let added = Space::added_by(&full, || {
        for number in 0..IMAGES {
            let tag = format!("task-{number}");
            add_task(&tasks, &tag);
            let ms = import_and_push(&tasks, &full, &tag);
            if number >= IMAGES - TIMED {
                on_full.0.push(ms);
                on_fresh.0.push(import_and_push(&tasks, &fresh, &tag));
            }
            tasks
                .builder
                .shell(&format!("umoci rm --image layout:{tag}"));
        }
    });
    report.figures(
        &format!("Importing and pushing {IMAGES} images on one base"),
        &[
            ("each of the last 50, median ms", on_full.median()),
            (
                "the same as a host's first 50, median ms",
                on_fresh.median(),
            ),
            ("the last ÷ the first", on_full.median() / on_fresh.median()),
            (
                "MiB in the store for each image",
                added.store / IMAGES as f64,
            ),
            ("MiB on the host for each image", added.host / IMAGES as f64),
        ],
    );
}

/// Each task has the files of one package, which an import looks for among the others, and one file of its own.
fn add_task(tasks: &Tasks, tag: &str) {
    tasks.builder.shell(&format!(
        "seq -f '{tag} %g' 10000 >flask/opt/task/own
         tar -C flask -cf task.tar opt
         umoci raw add-layer --image layout:base --tag {tag} task.tar"
    ));
}

/// Returns the milliseconds of both.
fn import_and_push(tasks: &Tasks, host: &Host, tag: &str) -> f64 {
    time_ms(|| {
        host.ok(&tasks.import(tag));
        host.ok(&format!("push {tag}"))
    })
}
