//! The messages between a command and its snapshotter: one order, and then events until the job is done.
//!
//! A server of an earlier release starts the installed snapshotter, so what such a server sends and expects is fixed.

use serde::{Deserialize, Serialize};
use snapblk_cache::host::root::Root;

use super::requests::Job;

/// The one message to a snapshotter. The command's own input or output may come with it, as a descriptor.
#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    /// The root.
    pub root: Root,
    /// The store: `s3://bucket/prefix`, or an absolute path.
    pub store: String,
    /// The mirror that was asked for.
    pub mirror: Option<String>,
    /// What to do.
    pub job: Job,
}

/// A message from the snapshotter, for a job whose result is a `T`, and whose items, if it has any, are `I`s.
///
/// A released server knows only `Stage`, `Progress` and `Done`, and its jobs send no other.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event<T, I = ()> {
    /// A stage with this name has begun. Its total is in bytes, and is zero where it is not known.
    Stage(String, u64),
    /// Like `Stage`, for one that counts objects.
    Count(String, u64),
    /// This much of the stage is done.
    Progress(u64),
    /// The next item of the result.
    Item(I),
    /// The job's result, which is the last event. Locks for the command may come with it, as descriptors.
    Done(snapblk_cache::Result<T>),
}

#[cfg(test)]
mod tests {
    use snapblk_tests::messages::assert_released;

    use super::*;
    use crate::jobs::requests::{FetchMissing, LookUp, Pull, Request, Restore, Resume};
    use crate::transfer::push::Push;

    const ID: &str = r#""ae9b69f83905f998a76ce588bb366b1c""#;

    /// The fields of a record, as the first release wrote them.
    fn record_fields() -> String {
        format!(
            r#""id":{ID},"kind":"snapshot","size_bytes":4096,"created":"2026-01-02T03:04:05Z","parent":null,
               "layers":[{ID}],"vm":null,"labels":{{"a":"b"}},"expires":null,"image":null"#
        )
    }

    fn entry_fields() -> String {
        format!(r#""name":"web","generation":1,{}"#, record_fields())
    }

    #[track_caller]
    fn assert_released_job(job: &str) {
        let order = format!(r#"{{"root":{{"Unix":[47]}},"store":"/s","mirror":null,"job":{job}}}"#);
        assert_released::<Order>(&[&order]);
    }

    #[track_caller]
    fn assert_released_result<R: Request>(result: &str) {
        let event = format!(r#"{{"Done":{{"Ok":{result}}}}}"#);
        assert_released::<Event<R::Output>>(&[&event]);
    }

    #[test]
    fn the_orders_of_a_released_server_are_understood() {
        let record = record_fields();
        let entry = entry_fields();

        for succession in [r#""First""#, r#""Next""#, r#"{"After":3}"#] {
            assert_released_job(&format!(
                r#"{{"Push":{{"snapshot":{{{entry}}},"name":"web","succession":{succession},"writer":{ID},"keep":2}}}}"#
            ));
        }
        assert_released_job(r#"{"Standing":{"name":"web"}}"#);
        assert_released_job(r#"{"Restore":{"reference":{"Generation":["web",1]}}}"#);
        assert_released_job(r#"{"Pull":{"reference":{"Latest":"web"}}}"#);
        assert_released_job(&format!(r#"{{"Resume":{{"record":{{{record}}}}}}}"#));
        assert_released_job(&format!(r#"{{"Mend":{{"layers":[{ID}]}}}}"#));
    }

    #[test]
    fn the_background_jobs_of_a_released_server_are_understood() {
        assert_released_job(r#"{"Chore":"ReleaseHolds"}"#);
        assert_released_job(&format!(r#"{{"Chore":{{"Hash":{ID}}}}}"#));
        assert_released_job(&format!(r#"{{"Chore":{{"ShareHints":{ID}}}}}"#));
        assert_released_job(&format!(
            r#"{{"Chore":{{"CopyMemory":{{"size_bytes":4096,"layers":[{ID}]}}}}}}"#
        ));
    }

    #[test]
    fn a_released_import_is_understood() {
        assert_released_job(
            r#"{"Import":{"source":{"Unix":[97]},"name":"web","size_bytes":null,"format":"Raw",
                "marks":{"labels":{"a":"b"},"ttl":{"secs":60,"nanos":0}}}}"#,
        );
    }

    #[test]
    fn events_keep_all_that_a_released_server_reads() {
        assert_released::<Event<()>>(&[
            r#"{"Stage":["uploading",4096]}"#,
            r#"{"Progress":512}"#,
            r#"{"Done":{"Err":{"code":"diverged","message":"why"}}}"#,
            r#"{"Done":{"Err":{"code":"exists","message":"why","existing":{"name":"web"}}}}"#,
        ]);

        let entry = entry_fields();
        assert_released_result::<Push>(&format!(
            r#"{{{entry},"store":"/s","uploaded_layers":1,"uploaded_bytes":100}}"#
        ));
        assert_released_result::<Pull>(&format!(
            r#"{{{entry},"store":"/s","downloaded_layers":1,"downloaded_bytes":100}}"#
        ));
        assert_released_result::<Restore>(&format!(
            r#"{{"entry":{{{entry}}},"last_generation":2,"resident_bytes":0,"missing_bytes":4096}}"#
        ));
        assert_released_result::<LookUp>(&format!(
            r#"{{"newest":{{{entry}}},"last_generation":2}}"#
        ));
        assert_released_result::<LookUp>(r#"{"newest":null,"last_generation":0}"#);
        assert_released_result::<Resume>("null");
        assert_released_result::<FetchMissing>("null");
    }
}
