//! Checks that the messages of an earlier release are still understood.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Fails unless these messages of a release still parse, and are still written with all that they had.
#[track_caller]
pub fn assert_released<T: Serialize + DeserializeOwned>(messages: &[&str]) {
    fn covers(now: &Value, then: &Value) -> bool {
        match (now, then) {
            (Value::Object(now), Value::Object(then)) => then
                .iter()
                .all(|(key, then)| now.get(key).is_some_and(|now| covers(now, then))),
            (Value::Array(now), Value::Array(then)) => {
                now.len() == then.len() && now.iter().zip(then).all(|(now, then)| covers(now, then))
            }
            _ => now == then,
        }
    }
    for message in messages {
        let now = serde_json::from_str::<T>(message).and_then(serde_json::to_value);
        let then = serde_json::from_str(message).unwrap_or_default();
        assert!(
            now.as_ref().is_ok_and(|now| covers(now, &then)),
            "{message} is now {now:?}"
        );
    }
}
